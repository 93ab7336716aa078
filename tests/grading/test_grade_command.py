import json
import subprocess
import sys

import pytest

from patchgym.patches import make_patch
from patchgym.tasks.store import write_tasks


@pytest.fixture
def grade(shop, tmp_path):
    write_tasks(tmp_path / "tasks.jsonl", shop.values())

    def run(*arguments, stdin=b""):
        command = [sys.executable, "-m", "patchgym", "grade", "tasks.jsonl", *arguments, "--json"]
        done = subprocess.run(command, cwd=tmp_path, input=stdin, capture_output=True)
        result = json.loads(done.stdout)
        return done.returncode, result["error"] if "exit_status" in result else result

    return run


def test_a_patch_is_graded_with_every_status(grade, shop, tmp_path):
    patch = shop["total"].fix + make_patch("notes.md", None, b"x")
    (tmp_path / "fix.diff").write_text(patch.decode(), encoding="utf-16", newline="\r\n")
    status, result = grade("total", "fix.diff")
    assert (status, result["reward"], result["dropped"]) == (0, 1, ["notes.md"])
    status, result = grade("discount", "-")
    assert (status, result["reason"]) == (0, "tests_failed")
    assert set(result["tests"].values()) == {"passed", "failed"}


def test_a_recipe_gives_the_sandbox_and_flags_win_over_it(grade, shop, tmp_path):
    recipe = f'[Sandbox]\nname = "docker"\nhosts = ["unix://{tmp_path}/none.sock"]'
    (tmp_path / "r.toml").write_text(recipe)
    arguments, fix = ("total", "-", "--recipe", "r.toml"), shop["total"].fix
    status, error = grade(*arguments, stdin=fix)
    assert status == 3 and "docker" in error.lower()
    status, result = grade(*arguments, "--set", "sandbox.name=bubblewrap", stdin=fix)
    assert (status, result["reward"]) == (0, 1)


def test_a_recipes_grader_gives_every_status_too_and_its_mistakes_name_it(grade, tmp_path):
    (tmp_path / "r.toml").write_text('grader.name = "tests"')
    arguments = ("discount", "-", "--recipe", "r.toml")
    assert "not_run" not in grade(*arguments)[1]["tests"].values()
    assert "not_run" in grade(*arguments, "--set", "grader.stop-early=true")[1]["tests"].values()
    (tmp_path / "r.toml").write_text('grader.name = "tsts"')
    assert grade(*arguments) == (2, "r.toml: unknown grader 'tsts'; did you mean 'tests'?")


def test_every_prediction_is_accounted_for(grade, shop, tmp_path):
    rows = [
        {"instance_id": "total", "model_patch": shop["total"].fix.decode()},
        {"instance_id": "tax", "model_patch": None},
        {"instance_id": "tax", "model_patch": "I could not do it."},
        {"instance_id": "totl", "model_patch": ""},
        {"id": "total"},
    ]
    (tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, rows)))
    status, result = grade("--predictions", "all.jsonl")
    assert (status, result["resolved"], result["graded"], result["skipped"]) == (0, 1, 3, 2)
    assert result["reasons"] == {"resolved": 1, "tests_failed": 1, "bad_patch": 1}
    assert "did you mean 'total'" in result["results"][3]["skipped"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["total"], "--predictions"),
        (["total", "tasks.jsonl"], "no unified diff"),
        (["--predictions", "tasks.jsonl"], "model_patch"),
    ],
)
def test_bad_input_is_explained(grade, arguments, message):
    status, error = grade(*arguments)
    assert status == 2
    assert message in error
