import asyncio
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from support.sample_repo import MODULE, PRICES, sample_tasks, write_files, write_sample_repo

from patchgym import progress
from patchgym.environments.cache import cached
from patchgym.environments.tools import in_thread, run_tool
from patchgym.errors import InputError
from patchgym.files import DiskFullError
from patchgym.progress import Journal
from patchgym.records import Environment, Task
from patchgym.tasks.batch import BUILDS_AT_ONCE, prepare_repositories
from patchgym.tasks.store import TaskFile, write_tasks
from patchgym.tasks.workbench import Workbench

TASKS = [sys.executable, "-m", "patchgym", "tasks"]
full = pytest.mark.full


def run(*arguments, stop=None, before=()):
    """The status and standard error of a command, which gets `stop` after its first result."""
    command = [*before, *TASKS, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        told = ""
        for line in process.stderr:
            told += line
            if stop and line.startswith("[1/"):
                os.killpg(process.pid, stop)  # as a terminal does
    assert "Traceback" not in told
    return process.returncode, told


@pytest.mark.full
@pytest.mark.parametrize(
    "stop",
    [signal.SIGTERM, *(pytest.param(s, marks=full) for s in (signal.SIGINT, signal.SIGKILL))],
)
def test_a_stopped_make_keeps_its_tasks_and_resumes_to_the_same_file(tmp_path, stop):
    repo = write_sample_repo(tmp_path / "shop")
    out = repo / "tasks.jsonl"  # so the journal must stay out of the tree
    make = ["make", repo, "--out", out, "--limit", 3, "--workers", 1]
    status, told = run(*make, stop=stop)
    if stop != signal.SIGKILL:
        assert status == 130 and f"1 of 3 tasks, which are kept in {out}; add --resume" in told
        assert len(TaskFile(out)) == 1 and TaskFile(out).manifest["unfinished"]

    status, told = run(*make, "--resume", "--seed", 7)
    assert status == 2 and "seed was 0, and is 7" in told
    write_files(repo, {MODULE: PRICES + "# edited\n"})
    status, told = run(*make, "--resume")
    assert status == 2 and "the source's files was" in told
    write_files(repo, {MODULE: PRICES})

    os.link(repo / "tasks.jsonl.progress", tmp_path / "journal")
    assert run(*make, "--resume", "--workers", 2)[0] == 0
    tried = [json.loads(line)[0] for line in (tmp_path / "journal").read_text().splitlines()[1:]]
    assert len(tried) == len(set(tried)) >= 3
    resumed = out.read_bytes()
    assert run(*make)[0] == 0
    assert out.read_bytes() == resumed
    assert not list(repo.glob("*.progress"))


@full
def test_a_stopped_make_spares_a_finished_file(tmp_path):
    out = tmp_path / "tasks.jsonl"
    write_tasks(out, [Task(id="earlier")])
    _, told = run("make", write_sample_repo(tmp_path / "shop"), "--out", out, stop=signal.SIGTERM)
    assert f"kept in {out}.progress" in told
    assert list(TaskFile(out)) == [Task(id="earlier")]


COUNTING = """
from patchgym.grading.repair import RepairGrader

class Counting(RepairGrader):
    async def grade(self, task, submission, fresh):
        with open(__file__ + ".log", "a") as file:
            print(task.id, file=file)
        return await super().grade(task, submission, fresh)
"""


async def test_a_killed_check_resumes_without_checking_a_task_again(tmp_path):
    first, second, *_ = await sample_tasks(tmp_path / "shop")
    write_tasks(tmp_path / "tasks.jsonl", [first, second])
    (tmp_path / "own.py").write_text(COUNTING)
    check = ["check", tmp_path / "tasks.jsonl", "--workers", 1, "--valid-out", tmp_path / "valid"]
    grader = ["--set", f"grader.name={tmp_path}/own.py:Counting"]
    run(*check, *grader, stop=signal.SIGKILL)
    status, told = run(*check, "--resume")
    assert status == 2 and "grader was" in told
    (tmp_path / "own.py.log").unlink()
    assert run(*check, *grader, "--resume")[0] == 0
    assert set((tmp_path / "own.py.log").read_text().split()) == {second.id}
    assert list(TaskFile(tmp_path / "valid")) == [first, second]


def test_a_journal_survives_a_torn_line_and_a_forgotten_flag(tmp_path):
    def reopened(resume, **results):
        journal = Journal(tmp_path / "journal", resume=resume)
        for key, result in results.items():
            journal.add(key, result)
        journal.close()
        return journal.results

    reopened(False, a=1, b="torn")
    os.truncate(tmp_path / "journal", (tmp_path / "journal").stat().st_size - 3)
    reopened(True, c=3)
    assert reopened(False) == {}
    assert reopened(True) == {"a": 1, "c": 3}
    reopened(False, d=4)
    assert reopened(True) == {"d": 4}
    (tmp_path / "journal").write_text("mine")
    with pytest.raises(InputError, match="in the way"):
        reopened(False)


def test_work_goes_on_where_no_journal_can_be_written(tmp_path, caplog):
    (tmp_path / "no folder").touch()
    Journal(tmp_path / "no folder" / "journal", resume=False).add("a", 1)
    assert "cannot be resumed" in caplog.text


# Like pip, it does its work in a child.
TOOL = ["sh", "-c", "sleep 600 & echo $! > pid.new; mv pid.new pid; wait"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_build_takes_its_tools_along_and_can_be_run_again_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHGYM_CACHE", str(tmp_path))
    build = (
        "from patchgym.environments import cache, tools\n"
        f"cache.cached('kind', 'key', lambda draft: tools.run_tool({TOOL}, failure='', cwd=draft))"
    )
    with subprocess.Popen([sys.executable, "-c", build]) as owner:
        [written] = wait_until(lambda: list(tmp_path.glob("kind/*/pid")))
        wait_until(lambda: len(psutil.Process(owner.pid).children()) == 2)  # with its watcher
        pid = int(written.read_text())
        owner.kill()

    def late_write(draft):
        written.parent.mkdir(exist_ok=True)
        written.touch()

    assert not list(cached("kind", "key", late_write).iterdir())
    wait_until(lambda: has_ended(pid))


async def test_a_cancelled_build_ends_its_tools(tmp_path):
    work = asyncio.create_task(in_thread(lambda: run_tool(TOOL, failure=None, cwd=tmp_path)))
    await asyncio.to_thread(wait_until, (tmp_path / "pid").exists)
    work.cancel()
    await asyncio.to_thread(wait_until, lambda: has_ended(int((tmp_path / "pid").read_text())))


@pytest.mark.parametrize(
    "build",
    [
        lambda draft: shutil.copyfile(__file__, "/dev/full"),
        lambda draft: run_tool(["cp", __file__, "/dev/full"], failure="try --require"),
        lambda draft: run_tool(["cp", __file__, "/dev/full"], failure=None),
    ],
)
def test_a_build_that_meets_a_full_disk_says_so(tmp_path, monkeypatch, build):
    monkeypatch.setenv("PATCHGYM_CACHE", str(tmp_path))
    with pytest.raises(DiskFullError, match=f"disk is full.*{tmp_path}"):
        cached("kind", "key", build)


@pytest.mark.parametrize("kib", [4, 24, *(pytest.param(n, marks=full) for n in (2000, 9000))])
def test_a_full_cache_is_a_fault(tmp_path, monkeypatch, kib):
    cache = tmp_path / "cache"
    cache.mkdir()
    monkeypatch.setenv("PATCHGYM_CACHE", str(cache))
    small = ["bwrap", "--dev-bind", "/", "/", "--size", str(kib << 10), "--tmpfs", cache]
    repo = write_sample_repo(tmp_path / "shop")
    status, told = run("make", repo, "--out", tmp_path / "tasks.jsonl", before=small)
    assert status == 3 and "the disk is full" in told and "--require" not in told


async def test_images_are_built_side_by_side_with_a_sign_of_life(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "REPORT_EVERY_S", 0.01)
    caplog.set_level(logging.INFO, "patchgym")
    building, counts = set(), []

    async def prepare_image(environment):  # in place of Docker's
        building.add(environment.image)
        await asyncio.sleep(0.05)
        counts.append(len(building))
        building.remove(environment.image)
        return environment.image.upper()

    names = [f"image{n}" for n in range(9)]
    tasks = [Task(id=name, repo=name, environment=Environment(image=name)) for name in names]
    write_tasks(tmp_path / "tasks.jsonl", tasks)
    bench = Workbench(SimpleNamespace(prepare_image=prepare_image))
    digests = await prepare_repositories(TaskFile(tmp_path / "tasks.jsonl"), bench)
    assert digests == {name: name.upper() for name in names}
    assert max(counts) == BUILDS_AT_ONCE
    assert "still preparing the environment of image8" in caplog.text
