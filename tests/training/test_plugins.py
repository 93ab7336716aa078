"""An algorithm, a task sampler and a reward, each added from outside."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.sample_repo import sample_tasks
from support.training import assert_real_update, prompt_recipe, sandbox_recipe, train_metrics

from patchgym import Grpo, InputError, load_recipe, train_recipe
from patchgym.evaluation.gate import gate_run
from patchgym.evaluation.verify import verify
from patchgym.runs.folder import RunFolder
from patchgym.stopping import run_to_end
from patchgym.tasks.store import write_tasks
from patchgym.training.export import export_run

SAPO = f"{Path(__file__).parents[2]}/examples/custom_algorithm.py:algorithm"
PLUGINS = """
import patchgym

class Ranked(patchgym.Grpo):
    def advantages(self, rewards):
        return [sum(mine > other for other in rewards) - 1.5 for mine in rewards]

class Worst(patchgym.TaskSampler):
    def observe(self, task, rewards):
        self.state[task.id] = self.state.get(task.id, 0) + sum(rewards)

    def draw(self, place):
        return sorted(self.tasks, key=lambda task: self.state.get(task.id, 0))[place % 2]
"""


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    return tmp_path / "mine.py"


def test_the_example_algorithm_trains_is_gated_and_exports(tmp_path, model):
    changes = {"algorithm": SAPO, "sapo.tau_negative": 2, "sapo.kl": 0.1, "train.updates": 2}
    run = train_recipe(load_recipe(prompt_recipe(tmp_path, model, changes)), tmp_path / "run")
    assert_real_update(run.run_path)
    assert [check.passed for check in gate_run(run.run_path)] == [True] * 5
    assert all(row["kl"] > 0 for row in train_metrics(run.run_path))
    assert export_run(run.run_path, tmp_path / "merged", merge=True)["kind"] == "model"


def test_the_example_has_the_gradient_of_grpo_only_at_a_ratio_of_one(tmp_path):
    sapo = load_recipe(prompt_recipe(tmp_path, "model", {"algorithm": SAPO})).build_algorithm()

    def gradient(algorithm):
        logprobs = torch.tensor([0.0, 0.5], requires_grad=True)
        algorithm.policy_loss(logprobs, torch.zeros(2), 1.0)[0].sum().backward()
        return logprobs.grad.tolist()

    assert gradient(Grpo()) == [-1, 0]
    assert gradient(sapo) == pytest.approx([-1, -1.4867], abs=1e-3)
    another_rank = "import pickle, sys, patchgym.distributed.ranks; pickle.load(sys.stdin.buffer)"
    subprocess.run([sys.executable, "-c", another_rank], input=pickle.dumps(sapo), check=True)


def test_advantages_of_ones_own_are_used_and_not_taken_for_forged(tmp_path, model, plugins):
    recipe = load_recipe(prompt_recipe(tmp_path, model, {"algorithm": "mine.py:Ranked"}))
    folder = train_recipe(recipe, tmp_path / "run").run_path
    [group, *_] = RunFolder(folder).events("step")[0]["groups"]
    assert min(group["advantages"]) == -1.5
    found = verify(folder)
    assert (found.problems, found.groups, found.unchecked_groups) == ([], 0, 6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": "gpro"}, "did you mean 'grpo'"),
        ({"algorithm": "json:loads"}, "is no algorithm"),
        ({"algorithm": SAPO, "sapo.tau": 1}, "sapo: unknown key 'tau'"),
        ({"sapo.kl": 1}, "unknown key 'sapo'"),
        ({"task_sampler.name": "best"}, "unknown task_sampler 'best'"),
    ],
)
def test_a_mistake_is_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_recipe(prompt_recipe(tmp_path, "model", changes))


def test_a_task_samplers_state_survives_a_resume(tmp_path, model, plugins):
    path = prompt_recipe(tmp_path, model, {"task_sampler.name": f"{plugins}:Worst"})

    def drawn(name, *lengths):
        for steps in lengths:
            train_recipe(load_recipe(path, {"train.steps": steps}), tmp_path / name, resume=True)
        steps = RunFolder(tmp_path / name).events("step")
        return [group["task_id"] for step in steps for group in step["groups"]]

    whole = drawn("whole", 4)
    assert drawn("resumed", 2, 4) == whole and len(set(whole)) > 4


def test_sft_on_a_tasks_file_learns_the_gold_patches(tmp_path, model):
    write_tasks(tmp_path / "tasks.jsonl", run_to_end(sample_tasks(tmp_path / "shop")))
    changes = {"algorithm": "sft", "agent.name": "editor", "grader.name": "tests"}
    recipe = sandbox_recipe(tmp_path, model, tmp_path / "tasks.jsonl", changes)
    result = train_recipe(load_recipe(recipe), tmp_path / "run")
    losses = [row["loss"] for row in train_metrics(result.run_path)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0]
    assert [score["graded"] for score in result.scores.values()] == [1, 1]
    assert all(check.passed for check in gate_run(result.run_path))
    [step, *_] = RunFolder(result.run_path).events("step")
    assert sorted(step["task_ids"]) == ["shop.discount", "shop.total"]
