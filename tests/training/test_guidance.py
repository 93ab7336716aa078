import pytest
from support.training import prompt_recipe, repair_recipe, train_metrics

from patchgym import InputError, load_recipe, train_recipe
from patchgym.evaluation.verify import verify
from patchgym.runs.folder import RunFolder

SMALL = {"train.group_size": 2, "eval.every": 1}


@pytest.mark.full
def test_a_hint_grows_while_a_task_fails_and_goes_as_it_is_learned(tmp_path, model):
    # Only with the line marked does the editor take a bare line for a fix.
    replies = {"def total": ["amount += price"]}
    changes = SMALL | {"tasks.hint": "function", "guidance.hints": True}
    path = repair_recipe(tmp_path, model, replies, changes)
    for steps in (1, 3):
        train_recipe(load_recipe(path, {"train.steps": steps}), tmp_path / "run", resume=True)
    rows = [row for row in RunFolder(tmp_path / "run").episodes() if row["sample"] == 0]

    def hints(task):
        return [(row["hint"], row["reward"]) for row in rows if row["task_id"] == f"shop.{task}"]

    assert hints("total") == [("function", 0), ("line", 1), ("function", 0)]
    assert hints("discount") == [("function", 0), ("line", 0), ("line", 0)]
    assert hints("is_free") == [("function", 0)] * 4  # held out
    assert [step["hinted_groups"] for step in train_metrics(tmp_path / "run")] == [0, 2, 1]


@pytest.mark.parametrize("weight", [0, 1])
def test_groups_that_all_fail_teach_their_gold_patch(tmp_path, model, weight):
    changes = SMALL | {"guidance.sft_weight": weight, "train.steps": 3, "eval.limit": 0}
    recipe = load_recipe(repair_recipe(tmp_path, model, {}, changes))
    run = RunFolder(train_recipe(recipe, tmp_path / "run").run_path)
    assert [step["updated"] for step in run.events("step")] == [bool(weight)] * 3
    losses = [step.get("guidance_loss") for step in train_metrics(run.path)]
    assert losses[0] > losses[1] > losses[2] if weight else losses == [None] * 3
    assert not verify(run.path).problems


def test_help_that_nothing_would_use_is_refused(tmp_path, model):
    with pytest.raises(InputError, match="guidance is for RL on a tasks file"):
        load_recipe(prompt_recipe(tmp_path, model, {"guidance.hints": True}))
    with pytest.raises(InputError, match="the agent repair reads none"):
        load_recipe(
            repair_recipe(tmp_path, model, {}, {"agent.name": "repair"}), {"guidance.hints": True}
        )
