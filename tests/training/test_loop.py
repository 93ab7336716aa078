import json
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from peft import PeftModel
from support.sample_repo import sample_tasks
from support.services import LOCAL, REMOTE, open_place, places
from support.tiny_models import tiny_model
from support.training import (
    assert_real_update,
    prompt_recipe,
    repair_recipe,
    run_cli,
    sandbox_recipe,
    train_metrics,
)
from transformers import AutoModelForCausalLM

from patchgym import InputError, PatchgymError, Task, load_recipe, train_recipe
from patchgym.evaluation.gate import gate_run
from patchgym.learner.learner import Learner
from patchgym.runs.folder import RunFolder
from patchgym.sampling.embedded import EmbeddedSampler
from patchgym.stopping import run_to_end
from patchgym.tasks.store import write_tasks
from patchgym.training.export import export_run
from patchgym.training.harvest import harvest
from patchgym.training.preview import preview


def run(recipe, **changes):
    train_recipe(load_recipe(recipe, changes), recipe.parent / "run")
    return recipe.parent / "run"


def reward_file(folder, body):
    (folder / "reward.py").write_text(f"def reward(completions, prompts):\n    return {body}\n")
    return {"rewards": [{"name": f"{folder}/reward.py:reward"}]}


@pytest.fixture
def repairs(tmp_path):
    write_tasks(tmp_path / "tasks.jsonl", run_to_end(sample_tasks(tmp_path / "shop")))
    return tmp_path / "tasks.jsonl"


@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "qwen3_moe", pytest.param("qwen3_5", marks=pytest.mark.full)]
)
def test_the_rewarded_behaviour_rises(tmp_path, family):
    changes = {"train.steps": 10, "train.group_size": 48, "sampling.max_tokens": 2}
    changes |= {"model.lora.enabled": False, "rollout.concurrency": 96}
    folder = run(prompt_recipe(tmp_path, tiny_model(tmp_path / "model", family), changes))
    rewards = [values["reward"] for values in train_metrics(folder)]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.15
    assert max(values["logprob_gap"] for values in train_metrics(folder)) < 1e-4
    assert all(check.passed for check in gate_run(folder))


def test_the_ratio_is_one_at_any_temperature_with_kl_and_several_updates(tmp_path, model):
    changes = {"sampling.temperature": 0.6, "grpo.kl": 0.1, "train.updates": 2}
    folder = run(prompt_recipe(tmp_path, model, changes))
    assert_real_update(folder)
    assert all(row["logprob_gap"] < 1e-5 and row["kl"] > 0 for row in train_metrics(folder))


def test_equal_rewards_cost_no_training_and_fail_the_gate(tmp_path, model, monkeypatch):
    monkeypatch.setattr(Learner, "backward", None)
    folder = run(prompt_recipe(tmp_path, model, reward_file(tmp_path, "[1] * len(completions)")))
    assert [step["updated"] for step in RunFolder(folder).events("step")] == [False] * 3
    assert all(row["logprob_gap"] < 1e-5 for row in train_metrics(folder))
    assert run_cli("gate", folder).returncode == 1


def test_flat_groups_are_refilled_and_no_task_is_skipped(tmp_path, model):
    odd_only = reward_file(tmp_path, "[n * (int(p[-2]) % 2) for n, p in enumerate(prompts)]")
    folder = run(prompt_recipe(tmp_path, model, odd_only | {"train.refills": 8, "train.steps": 2}))
    assert [row["mixed_groups"] for row in train_metrics(folder)] == [2, 2]
    drawn = [
        group["task_id"] for step in RunFolder(folder).events("step") for group in step["groups"]
    ]
    assert 4 < len(drawn) == len(set(drawn))


def test_a_skipped_publication_stops_the_run(tmp_path, model, monkeypatch):
    async def only_claims(self, weights, version):
        await publish(self, stale, version)

    publish = EmbeddedSampler.publish
    recipe = load_recipe(prompt_recipe(tmp_path, model))
    stale = Learner(recipe.model, recipe.learner, seed=0).weights()
    monkeypatch.setattr(EmbeddedSampler, "publish", only_claims)
    with pytest.raises(PatchgymError, match="log-prob"):
        train_recipe(recipe, tmp_path / "run")
    assert len(RunFolder(tmp_path / "run").events("step")) == 1


def test_a_sampler_at_another_temperature_stops_the_run_before_any_update(
    tmp_path, model, monkeypatch
):
    sample = EmbeddedSampler.sample
    monkeypatch.setattr(
        EmbeddedSampler,
        "sample",
        lambda self, request: sample(self, replace(request, temperature=1.0)),
    )
    with pytest.raises(PatchgymError, match="not one policy"):
        run(prompt_recipe(tmp_path, model, {"sampling.temperature": 0.3}))
    assert not RunFolder(tmp_path / "run").events("step")


@pytest.mark.parametrize("provider", places(*LOCAL, *REMOTE))
def test_a_training_step_on_each_provider(tmp_path, model, provider):
    write_tasks(tmp_path / "tasks.jsonl", [Task(id="a"), Task(id="b")])
    changes = {"sandbox": open_place(provider).table, "train.steps": 1}
    folder = run(sandbox_recipe(tmp_path, model, tmp_path / "tasks.jsonl", changes))
    assert_real_update(folder)
    [values] = train_metrics(folder)
    assert values["faults"] == 0 and values["tokens"] < values["tokens_unpacked"]


@pytest.mark.full
def test_warm_start_then_grpo_on_real_tests(tmp_path, repairs):
    model = tiny_model(tmp_path / "model", hidden_size=64, intermediate_size=128)
    changes = {
        "agent": {"name": "editor", "statement_chars": 0},
        "grader.name": "tests",
        "model.lora.enabled": False,
        "tasks.hint": "line",
        "tasks.require_controls": True,
        "sampling.max_tokens": 48,
        "warm_start": {"steps": 45, "batch_size": 2, "optimizer": {"learning_rate": 5e-3}},
        "optimizer.learning_rate": 1e-4,
        "train.steps": 2,
    }
    folder = run(sandbox_recipe(tmp_path, model, repairs, changes))
    assert all(check.passed for check in gate_run(folder))
    assert [event["stage"] for event in RunFolder(folder).events("evaluated")] == [
        "start",
        "warm_start",
        "step 2",
    ]

    assert harvest(folder, tmp_path / "sft.jsonl") and harvest(
        folder, tmp_path / "dpo.jsonl", pairs=True
    )
    pair = json.loads((tmp_path / "dpo.jsonl").read_text().splitlines()[0])
    successes = [json.loads(line)["messages"] for line in (tmp_path / "sft.jsonl").open()]
    assert pair["prompt"] + pair["chosen"] in successes
    assert pair["prompt"] + pair["rejected"] not in successes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"budgets.context": 20}, "does not fit in 20 tokens"),
        ({"model.name": "./nowhere"}, "does not exist"),
        ({"warm_start.steps": 1, "budgets.tokens": 1}, "can show no trusted fix"),
        ({"task": {"bug": b"", "fix": b""}}, "fail their controls"),
        ({"task": {"fix": b""}, "warm_start.steps": 1}, "have none to show"),
        ({"task": {"fix": b"", "location": None}}, "this task does not know"),
    ],
)
def test_preflight_refuses_and_leaves_no_folder(tmp_path, model, repairs, changes, message):
    changes = {"agent.name": "editor", "grader.name": "tests", "tasks.hint": "line", **changes}
    if update := changes.pop("task", None):
        tasks = run_to_end(sample_tasks(tmp_path / "shop"))
        write_tasks(repairs, [task.model_copy(update=update) for task in tasks])
    with pytest.raises(InputError, match=message):
        run(sandbox_recipe(tmp_path, model, repairs, changes))
    assert not (tmp_path / "run").exists()


def test_rl_needs_no_gold_patch(tmp_path, model, repairs, caplog):
    tasks = run_to_end(sample_tasks(tmp_path / "shop"))
    unknown = {"fix": b"", "location": None}
    write_tasks(repairs, [task.model_copy(update=unknown) for task in tasks])
    changes = {"grader.name": "tests", "tasks.hint": "line", "eval.limit": 0}
    changes |= {"train.steps": 1, "train.batch_size": 1, "train.group_size": 2}
    folder = RunFolder(run(sandbox_recipe(tmp_path, model, repairs, changes)))
    assert folder.events("started")[0]["hint"] == "none"
    assert {episode["reason"] for episode in folder.episodes()} == {"tests_failed"}
    assert "half checked" in caplog.text and "get no hint" in caplog.text


@pytest.mark.parametrize(
    ("rewards", "warned"),
    [("[0.0 for _ in completions]", True), ("list(map(float, range(len(completions))))", False)],
)
def test_a_run_that_changed_no_weight_says_so(tmp_path, model, caplog, rewards, warned):
    run(prompt_recipe(tmp_path, model, reward_file(tmp_path, rewards) | {"train.steps": 1}))
    assert ("no step of RL changed the weights" in caplog.text) == warned


def test_rewards_see_only_real_answers(tmp_path, model):
    changes = reward_file(tmp_path, "[1 / len(text) for text in completions]")
    assert train_metrics(run(prompt_recipe(tmp_path, model, changes | {"train.steps": 1})))


def test_a_warm_start_goes_past_fixes_that_cannot_be_shown(tmp_path, model):
    tasks = run_to_end(sample_tasks(tmp_path / "shop"))[:2]
    tasks[1] = tasks[1].model_copy(update={"fix": b""})
    write_tasks(tmp_path / "t.jsonl", [t.model_copy(update={"split": "train"}) for t in tasks])
    changes = {"agent.name": "editor", "grader.name": "tests", "tasks.hint": "line"}
    changes |= {"warm_start": {"steps": 2, "batch_size": 1}, "train.steps": 0}
    folder = RunFolder(run(sandbox_recipe(tmp_path, model, tmp_path / "t.jsonl", changes)))
    assert [row["phase"] for row in folder.metric_rows()] == ["warm_start"]
    assert folder.events("finished")


def test_other_tasks_in_the_run_folder_are_not_replaced(tmp_path, model):
    write_tasks(tmp_path / "run" / "tasks.jsonl", [Task(id="mine")])
    with pytest.raises(InputError, match="holds other tasks"):
        run(prompt_recipe(tmp_path, model))


def test_the_gap_limit_follows_the_precision(tmp_path, model):
    recipe = load_recipe(prompt_recipe(tmp_path, model), {"train.max_logprob_gap": None})
    assert (recipe.gap_limit, recipe.with_model(dtype="bfloat16").gap_limit) == (0.01, 0.25)


def test_rollout_shows_the_tokens_that_would_be_trained_on(tmp_path, model):
    write_tasks(tmp_path / "tasks.jsonl", [Task(id="a")])
    data, text = preview(
        load_recipe(sandbox_recipe(tmp_path, model, tmp_path / "tasks.jsonl")), "a"
    )
    assert "<|im_start|>user\nhello" in text and "call 2, sampled: 8 tokens, trained on" in text
    assert f"reward {data['reward']:g}" in text and data["refused"] is None


def test_export_loads_in_peft_and_in_transformers(tmp_path, model):
    folder = run(prompt_recipe(tmp_path, model))
    export_run(folder, tmp_path / "adapter")
    export_run(folder, tmp_path / "merged", merge=True)
    ids = torch.tensor([[5, 6, 7]])
    base = AutoModelForCausalLM.from_pretrained(model)
    before = base(ids).logits
    adapted = PeftModel.from_pretrained(base, tmp_path / "adapter")(ids).logits
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits
    assert torch.allclose(adapted, merged, atol=1e-4) and not torch.allclose(
        before, merged, atol=1e-3
    )
    with pytest.raises(InputError, match="not empty"):
        export_run(folder, tmp_path / "merged")


@pytest.mark.full
def test_rl_through_the_repair_agent_trains_episodes_of_several_calls(tmp_path, model):
    fixes = [f"-amount -= price\n+amount {sign}= price" for sign in "+*/%"]
    changes = {"agent": {"name": "repair", "tries": 2}, "train.group_size": 8, "eval.limit": 0}
    folder = run(repair_recipe(tmp_path, model, {"def total": fixes}, changes))
    assert_real_update(folder)
    assert (2, 1) in {(row["calls"], row["reward"]) for row in RunFolder(folder).episodes()}
