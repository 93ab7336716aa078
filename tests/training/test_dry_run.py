"""How a recipe is laid out over devices: in a dry run, and as a real run begins."""

from pathlib import Path

import pytest
import transformers

from patchgym import InputError, load_recipe, train_recipe
from patchgym.training.dry_run import plan

RECIPES = Path(__file__).parents[2] / "recipes"
HYBRID = {"vocab_size": 248_320, "num_key_value_heads": 4, "head_dim": 256}
QWEN3 = {"vocab_size": 151_936, "head_dim": 128}
# Written by hand, to about the published sizes.
CONFIGS = {
    "qwen3-0.6b": transformers.Qwen3Config(
        **QWEN3, hidden_size=1024, intermediate_size=3072, num_hidden_layers=28,
        num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True,
    ),
    "qwen3.5-9b": transformers.Qwen3_5TextConfig(
        **HYBRID, hidden_size=4096, intermediate_size=12288, num_hidden_layers=32,
        num_attention_heads=16, linear_num_value_heads=32,
    ),
    "qwen3.8-27b": transformers.Qwen3_5TextConfig(
        **HYBRID, hidden_size=5120, intermediate_size=17408, num_hidden_layers=64,
        num_attention_heads=24, linear_num_value_heads=48,
    ),
    "qwen3-30b-a3b": transformers.Qwen3MoeConfig(
        **QWEN3, hidden_size=2048, moe_intermediate_size=768, num_hidden_layers=48,
        num_attention_heads=32, num_key_value_heads=4, num_experts=128, num_experts_per_tok=8,
    ),
}  # fmt: skip


def recipe(name, *overrides):
    return load_recipe(RECIPES / f"{name}.toml", overrides)


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("qwen3-0.6b", 24), ("qwen3.5-9b", 80), ("qwen3.8-27b", 80), ("qwen3-30b-a3b", 80)],
)
def test_each_shipped_recipe_fits_its_devices_with_room_to_spare(tmp_path, name, gigabytes):
    CONFIGS[name].save_pretrained(tmp_path)
    result, text = plan(recipe(name, f"model.name={tmp_path}", "model.device=cuda"), None)
    print(text)
    assert 0.25 < result["memory_bytes"] / (gigabytes * 1e9) < 0.85


def test_a_dry_run_checks_the_layout_without_the_model(monkeypatch):
    absent = "model.name=no/such-model"
    text = plan(recipe("qwen3.5-9b", absent, "budgets.context=65536"), None)[1]
    assert "1 x 8 (replicate x shard), started by torchrun" in text
    assert "a call over sampler.context, 32768, will stop the run" in text
    with pytest.raises(InputError, match="needs 32 ranks, but there are 16"):
        plan(recipe("qwen3.8-27b", absent, "cluster.nodes=2"), None)
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(InputError, match="Ray starts the ranks itself"):
        plan(recipe("qwen3.8-27b", absent), None)


def test_a_length_in_steps_is_not_shown_as_epochs():
    text = plan(recipe("qwen3.5-9b", "model.name=no/such-model", "train.steps=7"), None)[1]
    assert "\nsteps      7\n" in text and "epochs" not in text


def test_a_recipe_for_torchrun_is_refused_without_it_before_anything_loads(tmp_path):
    with pytest.raises(InputError, match="needs 8 ranks, but there are 1"):
        train_recipe(recipe("qwen3.5-9b", f"model.name={tmp_path}"), tmp_path / "run")


@pytest.mark.parametrize(
    ("changes", "longest"),
    [
        ({"tasks.path": __file__}, 32768),
        ({"tasks.path": __file__, "budgets.context": 3000}, None),
        ({"data.path": __file__}, 4096),
        ({"data.path": __file__, "sampling.max_tokens": 100}, None),
    ],
)
def test_a_dry_run_holds_the_longest_call_against_the_samplers_cache(tmp_path, changes, longest):
    path = tmp_path / "recipe.toml"
    path.write_text('sampler.cache_tokens = 3000\nrewards = [{ name = "length" }]')
    notes = plan(load_recipe(path, changes), None)[0]["notes"]
    assert [f"calls may have {longest} tokens" in note for note in notes] == [True] * bool(longest)
