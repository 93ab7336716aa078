"""Every field of TrainingConfig changes what a run does."""

import json
from itertools import count

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file
from support.tiny_models import tiny_model
from support.toolbox import ROWS, small_config, train_small
from support.training import letters, train_metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import patchgym
from patchgym import InputError, TrainingConfig
from patchgym.models.policy import Policy
from patchgym.runs.folder import RunFolder

SHOWN = set()


def shows(*fields):
    SHOWN.update(fields)
    return lambda test: test


def test_no_field_is_without_a_test():
    assert set(TrainingConfig.model_fields) == SHOWN


@pytest.fixture
def run(model, tmp_path):
    folders = (tmp_path / f"run{number}" for number in count())

    def train(algorithm="sft", options=(), **changes):
        return train_small(
            algorithm, small_config(model, next(folders), **changes), **dict(options)
        )

    return train


@pytest.fixture(scope="module")
def plain(model, tmp_path_factory):
    return train_small("sft", small_config(model, tmp_path_factory.mktemp("plain")))


@pytest.fixture
def forwards(monkeypatch):
    """The tokens and dtype of each micro-batch, and how many layers it recomputes."""
    seen, forward = [], Policy.forward

    def watched(policy, forest, *rest):
        seen.append((len(forest), policy.lm.get_input_embeddings().weight.dtype, policy.recomputed))
        return forward(policy, forest, *rest)

    monkeypatch.setattr(Policy, "forward", watched)
    return seen


def column(result, name):
    return [values[name] for values in train_metrics(result.run_path)]


def adapter(result):
    return load_file(result.model_path / "adapter_model.safetensors")


def calls(result, phase):
    rows = [row for row in RunFolder(result.run_path).episodes() if row["phase"] == phase]
    return [row["outcome"]["episode"]["calls"][0] for row in rows]


def test_defaults_and_round_trip():
    config = TrainingConfig()
    assert config.to_dict() == {
        "model_name": "Qwen/Qwen3-0.6B", "model_revision": None, "output_dir": "./output",
        "num_train_epochs": 3, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 4,
        "learning_rate": 5e-5, "warmup_steps": 100, "logging_steps": 10, "save_steps": 500,
        "eval_steps": 500, "max_new_tokens": 512, "temperature": 0.7, "top_p": None,
        "use_fp16": None, "use_bf16": None, "gradient_checkpointing": True, "use_lora": True,
        "lora_r": 16, "lora_alpha": 32, "lora_dropout": None,
        "lora_target_modules": ["q_proj", "v_proj"], "use_wandb": False,
        "wandb_project": "patchgym", "use_tensorboard": True, "seed": 42, "max_length": 2048,
    }  # fmt: skip
    assert TrainingConfig(**json.loads(json.dumps(config.to_dict()))) == config


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("learning_rte", 1, "did you mean 'learning_rate'"),
        ("learning_rate", -1, "learning_rate: .*greater than 0"),
        ("use_fp16", True, "both true"),
    ],
)
def test_a_bad_value_is_refused_also_when_assigned(name, value, message):
    with pytest.raises(InputError, match=message):
        TrainingConfig(use_bf16=True, **{name: value})
    config = TrainingConfig(use_bf16=True)
    with pytest.raises(InputError, match=message):
        setattr(config, name, value)
    config.seed = "7"
    assert config == TrainingConfig(use_bf16=True, seed=7)


@pytest.mark.parametrize(
    ("algorithm", "field", "value", "why"),
    [
        ("grpo", "top_p", 0.9, "biased"),
        ("ppo", "top_p", 0.9, "biased"),
        ("grpo", "temperature", 0, "variety"),
        ("grpo", "lora_dropout", 0.05, "bias"),
        ("ppo", "lora_dropout", 0.05, "bias"),
        ("dpo", "lora_dropout", 0.05, "bias"),
    ],
)
def test_what_a_method_cannot_honour_is_refused(run, tmp_path, algorithm, field, value, why):
    with pytest.raises(InputError, match=f"{algorithm}: {field}: .*{why}"):
        run(algorithm, **{field: value})
    assert not list(tmp_path.iterdir())


def test_a_continued_adapter_keeps_its_rank(run, plain):
    with pytest.raises(InputError, match=r"lora_r: .* which has 16"):
        run(model_name=plain.run_path, lora_r=4)


@shows("use_lora")
def test_without_lora_all_weights_train_and_idle_fields_are_named(run, model, caplog):
    result = run(use_lora=False, lora_r=4, eval_steps=1, wandb_project="x")
    before = load_file(model / "model.safetensors")
    after = load_file(result.model_path / "model-00001.safetensors")
    assert not any(torch.equal(before[name], after[name]) for name in before)
    for field in ("lora_r", "eval_steps", "wandb_project", "max_new_tokens"):
        assert f"{field}: no effect on this run" in caplog.text


@shows("model_name", "model_revision")
def test_name_and_revision_choose_the_weights(run, plain, tmp_path, monkeypatch):
    cached = tmp_path / "hub" / "models--someone--tiny"
    (cached / "refs").mkdir(parents=True)
    for seed, branch in enumerate(("old", "main")):
        tiny_model(cached / "snapshots" / (str(seed) * 40), seed=seed)
        (cached / "refs" / branch).write_text(str(seed) * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert run(model_name="someone/tiny", model_revision="old").policy_digest == plain.policy_digest
    assert run(model_name="someone/tiny").policy_digest != plain.policy_digest


@shows("output_dir", "num_train_epochs", "save_steps", "eval_steps")
def test_length_and_intervals(run, plain, tmp_path):
    changes = {"num_train_epochs": 2.5, "save_steps": 2, "eval_steps": 3}
    result = run(options={"eval_data": ROWS}, output_dir=tmp_path / "a" / "b", **changes)
    assert (plain.steps, result.steps) == (2, 5)
    saved = RunFolder(tmp_path / "a" / "b").events("checkpoint")
    assert [event["step"] for event in saved] == [2, 4, 5]
    assert list(result.scores) == ["start", "step 3", "step 5"]


@shows("per_device_train_batch_size", "gradient_accumulation_steps")
def test_accumulation_gives_the_same_step_in_smaller_pieces(run, forwards):
    long = {"data": [{"text": letter * 30} for letter in "abcd"]}
    same = {"options": long, "max_length": 32, "lora_dropout": 0}
    whole = run(per_device_train_batch_size=4, **same)
    pieces = run(per_device_train_batch_size=1, gradient_accumulation_steps=4, **same)
    assert [tokens for tokens, *_ in forwards] == [120, 30, 30, 30, 30]
    assert column(pieces, "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=1e-4)


@shows("learning_rate", "warmup_steps")
def test_the_first_update_is_as_long_as_the_rate(run):
    result = run(learning_rate=0.04, warmup_steps=8, num_train_epochs=0.5)
    moved = max(weight.abs().max() for name, weight in adapter(result).items() if "lora_B" in name)
    assert moved.item() == pytest.approx(0.04 / 8, rel=1e-3)  # Adam's first step


@shows("use_tensorboard", "logging_steps")
def test_tensorboard(run, plain):
    result = run(use_tensorboard=True, logging_steps=2, num_train_epochs=2)
    points = EventAccumulator(str(result.run_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [point.step for point in points] == [2, 4]
    assert not (plain.run_path / "tensorboard").exists()


@shows("use_wandb", "wandb_project")
def test_wandb_offline(run, plain, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for place in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{place}_DIR", str(tmp_path / place))
    opened, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **how: opened.append(how["project"]) or init(**how))
    try:
        result = run(use_wandb=True, wandb_project="orchard", logging_steps=1)
    finally:
        wandb.teardown()
    [record] = result.run_path.glob("wandb/offline-run-*/*.wandb")
    assert opened == ["orchard"] and b"train/loss" in record.read_bytes()
    assert not (plain.run_path / "wandb").exists()


@shows("max_new_tokens", "temperature")
def test_sampling_in_rl(run):
    cool, hot = (run("grpo", temperature=each, max_new_tokens=3) for each in (0.2, 2))
    assert max(len(call["sampled_ids"]) for call in calls(hot, "train")) == 3
    likeliest = [
        max(max(call["logprobs"]) for call in calls(each, "train")) for each in (cool, hot)
    ]
    assert likeliest[0] > -2 > -4 > likeliest[1]
    assert max(column(cool, "logprob_gap") + column(hot, "logprob_gap")) < 1e-4


@shows("top_p")
def test_top_p_acts_in_evaluation_and_is_0_9_there_by_default(model):
    def texts(**changes):
        seen = []
        config = small_config(model, "unused", max_new_tokens=8, **changes)
        patchgym.evaluate(
            "grpo", ROWS, config, rewards=lambda all: seen.extend(all) or letters(all)
        )
        return seen

    assert texts() == texts(top_p=0.9) != texts(top_p=1e-6) == texts(temperature=0)


@shows("use_fp16", "use_bf16", "gradient_checkpointing")
@pytest.mark.parametrize(
    ("changes", "dtype", "recomputed"),
    [
        ({"use_fp16": True}, torch.float16, 0),
        ({"use_bf16": True}, torch.bfloat16, 0),
        ({"gradient_checkpointing": True}, torch.float32, 2),
        ({"use_bf16": None}, None, 0),
    ],
)
def test_precision_and_recomputation(run, plain, forwards, changes, dtype, recomputed):
    result = run(**changes)
    dtype = dtype or getattr(torch, patchgym.get_device_info()["dtype"])
    assert {each[1:] for each in forwards} == {(dtype, recomputed)}
    assert column(result, "grad_norm")[0] == pytest.approx(column(plain, "grad_norm")[0], rel=0.1)


@shows("lora_r", "lora_target_modules")
def test_the_shape_of_the_adapter(run, plain):
    def shape(result):
        weights = adapter(result).items()
        return {(name.split(".")[-3], len(value)) for name, value in weights if "lora_A" in name}

    assert shape(plain) == {("q_proj", 16), ("v_proj", 16)}
    assert shape(run(lora_r=2, lora_target_modules=["up_proj"])) == {("up_proj", 2)}


@shows("lora_alpha")
def test_alpha_scales_the_first_gradient(run, plain):
    doubled = column(run(lora_alpha=64), "grad_norm")[0]
    assert doubled == pytest.approx(2 * column(plain, "grad_norm")[0], rel=1e-4)


@shows("lora_dropout", "seed")
def test_dropout_is_0_05_in_sft_and_the_seed_decides_the_rest(run, plain):
    assert run(lora_dropout=0.05).policy_digest == plain.policy_digest
    assert run(lora_dropout=0).policy_digest != plain.policy_digest
    assert run(seed=1).policy_digest != plain.policy_digest


@shows("max_length")
def test_max_length_bounds_rows_and_samples(run):
    cut = run(options={"data": [{"text": "a" * 99}, {"text": "b" * 99}]}, max_length=10)
    assert column(cut, "tokens") == [2 * 9]
    sampled = calls(run("grpo", max_length=28, max_new_tokens=99), "train")
    assert max(len(call["prompt_ids"] + call["sampled_ids"]) for call in sampled) == 28
