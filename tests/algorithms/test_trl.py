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
from patchgym.algorithms.grpo import Grpo, GrpoSettings, grpo_terms
from patchgym.chat.messages import assistant, user
from patchgym.chat.template import Chat
from patchgym.config.recipe import Recipe
from patchgym.data.tasks import read_tasks
from patchgym.learner.learner import Learner
from patchgym.learner.settings import LearnerSettings
from patchgym.rewards.advantages import group_advantages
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


@pytest.mark.parametrize(("loss_type", "normalization"), [("dapo", "token"), ("grpo", "episode")])
def test_grpo(theirs, start, moved, loss_type, normalization):
    rewards = [1.0, 0.0, 0.3, 0.0, 0.5, 0.5, 2.0, -1.0]
    trainer, prompts = theirs(
        "GRPO",
        start,
        [{"prompt": prompt} for prompt in PROMPTS[:2]],
        size=8,
        given={"reward_funcs": lambda **columns: rewards},
        num_generations=4,
        num_iterations=2,
        max_completion_length=8,
        loss_type=loss_type,
        beta=0.05,
        epsilon_high=0.28,
        delta=3.0,
        use_bias_correction_kl=False,
    )
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions(prompts)
    batch["completion_mask"][::3, 3:] = 0  # a random model never stops early by itself
    batch["num_items_in_batch"] = batch["completion_mask"].sum()
    with torch.no_grad():
        ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
        mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)
        old = trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, 8)[0]
    batch["old_per_token_logps"] = old
    trainer.model.load_state_dict(load_file(moved / "model.safetensors"))

    episodes = []
    for row, sampled in enumerate(batch["completion_mask"].bool()):
        call = Call(
            prompt_ids=batch["prompt_ids"][row][batch["prompt_mask"][row].bool()].tolist(),
            sampled_ids=batch["completion_ids"][row][sampled].tolist(),
            logprobs=old[row][sampled].tolist(),
        )
        episodes.append(Episode(id=str(row), task_id="t", calls=(call,)))
    advantages = group_advantages(rewards[:4]) + group_advantages(rewards[4:])
    settings, score = Grpo(GrpoSettings(kl=0.05, normalization=normalization)), ours(start).score
    made = grpo_terms(
        list(zip(episodes, advantages, strict=True)), settings, reference=score, old=score
    )
    values = assert_same(ours(moved), made, trainer, batch)
    assert 0 < values["clip_share"] < 1 and values["kl"] > 1e-3
