import pytest
from support.sample_repo import sample_tasks
from support.training import sandbox_recipe, train_metrics

from patchgym import InputError, load_recipe, train_recipe
from patchgym.evaluation.verify import verify
from patchgym.runs.folder import RunFolder
from patchgym.stopping import run_to_end
from patchgym.tasks.examples.pipeline import write_examples
from patchgym.tasks.examples.settings import ExampleSettings
from patchgym.tasks.store import TaskFile, write_tasks
from patchgym.tasks.workbench import Workbench


@pytest.fixture
def train(tmp_path, model):
    """On examples from the sample project, joined as by `cat` with its tasks or without them."""
    tasks = run_to_end(sample_tasks(tmp_path / "shop"))

    def train(changes, *, joined, held_out=tasks, test=0):
        path, settings = tmp_path / "all.jsonl", ExampleSettings(validation=0, test=test)
        write_examples(str(tmp_path / "shop"), path, settings, held_out)
        write_tasks(tmp_path / "tasks.jsonl", tasks if joined else [])
        path.write_bytes(path.read_bytes() + (tmp_path / "tasks.jsonl").read_bytes())
        changes = {"agent.name": "editor", "grader.name": "tests", "train.steps": 1, **changes}
        train_recipe(load_recipe(sandbox_recipe(tmp_path, model, path, changes)), tmp_path / "run")
        return RunFolder(tmp_path / "run"), TaskFile(path)

    return train


def test_sft_learns_from_the_train_split_and_builds_nothing(train, monkeypatch):
    monkeypatch.delattr(Workbench, "_build")
    changes = {"algorithm": "sft", "train.steps": 4, "train.batch_size": 3}
    run, examples = train(changes, joined=False, held_out=(), test=0.5)
    drawn = {task for step in run.events("step") for task in step["task_ids"]}
    assert drawn == {each.id for each in examples if each.split == "train"}
    assert len(drawn) < len(examples)
    first, *_, last = train_metrics(run.path)
    assert last["loss"] < first["loss"]
    assert not verify(run.path).problems


@pytest.mark.full
def test_examples_serve_the_warm_start_and_only_tasks_are_played(train):
    changes = {"warm_start": {"steps": 1, "batch_size": 8}, "train.group_size": 2}
    run, file = train(changes, joined=True)
    shown = run.events("warm_started")[0]["task_ids"]
    assert {file.get(task).kind for task in shown} == {"repair", "unvalidated"}
    assert {file.get(episode["task_id"]).kind for episode in run.episodes()} == {"repair"}


@pytest.mark.parametrize(
    ("changes", "file", "message"),
    [
        ({"warm_start.steps": 1}, {"joined": False}, "has only unvalidated examples"),
        ({}, {"joined": True}, "warm_start.steps is 0"),
        ({"algorithm": "sft", "eval.split": "test"}, {"joined": False}, "no task with tests"),
        ({"algorithm": "sft"}, {"joined": True, "held_out": ()}, "function of a held-out task"),
    ],
)
def test_other_uses_are_refused(train, changes, file, message):
    with pytest.raises(InputError, match=message):
        train(changes, **file)
