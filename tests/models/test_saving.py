"""transformers and peft, given a saved model and nothing else, behave as patchgym does."""

import json

import peft
import pytest
import torch
from support.chats import TEMPLATES
from support.tiny_models import tiny_model, tiny_settings
from support.toolbox import small_config, train_small
from transformers import AutoModelForCausalLM, AutoTokenizer

from patchgym import InputError
from patchgym.chat.messages import user
from patchgym.chat.template import ChatSettings
from patchgym.models.loading import load_text_model
from patchgym.rollout.setup import load_chat
from patchgym.training.export import export_run

IDS = torch.arange(20)[None]


@pytest.fixture
def base(tmp_path):
    """As base models are: without a template, and stopping at <|endoftext|> alone."""
    folder = tiny_model(tmp_path / "base", eos_token_id=256)
    (folder / "chat_template.jinja").unlink()
    return folder


@pytest.mark.parametrize("use_lora", [True, False])
def test_the_template_and_stop_tokens_of_the_run_are_saved(base, tmp_path, caplog, use_lora):
    template = tmp_path / "template.jinja"
    template.write_text((TEMPLATES / "qwen3.jinja").read_text())
    chat = load_chat(tiny_settings(base), ChatSettings(template=template, thinking=False))
    config = small_config(base, tmp_path / "run", use_lora=use_lora)
    result = train_small(
        "sft", config, settings={"chat.template": template, "chat.thinking": False}
    )
    assert ("reads no stop tokens from an adapter" in caplog.text) == use_lora
    template.unlink()
    merged = export_run(result.run_path, tmp_path / "merged", merge=True)["out"]
    for folder in (result.model_path, merged):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        ids = tokenizer.apply_chat_template([user("Q")], add_generation_prompt=True)["input_ids"]
        assert tuple(ids) == chat.render([user("Q")])
        assert load_chat(tiny_settings(folder), ChatSettings()).stop_ids == chat.stop_ids
    saved, whole = map(AutoModelForCausalLM.from_pretrained, (result.model_path, merged))
    for model in [whole] if use_lora else [whole, saved]:
        assert model.generation_config.eos_token_id == [258, 256] == list(chat.stop_ids)
    torch.testing.assert_close(saved(IDS).logits, whole(IDS).logits)


def test_text_needs_no_template_and_all_linear_is_pefts(base, tmp_path):
    config = small_config(base, tmp_path / "run", lora_target_modules="all-linear")
    with pytest.raises(InputError, match=r"data\[0\]: .*has no chat template"):
        train_small("sft", config)
    saved = train_small("sft", config, [{"text": "ab"}, {"text": "cd"}]).model_path
    theirs = peft.LoraConfig(target_modules="all-linear")
    expected = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), theirs)
    ours = peft.AutoPeftModelForCausalLM.from_pretrained(saved)
    assert ours.targeted_module_names == expected.targeted_module_names


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({}, None),
        ({"use_rslora": True, "init_lora_weights": "gaussian"}, None),
        ({"init_lora_weights": "orthogonal", "layers_to_transform": [1]}, None),
        ({"target_modules": r".*\.0\.mlp\.up_proj"}, None),
        ({"target_modules": "all-linear"}, None),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"layer_replication": [[1, 2], [0, 1]]}, "layer_replication"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"alpha_pattern": {"q_proj": 1}}, "alpha_pattern"),
    ],
)
def test_an_adapter_gives_pefts_logits_or_is_refused(model, tmp_path, options, refusal):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
        weight.data.normal_(std=0.1)
    adapted.save_pretrained(tmp_path)
    if refusal:
        with pytest.raises(InputError, match=f"only plain LoRA.*{refusal}"):
            load_text_model(tiny_settings(tmp_path))
        return
    ours = load_text_model(tiny_settings(tmp_path))
    torch.testing.assert_close(ours(IDS).logits, adapted.eval()(IDS).logits)

    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"target_modules": ["k_proj"]}))
    with pytest.raises(InputError, match="not among its target_modules"):
        load_text_model(tiny_settings(tmp_path))
