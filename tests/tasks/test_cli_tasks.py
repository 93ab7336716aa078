import json
import subprocess
import sys

import pytest
from support.sample_repo import sample_tasks, write_sample_repo
from support.swe_rows import smith_row, write_rows

from patchgym.records import Environment
from patchgym.tasks.store import TaskFile, write_tasks


def tasks(*arguments):
    command = [sys.executable, "-m", "patchgym", "tasks", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    result = json.loads(done.stdout)
    return done.returncode, result["error"] if "exit_status" in result else result


def test_make_then_check(tmp_path):
    repo, out = write_sample_repo(tmp_path / "my shop"), tmp_path / "new" / "tasks.jsonl"
    status, made = tasks(
        "make", repo, "--out", out, "--limit", 1, "--hint", "Line", "--set", "test=0"
    )
    assert (status, made["tasks"], made["hint"]) == (0, 1, "line")
    assert TaskFile(out)[0].id.startswith("my-shop.")
    status, checked = tasks("check", out)
    assert (status, checked["valid"], checked["invalid"]) == (0, 1, 0)


async def test_one_bad_task_or_environment_does_not_lose_the_others(tmp_path):
    good, second, third, _ = await sample_tasks(tmp_path / "shop")
    lost = Environment(source=str(tmp_path / "missing"))
    bad = [second.model_copy(update={"fix": b""}), third.model_copy(update={"environment": lost})]
    file = tmp_path / "tasks.jsonl"
    write_tasks(file, [*bad, good])

    status, prepared = tasks("prepare", file)
    assert (status, prepared["prepared"], prepared["failed"]) == (2, 1, 1)
    status, checked = tasks("check", file, "--valid-out", file)
    assert (status, checked["reasons"]) == (1, {"no_solution": 1, "no_environment": 1})
    assert list(TaskFile(file)) == [good]


STINGY = """
import sys
from patchgym import Grade
from patchgym.grading.repair import RepairGrader

class Stingy(RepairGrader):
    async def grade(self, task, submission, fresh):
        return Grade(reward=0, reason="stingy", detail=f"torch: {'torch' in sys.modules}")
"""


async def test_controls_run_through_a_recipes_grader_without_torch(tmp_path):
    [task, *_] = await sample_tasks(tmp_path / "shop")
    write_tasks(tmp_path / "tasks.jsonl", [task])
    (tmp_path / "own.py").write_text(STINGY)
    (tmp_path / "r.toml").write_text('tasks.path = "tasks.jsonl"\ngrader.name = "own.py:Stingy"')
    status, checked = tasks("check", tmp_path / "tasks.jsonl", "--recipe", tmp_path / "r.toml")
    assert (status, checked["invalid_tasks"][0]["detail"]) == (1, "stingy: torch: False")


async def test_make_and_import_run_tests_in_a_recipes_sandbox(tmp_path):
    (tmp_path / "r.toml").write_text('sandbox = {name = "docker", base_image = "no image"}')
    [task, *_] = await sample_tasks(tmp_path / "shop")
    row = smith_row(patch=task.bug.decode(), problem_statement="")
    rows = write_rows(tmp_path / "rows.jsonl", [row])
    for command in (["make"], ["import", rows, "--state-from-tests", "--source"]):
        flags = ["--out", tmp_path / "tasks.jsonl", "--recipe", tmp_path / "r.toml"]
        status, error = tasks(*command, tmp_path / "shop", *flags)
        assert status == 2 and "sandbox.base_image is 'no image'" in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--limit", 0], "limit"),
        (["--kind", "typo"], "'operator'"),
        (["--set", "per_functoin=1"], "did you mean 'per_function'"),
        (["--require=--pre"], "not a requirement"),
        (["--out", "."], "cannot write"),
    ],
)
def test_bad_flags_are_refused_before_any_work(tmp_path, flags, message):
    status, error = tasks("make", tmp_path, "--out", tmp_path / "tasks.jsonl", *flags)
    assert status == 2
    assert message in error


def test_only_a_tasks_file_is_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    status, error = tasks("make", tmp_path, "--out", tmp_path / "notes.txt")
    assert status == 2 and "no tasks file" in error
    assert (tmp_path / "notes.txt").read_text() == "mine"
