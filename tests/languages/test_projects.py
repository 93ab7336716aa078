"""Projects in other languages than Python, from recognising them to their tasks."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.histories import Repository
from support.other_languages import GO, SHELL, javascript, needs_go, needs_node, task_in
from support.sample_repo import write_files

from patchgym.errors import InputError
from patchgym.languages.registry import recognise
from patchgym.tasks.controls import check_task
from patchgym.tasks.store import TaskFile
from patchgym.tasks.workbench import open_bench

full = pytest.mark.full


def patchgym(*arguments, **env):
    command = [sys.executable, "-m", "patchgym", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    assert "Traceback" not in done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("scripts", "runner", "options"),
    [
        ({"test": "xo && nyc mocha -R dot --bail -r should test/"}, "mocha", "-r should test/"),
        ({"test": "run-s lint unit", "unit": "TZ=UTC jest --coverage -i"}, "jest", "TZ=UTC"),
        ({"test": "pnpm lint && vitest run --typecheck"}, "vitest", ""),
        ({"test": "c8 tsx --test 'src/**/*.test.ts'"}, "node", "--import tsx src/**/*.test.ts"),
        (
            {"test": "node --experimental-vm-modules node_modules/jest/bin/jest.js"},
            "jest",
            "NODE_OPTIONS=--experimental-vm-modules",
        ),
        ({"test": "npm test && it's"}, "mocha", ""),  # by what is installed
    ],
)
def test_the_runner_is_the_one_that_npm_test_reaches(scripts, runner, options, tmp_path):
    manifest = json.dumps({"scripts": scripts, "devDependencies": {"mocha": "*"}})
    write_files(tmp_path, {"package.json": "\ufeff" + manifest + "\r\n"})
    language, plan = recognise(tmp_path, "it")
    assert (language, plan.runner, " ".join(plan.options)) == ("javascript", runner, options)


@pytest.mark.parametrize(
    ("files", "language"),
    [
        (GO | {"tools/generate.py": "", "package.json": "{}"}, "go"),
        (javascript("jest") | {"scripts/release.py": ""}, "javascript"),
        (javascript("jest") | {"pyproject.toml": "", "tests/test_a.py": ""}, "python"),
    ],
)
def test_tests_and_a_manifest_tell_the_language(files, language, tmp_path):
    assert recognise(write_files(tmp_path, files), "it")[0] == language


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"Cargo.toml": "", "src/lib.rs": "", "tools/release.py": ""},
            "--setup and --test-command",
        ),
        ({"package.json": '{"scripts": {"test": "ava"}}', "test.js": ""}, "mocha, jest, vitest"),
        ({"package.json": '{"name": "a",}'}, "package.json is not JSON .*line 1"),
    ],
)
def test_a_project_that_fits_none_is_told_so(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        recognise(write_files(tmp_path, files), "it")


def without(tmp_path, *programs):
    """A PATH with everything else."""
    (folder := tmp_path / "bin").mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name not in programs:
            (folder / program.name).symlink_to(program)
    return str(folder)


def test_a_missing_toolchain_is_named_with_its_remedy(tmp_path):
    make = ["tasks", "make", write_files(tmp_path / "shop", GO), "--out", tmp_path / "out.jsonl"]
    result = patchgym(*make, PATH=without(tmp_path, "go"))
    assert result["exit_status"] == 2 and "go is not on the PATH; run: " in result["error"]


@full
def test_doctor_names_missing_toolchains(tmp_path):
    found = patchgym("doctor", PATH=without(tmp_path, "go", "node"))["programs"]
    assert not found["go"]["ok"] and "golang-go" in found["go"]["detail"]
    assert not found["node"]["ok"] and "version 20 or later" in found["node"]["detail"]


async def check(task):
    async with open_bench() as bench:
        control = await check_task(task, bench)
    assert control.valid, control.detail


PROJECTS = [
    pytest.param(GO, marks=[full, needs_go], id="go"),
    pytest.param(javascript("node"), marks=needs_node, id="node"),
    *(
        pytest.param(javascript(runner), marks=[full, needs_node], id=runner)
        for runner in ("mocha", "jest", "vitest")
    ),
]


@pytest.mark.parametrize("files", PROJECTS)
async def test_a_bug_is_planted(files, tmp_path):
    out = tmp_path / "out.jsonl"
    result = patchgym(
        "tasks", "make", write_files(tmp_path / "shop", files), "--out", out, "--limit", 1
    )
    assert result.get("tasks") == 1, result
    [task] = TaskFile(out)
    assert f"(from {task.tests.fail_to_pass[0].partition('::')[2]})" in task.statement
    await check(task)


@pytest.mark.parametrize("files", [*PROJECTS, pytest.param(SHELL, id="junit")])
async def test_a_fix_is_mined(files, tmp_path):
    [source] = [path for path, text in files.items() if "+=" in text]
    [tests] = [path for path, text in files.items() if "net(3" in text.lower() or "net 3" in text]
    repo = Repository(tmp_path / "shop", files | {source: files[source].replace("+=", "-=")})
    repo.commit("Add the prices up", {source: files[source], tests: files[tests] + "\n"})
    flags = ["--test-command", "bash tests/run.sh"] if files is SHELL else []
    result = patchgym("tasks", "mine", repo.path, "--out", tmp_path / "out.jsonl", *flags)
    assert result.get("tasks") == 1, result
    [task] = TaskFile(tmp_path / "out.jsonl")
    assert len(task.tests.fail_to_pass) == len(task.tests.pass_to_pass) == 1
    assert str(task.location.function).lower() == ("none" if files is SHELL else "total")
    assert task.statement.startswith("Add the prices up") and "-3" in task.statement


@full
@needs_go
async def test_a_go_dependency_is_there_without_a_network(tmp_path, monkeypatch):
    """The proxy is a folder."""
    module, archive = "example.test/cents", io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr(f"{module}@v1.0.0/go.mod", f"module {module}\n")
        packed.writestr(f"{module}@v1.0.0/money.go", GO["money/money.go"])
    release = {
        "mod": f"module {module}\n",
        "info": '{"Version": "v1.0.0"}',
        "zip": archive.getvalue(),
    }
    write_files(tmp_path, {f"{module}/@v/v1.0.0.{kind}": release[kind] for kind in release})
    monkeypatch.setenv("GOPROXY", tmp_path.as_uri())
    monkeypatch.setenv("GOSUMDB", "off")
    files = {path: text for path, text in GO.items() if not path.startswith("money/")}
    files["shop.go"] = files["shop.go"].replace("example.test/shop/money", module)
    files["go.mod"] += f"\nrequire {module} v1.0.0\n"
    env = os.environ | {"GOMODCACHE": str(tmp_path / "modules"), "GOFLAGS": "-modcacherw"}
    subprocess.run(
        ["go", "mod", "tidy"], cwd=write_files(tmp_path / "shop", files), env=env, check=True
    )
    await check(task_in(tmp_path / "shop", files, ("TestTotal",), ("TestNet",)))
