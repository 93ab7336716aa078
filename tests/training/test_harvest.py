"""From a teacher's endpoint to a student, and what `gate` then knows."""

import json
from itertools import cycle

import pytest
from support.endpoints import serving
from support.sample_repo import sample_tasks
from support.training import prompt_recipe

from patchgym import InputError, load_recipe, train_recipe
from patchgym.evaluation.baseline import run_baseline
from patchgym.evaluation.lineage import lineage
from patchgym.evaluation.settings import BaselineSettings
from patchgym.stopping import run_to_end
from patchgym.training.harvest import harvest

RIGHT = {"def total": "amount += price", "def clamp": "if value < low:"}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return run_to_end(sample_tasks(tmp_path_factory.mktemp("shop")))


def evaluate(tasks, out, answer, **settings):
    with serving(answer) as server:
        table = {"model": {"name": server.url}, "agent": {"name": "editor"}} | settings
        run_to_end(run_baseline(tasks, BaselineSettings.check(table, "the test"), out))
    return out


def knowing(prompt):
    return next((fix for function, fix in RIGHT.items() if function in prompt), "pass")


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_teachers_successes_train_a_student_and_held_out_ones_stay_out(tasks, tmp_path, model):
    run = evaluate(tasks, tmp_path / "teacher", knowing, split="all")
    for name, held_out, met in (
        ("plain", False, ["shop.total"]),
        ("all", True, ["shop.total", "shop.clamp"]),
    ):
        path = tmp_path / f"{name}.jsonl"
        assert harvest(run, path, held_out=held_out) == len(met)
        changes = {"algorithm": "sft", "data.path": str(path), "rewards": [], "train.steps": 1}
        student = train_recipe(
            load_recipe(prompt_recipe(tmp_path, model, changes)), tmp_path / name
        )
        found = lineage([str(student.run_path)], tasks)
        assert found["trained_on"] == met and read(path)[0]["source_model"] in found["origins"]
    assert read(path)[0]["messages"][-1]["content"] in RIGHT.values()


def test_successes_on_the_test_split_alone_are_named_as_the_cause(tasks, tmp_path):
    with pytest.raises(InputError, match=r"only on held-out ones.*--split train"):
        harvest(evaluate(tasks, tmp_path / "teacher", knowing), tmp_path / "rows.jsonl")


def test_samples_give_pairs(tasks, tmp_path):
    answers = cycle(["amount += price", "amount *= price"])
    run = evaluate(tasks[:1], tmp_path / "teacher", lambda _: next(answers), samples=2)
    harvest(run, tmp_path / "pairs.jsonl", pairs=True)
    [pair] = read(tmp_path / "pairs.jsonl")
    assert "+=" in pair["chosen"][0]["content"] and "*=" in pair["rejected"][0]["content"]


def test_a_try_that_failed_is_shown_but_not_trained_on(tasks, tmp_path):
    def answer(prompt):
        return f"-amount -= price\n+amount {'+' if 'Try another' in prompt else '*'}= price"

    run = evaluate(tasks[:1], tmp_path / "teacher", answer, agent={"name": "repair"}, attempts=4)
    harvest(run, tmp_path / "rows.jsonl")
    [row] = read(tmp_path / "rows.jsonl")
    replies = [message for message in row["messages"] if message["role"] == "assistant"]
    assert [reply.get("weight", 1) for reply in replies] == [0, 1]
