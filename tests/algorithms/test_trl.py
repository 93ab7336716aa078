"""Losses and every weight's gradient, against TRL's own trainers on the same rows."""

import shutil
from functools import partial

import datasets
import pytest
import torch
import trl
from safetensors.torch import load_file, save_file
from support.tiny_models import CHATML, tiny_model, tiny_settings, tiny_tokenizer
from transformers import AutoModelForCausalLM

from patchgym import Call, Episode
from patchgym.algorithms.base import Policy
from patchgym.algorithms.grpo import grpo_terms
from patchgym.chat.messages import assistant, user
from patchgym.chat.template import Chat
from patchgym.config.recipe import Recipe
from patchgym.data.tasks import read_tasks
from patchgym.learner.learner import Learner
from patchgym.learner.settings import LearnerSettings
from patchgym.training.batches import example_of

PROMPTS = [[user("Hi")], [user("Two and two?")], [user("Hi"), assistant("Yes?"), user("Count.")]]
GOOD, BAD = (["Hello there", "4", "1 2 3 4 5"], ["No", "It is 22, I think", "1 2 4"])
PAIRS = [
    {"prompt": prompt, "chosen": [assistant(good)], "rejected": [assistant(bad)]}
    for prompt, good, bad in zip(PROMPTS, GOOD, BAD, strict=True)
]


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture(scope="module")
def tokenizer():
    """TRL also trains on the newline behind an end token, which no model samples. This has none."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CHATML.replace("<|im_end|>\n", "<|im_end|>")
    return tokenizer


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("start"), "qwen3")


@pytest.fixture(scope="module")
def moved(start, tmp_path_factory):
    """The policy after some training, so that ratios and KL are not trivial."""
    folder = shutil.copytree(start, tmp_path_factory.mktemp("moved"), dirs_exist_ok=True)
    noise, weights = torch.Generator().manual_seed(0), load_file(start / "model.safetensors")
    for name, weight in weights.items():
        weights[name] = weight + 0.03 * torch.randn(weight.shape, generator=noise)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def theirs(tokenizer, tmp_path):
    def trainer(name, model, rows, size=3, given=(), **options):
        config = getattr(trl, f"{name}Config")(
            output_dir=tmp_path / "trl",
            report_to="none",
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=size,
            **options,
        )
        made = getattr(trl, f"{name}Trainer")(
            model=str(model),
            args=config,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            **dict(given),
        )
        made.model.train()
        return made, next(iter(made.get_train_dataloader()))

    return trainer


def ours(folder, head="tokens"):
    settings = tiny_settings(folder, lora={"enabled": False})
    return Learner(settings, LearnerSettings(), seed=0, head=head)


def terms(algorithm, rows, tokenizer, reference=None):
    recipe = Recipe.check({"algorithm": algorithm, "data": {"path": "-", "rows": rows}}, "test")
    algorithm, chat = recipe.build_algorithm(), Chat(tokenizer)
    tasks = [task for _, task in read_tasks(recipe.data, algorithm.takes)]
    examples = [example_of(task, algorithm.takes, chat, 2048) for task in tasks]
    return algorithm.terms(
        examples, Policy(None, reference and partial(reference.score, reference=True))
    )


def assert_same(learner, terms, trainer, batch):
    loss = trainer.compute_loss(trainer.model, batch)
    loss.backward()
    values = learner.backward(terms)
    assert values["loss"] == pytest.approx(loss.item(), abs=1e-5)
    weights = dict(learner.policy.named_parameters())
    for name, weight in trainer.model.named_parameters():
        mine = weights["value_head.weight" if name == "score.weight" else f"lm.{name}"]
        assert (mine.grad - weight.grad).norm() < 1e-4 * weight.grad.norm(), name
    return values


def test_sft(theirs, tokenizer, start):
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    assert_same(ours(start), terms("sft", rows, tokenizer), *theirs("SFT", start, rows))


def test_sft_on_text(theirs, tokenizer, start):
    rows = [{"text": text} for text in BAD]
    assert_same(ours(start), terms("sft", rows, tokenizer), *theirs("SFT", start, rows))


def test_dpo(theirs, tokenizer, start, moved):
    reference = ours(start)
    reference.freeze_reference()
    given = {"ref_model": AutoModelForCausalLM.from_pretrained(start)}
    made = terms("dpo", PAIRS, tokenizer, reference)
    values = assert_same(ours(moved), made, *theirs("DPO", moved, PAIRS, given=given))
    assert abs(values["margin"]) > 1e-3


def test_reward_model(theirs, tokenizer, start):
    trainer, batch = theirs("Reward", start, PAIRS)
    learner = ours(start, "scalar")
    learner.policy.value_head.weight.data.copy_(trainer.model.score.weight)
    assert_same(learner, terms("reward", PAIRS, tokenizer), trainer, batch)


REWARDS = [1.0, 0.0, 0.3, 0.0, 0.5, 0.5, 2.0, -1.0]
_GRPO = {"beta": 0.05, "epsilon_high": 0.28, "delta": 3.0, "use_bias_correction_kl": False}
_GSPO = {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}


@pytest.mark.parametrize(
    ("algorithm", "table", "options"),
    [
        ("grpo", {"kl": 0.05}, {"loss_type": "dapo", **_GRPO}),
        ("grpo", {"kl": 0.05, "normalization": "episode"}, {"loss_type": "grpo", **_GRPO}),
        ("dapo", {"entropy_bonus": 0.3}, {"epsilon_high": 0.28, "entropy_coef": 0.3}),
        ("dr_grpo", {"normalization": 8}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        ("gspo", {}, {"loss_type": "grpo", **_GSPO}),
        ("cispo", {"max_ratio": 1.2}, {"loss_type": "cispo", "epsilon_high": 1.2}),
        ("rloo", {}, {"beta": 0.0}),
    ],
    ids=["grpo", "grpo by episode", "dapo with entropy", "dr_grpo", "gspo", "cispo", "rloo"],
)
def test_policy_gradients(theirs, start, moved, algorithm, table, options):
    """What is one completion to TRL is an episode of two calls here."""
    trainer, prompts = theirs(
        "RLOO" if algorithm == "rloo" else "GRPO",
        start,
        [{"prompt": prompt} for prompt in PROMPTS[:2]],
        size=8,
        given={"reward_funcs": lambda **columns: REWARDS},
        num_generations=4,
        num_iterations=2,
        max_completion_length=8,
        **options,
    )
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions(prompts)
    batch["completion_mask"][::3, 3:] = 0  # a random model never stops early by itself
    batch["num_items_in_batch"] = batch["completion_mask"].sum()
    with torch.no_grad():
        ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
        mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)
        old = trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, 8)[0]
    batch["old_per_token_logps"], batch["old_logps"] = old, (old * batch["completion_mask"]).sum(1)
    trainer.model.load_state_dict(load_file(moved / "model.safetensors"))

    episodes = []
    for row, kept in enumerate(batch["completion_mask"].bool()):
        prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()].tolist()
        sampled, logprobs = batch["completion_ids"][row][kept].tolist(), old[row][kept].tolist()
        calls = (
            Call(prompt_ids=prompt, sampled_ids=sampled[:2], logprobs=logprobs[:2]),
            Call(prompt_ids=prompt + sampled[:2], sampled_ids=sampled[2:], logprobs=logprobs[2:]),
        )
        episodes.append(Episode(id=str(row), task_id="t", calls=calls))
    tables = {"algorithm": algorithm, algorithm: table, "train": {"batch_size": 2, "group_size": 4}}
    built, score = Recipe.check(tables, "test").build_algorithm(), ours(start).score
    advantages = built.advantages(REWARDS[:4]) + built.advantages(REWARDS[4:])
    made = grpo_terms(
        list(zip(episodes, advantages, strict=True)), built, reference=score, old=score
    )
    values = assert_same(ours(moved), made, trainer, batch)
    assert 0 < values["clip_share"] < 1 and values.get("kl", 1) > 1e-3
