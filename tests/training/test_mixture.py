import json
from collections import Counter

import pytest
import tomli_w
from support import training
from support.training import assert_real_update, puppet, repair_recipe, train_metrics

from patchgym import InputError, Task, load_recipe, train_recipe
from patchgym.evaluation.recipes import tables_for_attempts
from patchgym.evaluation.verify import verify
from patchgym.runs.folder import RunFolder
from patchgym.tasks.selection import Selection
from patchgym.training.export import export_run
from patchgym.training.task_samplers.base import TaskSampler
from patchgym.training.task_samplers.mixture import Mixture, join_sources

RIGHT = "amount += price"
LETTERS = [{"name": f"{training.__file__}:letters"}]


def rows(path, key="prompt", count=6):
    texts = (f"Say something about {path.stem} {number}." for number in range(count))
    path.write_text("\n".join(json.dumps({key: text}) for text in texts))
    return {"path": path.name, "eval_fraction": 0.3}


def written(folder, model, **tables):
    base = {"model": {"name": str(model), "dtype": "float32"}, "train": {"steps": 2}}
    (folder / "mix.toml").write_text(tomli_w.dumps(base | tables))
    return folder / "mix.toml"


def test_every_stretch_of_draws_has_each_share():
    weights = {"a": 3, "b": 1, "c": 0.5}
    tasks = {name: [Task(id=f"{name}{at}", source=name) for at in range(5)] for name in weights}
    mixture = Mixture({name: TaskSampler(None, tasks[name], 0, {}) for name in weights}, weights)
    drawn = [mixture.draw(place) for place in reversed(range(90))][::-1]
    for start in range(81):
        counts = Counter(task.source for task in drawn[start : start + 9])
        assert all(abs(counts[name] - 2 * weight) <= 1 for name, weight in weights.items())
    assert set(Counter(task.id for task in drawn if task.source == "a").values()) == {12}


def test_each_source_has_its_own_agent_rewards_and_report(tmp_path, model):
    replies = {"def total": [RIGHT, "amount *= price"], "Say": ["abc", "xyz"]}
    repair_recipe(tmp_path, model, replies)
    mix = [
        {"name": "shop", "tasks": {"path": "tasks.jsonl"}, "agent": {"name": "editor"}},
        {"name": "talk", "weight": 3, "data": rows(tmp_path / "talk.jsonl"), "rewards": LETTERS},
    ]
    path = written(tmp_path, model, mix=mix, deterministic=True)
    changes = puppet(replies) | {"train.group_size": 4, "train.batch_size": 4}

    def train(out, steps):
        recipe = load_recipe(path, changes | {"train.steps": steps})
        return train_recipe(recipe, tmp_path / out, resume=True)

    train("run", 1)
    result = train("run", 2)
    assert_real_update(result.run_path)
    assert not verify(result.run_path).problems
    for values in train_metrics(result.run_path):
        assert (values["shop/groups"], values["talk/groups"]) == (1, 3)
        mean = (values["shop/reward"] + 3 * values["talk/reward"]) / 4
        assert values["reward"] == pytest.approx(mean)
    reasons = {(row["source"], row["reason"]) for row in RunFolder(result.run_path).episodes()}
    assert {("shop", "resolved"), ("shop", "tests_failed"), ("talk", "scored")} <= reasons
    assert ("shop", "scored") not in reasons
    score = result.scores["step 2"]
    assert score["shop/graded"] == 1 and score["graded"] == 1 + score["talk/graded"]

    export_run(result.run_path, tmp_path / "export")
    for trained in (result.run_path, tmp_path / "export"):
        assert tables_for_attempts({"model": {"name": trained}})["agent"]["name"] == "editor"


def test_datasets_mix_for_sft_too(tmp_path, model):
    mix = [{"name": name, "data": rows(tmp_path / f"{name}.jsonl", "text", 12)} for name in "ab"]
    recipe = load_recipe(written(tmp_path, model, mix=mix, algorithm="sft"))
    scores = train_recipe(recipe, tmp_path / "run").scores
    assert all(scores["step 2"][key] < scores["start"][key] for key in ("a/loss", "b/loss"))


def test_what_one_source_holds_out_no_other_trains_on(tmp_path):
    sources = {}
    for name, held_out in (("a", "x"), ("b", "y")):
        splits = {key: "validation" if key == held_out else "train" for key in "xyz"}
        tasks = [Task(id=key, kind="prompt", split=split) for key, split in splits.items()]
        sources[name] = Selection.of(tasks, "all")
    joined = join_sources(sources, tmp_path / "tasks.jsonl")
    assert [task.id for task in joined] == ["a.x", "a.z", "b.y", "b.z"]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"mix": [{"name": "a", "data": {"path": "x"}}]}, "mix, a: prompts need a reward"),
        ({"mix": [{"name": "a"}]}, "mix, a: grpo has nothing to train on"),
        ({"mix": [{"name": "a", "tasks": {"path": "x"}}] * 2}, "the same name"),
        ({"mix": [{"name": "a"}], "tasks": {"path": "x"}}, "belong to its sources"),
        ({"mix": [{"name": "a", "tasks": {"path": "x"}, "agent": {"name": "tol"}}]}, "a: unknown"),
    ],
)
def test_a_wrong_mix_is_refused(tmp_path, model, tables, message):
    with pytest.raises(InputError, match=message):
        load_recipe(written(tmp_path, model, **tables))
