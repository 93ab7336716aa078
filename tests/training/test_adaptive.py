import json
import random

import pytest
from support.training import prompt_recipe, puppet, run_cli, train_metrics

from patchgym import InputError, Task, load_recipe, train_recipe
from patchgym.runs.folder import RunFolder
from patchgym.tasks.selection import Selection
from patchgym.training.task_samplers.adaptive import Adaptive
from patchgym.training.task_samplers.base import TaskSampler

ADAPTIVE = {"task_sampler.name": "adaptive"}
# Of the eight prompts, those on 0 and 1 get mixed rewards.
REPLIES = {"about 0": ["abc", "xyz"], "about 1": ["abc", "xyz"], "about 2": ["abc"], "Say": ["z"]}


def simulated(kind, rates, steps, seed=0):
    """The ids that were drawn, and the share of flat groups. The state goes through JSON."""
    tasks, rng = Selection.of([Task(id=name) for name in rates], "all"), random.Random(seed)
    drawn, flat, state = [], 0, {}
    for step in range(steps):
        sampler = kind(kind.Settings(), tasks, seed, state := json.loads(json.dumps(state)))
        for task in [sampler.draw(8 * step + at) for at in range(8)]:
            rewards = [float(rng.random() < rates[task.id]) for _ in range(8)]
            sampler.observe(task, rewards)
            drawn.append(task.id)
            flat += len(set(rewards)) == 1
    return drawn, flat / len(drawn)


@pytest.mark.parametrize("count", [72, 2000])
@pytest.mark.parametrize("flat", [0.35, 0.5, 0.8])
def test_it_halves_the_share_of_flat_groups(count, flat):
    rng = random.Random(1)
    rates = {
        f"t{at}": rng.choice([0, 1]) if rng.random() < flat else rng.uniform(0.2, 0.8)
        for at in range(count)
    }
    before, after = (simulated(kind, rates, steps=40)[1] for kind in (TaskSampler, Adaptive))
    assert before >= 1 / 3 and after <= before / 2


def test_every_task_is_revisited_however_flat():
    drawn, _ = simulated(Adaptive, {"mixed": 0.5} | dict.fromkeys("abcde", 0), steps=10)
    assert all(drawn.count(name) >= 3 for name in "abcde") and drawn.count("mixed") > 40


def test_no_task_takes_over():
    drawn, _ = simulated(Adaptive, {"mixed": 0.5} | dict.fromkeys(map(str, range(40)), 0), steps=15)
    assert 16 <= drawn.count("mixed") < 16 + 8


def test_a_run_resumes_exactly_and_turns_to_the_mixed_tasks(tmp_path, model):
    path = prompt_recipe(tmp_path, model, puppet(REPLIES) | ADAPTIVE | {"train.batch_size": 4})

    def train(out, steps):
        return train_recipe(load_recipe(path, {"train.steps": steps}), tmp_path / out, resume=True)

    train("cut", 3)
    assert train("cut", 6).policy_digest == train("whole", 6).policy_digest
    assert sum(step["mixed_groups"] for step in train_metrics(tmp_path / "cut")[3:]) >= 7


@pytest.mark.full
def test_it_starts_from_an_evaluation(tmp_path, model):
    path = prompt_recipe(tmp_path, model, puppet(REPLIES) | {"train.steps": 0})
    tasks = train_recipe(load_recipe(path), tmp_path / "empty").run_path / "tasks.jsonl"
    flags = ["--model", model, "--recipe", path, "--samples", 8, "--out", tmp_path / "rates"]
    sampler = f'sampler.name="{puppet({})["sampler"]["name"]}"'
    replies = ", ".join(f'"{key}" = {json.dumps(each)}' for key, each in REPLIES.items())
    done = run_cli(
        "eval", tasks, *flags, "--set", sampler, "--set", f"sampler.replies={{{replies}}}"
    )
    assert done.returncode == 0, done.stderr

    def first_step(evaluation):
        changes = {"task_sampler.evaluation_path": str(tmp_path / evaluation), "train.steps": 1}
        recipe = load_recipe(path, ADAPTIVE | changes | {"train.batch_size": 10})
        return RunFolder(train_recipe(recipe, tmp_path / "run").run_path).events("step")[0]

    with pytest.raises(InputError, match="has no training task with two graded episodes"):
        first_step("empty")
    drawn = [group["task_id"] for group in first_step("rates")["groups"]]
    assert sum(sorted(map(drawn.count, set(drawn)))[-2:]) >= 7
