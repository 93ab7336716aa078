import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from support.endpoints import serving
from support.histories import Repository

from patchgym.errors import FaultError, PatchgymError
from patchgym.patches import parse_patch, touched_paths
from patchgym.tasks.controls import check_task
from patchgym.tasks.mining import trial, validation
from patchgym.tasks.mining.pipeline import mine_file
from patchgym.tasks.mining.settings import MineSettings
from patchgym.tasks.store import TaskFile
from patchgym.tasks.workbench import open_bench

full = pytest.mark.full
MODULE, TESTS = "shop/prices.py", "tests/test_prices.py"
START = {
    "pyproject.toml": '[project]\nname = "shop"\nversion = "1"\n',
    "shop/__init__.py": "",
    MODULE: "def net(price, rebate):\n    return price - rebate\n",
    TESTS: "from shop.prices import *\n\ndef test_net():\n    assert net(3, 1) == 2\n",
    "tests/test_other.py": "def test_other():\n    pass\n",
}
CLAMPED = "max(price - rebate, 0)"


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path / "shop", START)


def commit(repo, message, edit, *assertions):
    """An edit of the module, or an addition to it, with a new test for each assertion."""
    tests = (repo.path / TESTS).read_text()
    for assertion in assertions:
        tests += f"\ndef test_{tests.count('def ')}():\n    assert {assertion}\n"
    if isinstance(edit, str):
        edit = f"{(repo.path / MODULE).read_text()}\n{edit}\n"
    return repo.commit(message, {MODULE: edit, TESTS: tests, "NEWS.md": message})


def clamp(repo):
    message = f"Keep prices from going negative (#7)\n\nUse {CLAMPED} in net."
    return commit(repo, message, ("price - rebate", CLAMPED), "net(1, 5) == 0", "net(0, 9) == 0")


def tasks(*arguments, stop=None, env=None):
    """The status, the JSON and the progress of a command, which gets `stop` at its first task."""
    command = [sys.executable, "-m", "patchgym", "tasks", *map(str, arguments), "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**os.environ, **(env or {})}, **pipes) as process:
        told = ""
        for line in process.stderr:
            told += line
            if stop and line.startswith("[1 kept"):
                process.send_signal(stop)
        result = json.loads(process.stdout.read() or "{}")
    assert "Traceback" not in told
    return process.returncode, result, told


async def mine(repo, **settings):
    out = repo.path.parent / "tasks.jsonl"
    async with open_bench() as bench:
        manifest = await mine_file(str(repo.path), out, bench, MineSettings(**settings))
    return list(TaskFile(out)), manifest


async def test_a_fix_becomes_a_task_whose_sandbox_holds_nothing_later(repo):
    fix = clamp(repo)
    repo.commit("Later", {"shop/later.py": "FUTURE_SECRET = 1\n"})
    [task], manifest = await mine(repo, hint="function")
    assert (manifest["tasks"], manifest["commits"]) == (1, 3)
    assert manifest["skipped"] == {"no_test_change": 1, "first_commit": 1}
    assert task.environment.source == f"{repo.path}@{repo.first}"
    assert (task.location.commit, task.bug_kind) == (fix, "mined")
    assert touched_paths(parse_patch(task.fix)) == {MODULE}
    assert task.tests.fail_to_pass == (f"{TESTS}::test_1", f"{TESTS}::test_2")
    assert task.tests.pass_to_pass == (f"{TESTS}::test_net",)
    assert task.brief.startswith("Keep prices from going negative\n\nassert net(")
    assert task.brief.endswith(f"{MODULE}, in net.") and fix[:7] not in task.brief + task.id

    async with open_bench() as bench, bench.staged(task) as (_, sandbox):
        places = [".", *(await bench.prepare(task)).mounts]
        own = [place for place in places if not place.startswith(sys.base_prefix)]
        secrets = [f"-e{text}" for text in (CLAMPED, "net(0, 9)", "FUTURE_SECRET", fix)]
        assert (await sandbox.exec(["grep", "-rlsF", *secrets, *own])).stdout == b""
        assert (await sandbox.exec(["grep", "-rlF", "price - rebate", *own])).stdout
        for path in (".git", repo.path):
            assert (await sandbox.exec(["test", "-e", str(path)])).status == 1


@full
async def test_each_kind_of_candidate_gets_its_verdict(repo):
    kept = clamp(repo)
    commit(repo, "Tidy", "# nothing", "net(9, 1) == 8")
    commit(repo, "Loop", "def wait():\n    while True: pass")
    repo.commit("Stop", {MODULE: ("while True: pass", "pass"), "tests/test_wait.py": WAITS})
    told = commit(repo, "Add double", "def double(a):\n    return 2 * a", "double(2) == 4")
    pair = "def half(a):\n    return a // 2\ndef third(a):\n    return a // 3"
    untold = commit(repo, "Add helpers", pair, "half(6) == 3", "third(6) == 2")
    repo.commit("Use it", {MODULE: ("# nothing", "# this"), "tests/test_new.py": "import absent\n"})
    found, manifest = await mine(repo, validation=0.3, test=0.3)
    assert manifest["skipped"] == dict.fromkeys(
        ["passes_before", "no_test_change", "endless", "fails_after", "first_commit"], 1
    )
    assert "No module named 'absent'" in manifest["skipped_examples"]["fails_after"][0]
    assert [(task.location.commit, task.split, task.bug_kind) for task in found] == [
        (kept, "train", "mined"),
        (told, "validation", "mined"),
        (untold, "test", "feature"),
    ]
    assert found[2].columns["unstated_names"] in (["half"], ["third"])
    assert manifest["cuts"] == {"validation": told, "test": untold}
    assert len({task.cluster for task in found}) == 3
    async with open_bench() as bench:
        assert [(await check_task(task, bench)).reason for task in found] == ["valid"] * 3

    [task], manifest = await mine(repo, limit=1, features=False, tests="all", max_source_lines=6)
    assert (task.location.commit, manifest["skipped"]["feature"]) == (told, 1)
    assert "tests/test_other.py::test_other" in task.tests.pass_to_pass


async def test_a_loop_that_the_fix_leaves_endless_is_cut_short(repo, monkeypatch):
    monkeypatch.setattr(validation, "TEST_CPU_S", 0.3)
    commit(repo, "Add spin", "def spin():\n    while True:\n        pass", "spin()")
    with pytest.raises(PatchgymError, match=r"endless \(with the fix, .* for over 0.3 s"):
        await mine(repo)


WAITS = "from shop.prices import wait\n\ndef test_wait():\n    wait()\n"
# Its id is new in each run.
VARIES = """
import os, pytest
from shop.prices import net

@pytest.mark.parametrize("name", [os.urandom(8).hex()])
def test_varies(name):
    assert net(1, 5) == 0
"""


@full
async def test_a_test_that_varies_is_never_required(repo):
    edits = {MODULE: ("price - rebate", CLAMPED), "tests/test_varies.py": VARIES}
    repo.commit("Clamp", {**edits, TESTS: ("net(3, 1) == 2", "net(1, 3) == 0")})
    [task], _ = await mine(repo)
    assert (task.tests.fail_to_pass, task.tests.pass_to_pass) == ((f"{TESTS}::test_net",), ())


@full
async def test_a_change_of_test_data_runs_the_tests_that_read_it(repo):
    reads = "from shop.prices import net\n\n"
    reads += "def test_all():\n    assert eval(open('tests/sums.txt').read())"
    repo.commit("Data", {"tests/sums.txt": "net(2, 1)", "tests/test_data.py": reads})
    repo.commit("Clamp", {MODULE: ("price - rebate", CLAMPED), "tests/sums.txt": "not net(1, 2)"})
    [task], _ = await mine(repo)
    assert task.tests.fail_to_pass + task.tests.pass_to_pass == ("tests/test_data.py::test_all",)


@full
async def test_a_fault_is_no_verdict_on_a_commit(repo, monkeypatch):
    async def broken(*arguments):
        raise FaultError("transport", "the sandbox was lost")

    clamp(repo)
    monkeypatch.setattr(trial, "validate", broken)
    with pytest.raises(PatchgymError, match="the sandbox was lost") as stop:
        await mine(repo)
    assert stop.value.exit_status == 3 and not list(repo.path.parent.glob("tasks.*"))


@full
def test_tasks_from_a_url_work_with_another_cache(repo, tmp_path):
    clamp(repo)
    out, cache = tmp_path / "tasks.jsonl", {"PATCHGYM_CACHE": str(tmp_path / "cache")}
    status, mined, _ = tasks("mine", f"file://{repo.path}", "--out", out, env=cache)
    assert (status, mined["tasks"], mined["commits"]) == (0, 1, 2)
    shutil.rmtree(tmp_path / "cache")
    repo.commit("The project goes on", {MODULE: ""})
    status, checked, _ = tasks("check", out, env=cache)
    assert (status, checked["valid"]) == (0, 1)


@full
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_resumes_to_the_same_file(repo, tmp_path, stop):
    clamp(repo)
    newest = commit(repo, "Add double", "def double(a):\n    return 2 * a", "double(2) == 4")
    out = tmp_path / "tasks.jsonl"
    command = ["mine", repo.path, "--out", out, "--workers", 1]
    status, _, told = tasks(*command, stop=stop)
    if stop == signal.SIGTERM:
        assert status == 130 and f"1 tasks, kept in {out}; add --resume" in told
        assert len(TaskFile(out)) == 1 and TaskFile(out).manifest["unfinished"]
    status, refusal, _ = tasks(*command, "--resume", "--hint", "file")
    assert status == 2 and 'hint was "none", and is "file"' in refusal["error"]

    os.link(tmp_path / "tasks.jsonl.progress", tmp_path / "journal")
    assert tasks(*command, "--resume")[0] == 0
    tried = [json.loads(line)[0] for line in (tmp_path / "journal").read_text().splitlines()[1:]]
    assert tried.count(newest) == 1 and len(tried) == 2
    resumed = out.read_bytes()
    assert tasks(*command[:-1], 2)[0] == 0
    assert out.read_bytes() == resumed and not list(tmp_path.glob("*.progress"))


@full
def test_a_model_rewrites_the_statement_and_cannot_leak_the_fix(repo, tmp_path):
    clamp(repo)
    out = tmp_path / "tasks.jsonl"
    with serving(lambda prompt: f"Prices go negative.\nreturn {CLAMPED}\nPlease help.") as endpoint:
        assert tasks("mine", repo.path, "--out", out, "--model", endpoint.url)[0] == 0
    prompt = endpoint.requests[-1]["messages"][-1]["content"]
    assert "Keep prices from going negative" in prompt and CLAMPED not in prompt
    assert TaskFile(out)[0].statement == "Prices go negative.\nPlease help."


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "gives a task (1 first_commit)"),
        (["--since", "last year"], "since"),
        pytest.param(["--limit", 0], "limit", marks=full),
        pytest.param(["--set", "split_by=repo"], "split_by", marks=full),
        pytest.param(["--set", "sampling.temperature=1"], "--model", marks=full),
    ],
)
def test_bad_input_is_told_and_writes_nothing(repo, tmp_path, flags, message):
    status, refusal, _ = tasks("mine", repo.path, "--out", tmp_path / "tasks.jsonl", *flags)
    assert status == 2 and message in refusal["error"]
    assert not list(tmp_path.glob("tasks.*"))
