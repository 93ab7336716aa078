"""A run on a large tasks file keeps what it drew, and that is evidence enough."""

import pytest
from support.training import assert_real_update, letters, sandbox_recipe

from patchgym import InputError, Task, load_recipe, train_recipe
from patchgym.evaluation.lineage import lineage
from patchgym.evaluation.verify import verify
from patchgym.runs.folder import RunFolder
from patchgym.tasks import kept
from patchgym.tasks.store import TaskFile, write_tasks
from patchgym.training.export import export_run

TASKS = [
    Task(id=f"t{n}", kind="prompt", statement=f"Say {n}.", split="train" if n > 3 else "test")
    for n in range(20)
]


@pytest.fixture
def train(model, tmp_path):
    write_tasks(tmp_path / "tasks.jsonl", TASKS)

    def train(steps, source="tasks.jsonl", out="run"):
        rewards = [{"name": f"{letters.__module__}:letters"}]
        changes = {"train.steps": steps, "eval.limit": 1, "tasks.hint": "line", "rewards": rewards}
        recipe = load_recipe(sandbox_recipe(tmp_path, model, tmp_path / source, changes))
        return train_recipe(recipe, tmp_path / out, resume=True)

    return train


def test_only_drawn_tasks_are_kept_and_the_run_resumes_verifies_and_exports(
    train, tmp_path, monkeypatch
):
    whole = train(2, out="whole")
    monkeypatch.setattr(kept, "WHOLE_UP_TO_BYTES", 100)
    run = train(1).run_path
    copy = run / "tasks.jsonl"
    with copy.open("a") as file:  # as a kill leaves it
        file.write('{"id": "never logged"}\n{"id": "t')
    assert TaskFile(copy)[-1].id == "never logged"
    assert [str(each) for each in verify(run).problems] == ["tasks.jsonl: edited"]

    (tmp_path / "tasks.jsonl").rename(tmp_path / "moved.jsonl")
    with pytest.raises(InputError, match=r"keeps only the tasks that it has drawn.*tasks.path"):
        train(2)
    assert train(2, "moved.jsonl").policy_digest == whole.policy_digest
    assert_real_update(run)

    (tmp_path / "moved.jsonl").unlink()
    played = {row["task_id"] for row in RunFolder(run).episodes()}
    assert sorted(TaskFile(copy), key=TASKS.index) == [t for t in TASKS if t.id in played]
    assert len(played) == 5 and not verify(run).problems
    assert lineage([str(run)], TASKS)["runs"][0]["problem"] is None
    card = (export_run(run, tmp_path / "out")["out"] / "README.md").read_text()
    assert "4 in test, 16 in train" in card
    assert TaskFile(whole.run_path / "tasks.jsonl").digest in card

    write_tasks(tmp_path / "moved.jsonl", TASKS)
    written = copy.read_bytes()
    for damaged in (written.replace(b"Say", b"Pay", 1), written[:-1], None):
        copy.write_bytes(damaged) if damaged else copy.unlink()
        assert [each.file for each in verify(run).problems] == ["tasks.jsonl"]
    with pytest.raises(InputError, match=r"tasks\.jsonl is missing or edited"):
        train(3, "moved.jsonl")


def test_a_run_with_a_whole_copy_goes_on_with_it(train, tmp_path, monkeypatch):
    run = train(1).run_path
    monkeypatch.setattr(kept, "WHOLE_UP_TO_BYTES", 100)
    train(2)
    assert (run / "tasks.jsonl").read_bytes() == (tmp_path / "tasks.jsonl").read_bytes()
    assert not verify(run).problems
