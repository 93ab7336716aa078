"""Whose doing it was: each of our own commands fails in turn, and each wreck is tried."""

import asyncio
import os
import signal
import tracemalloc

import psutil
import pytest
from support.chaos import WRECKS, play, processes_from, repairs, tasks_for, wrecking
from support.sample_repo import MODULE, PRICES
from support.services import open_place, places

from patchgym.grading import repair
from patchgym.sandbox.outside import Outside
from patchgym.sandbox.pool import Sandboxes
from patchgym.sandbox.session import Session

PLACE = open_place("bubblewrap")
PROGRAMS = ("tar", "find", "sha1sum", "xargs", "mktemp", "cp", "rm", "python")


@pytest.fixture
async def task(tmp_path):
    return (await tasks_for(PLACE, tmp_path))[0]


@pytest.fixture
def no_outside(monkeypatch):
    """As on Modal: only the sandbox's own programs can read its tree."""
    monkeypatch.setattr(Session, "outside", property(lambda _: Outside(), lambda *_: None))


def kill_in_scripts(monkeypatch, program, which):
    """In the scripts whose number `which` accepts, the program is killed."""
    run, scripts = Session.exec, []

    async def exec_with_a_kill(sandbox, argv, **options):
        if program in argv[-1]:
            scripts.append(argv[-1])
            if which(len(scripts) - 1):
                await sandbox.write(f"/tmp/bin/{program}", b"#!/bin/bash\nkill -9 $$")
                argv = [*argv[:-1], f"chmod +x /tmp/bin/*; PATH=/tmp/bin:$PATH\n{argv[-1]}"]
        return await run(sandbox, argv, **options)

    monkeypatch.setattr(Session, "exec", exec_with_a_kill)
    return scripts


@pytest.mark.parametrize(
    "program", ["tar", *(pytest.param(name, marks=pytest.mark.full) for name in PROGRAMS[1:])]
)
async def test_one_kill_of_any_of_our_commands_costs_no_reward(
    program, task, no_outside, monkeypatch
):
    number = 0
    scripts = kill_in_scripts(monkeypatch, program, lambda at: at == number)
    async with Sandboxes() as sandboxes:
        while number == 0 or number < len(scripts):
            scripts.clear()
            [outcome] = await play(sandboxes, [task])
            assert outcome.grade and outcome.grade.reward == 1, scripts[number]
            number += 1
    assert scripts


@pytest.mark.parametrize("program", ["tar", "sha1sum"])
async def test_a_freeze_that_is_always_killed_is_a_fault(program, task, no_outside, monkeypatch):
    async def then_trouble(task, sandbox, model):
        await repairs(task, sandbox, model)
        kill_in_scripts(monkeypatch, program, lambda _: True)

    async with Sandboxes() as sandboxes:
        [outcome] = await play(sandboxes, [task], then_trouble, retries=0)
    assert (outcome.grade, outcome.fault.stage) == (None, "grader")


@pytest.mark.parametrize(("kills", "rewards"), [(1, [1] * 3), (99, [None] * 3)])
async def test_a_test_process_that_is_killed_from_outside(kills, rewards, task):
    """Equal patches share one grade, so all of them would suffer."""
    source, killed = f"{PRICES}import time; time.sleep(0.3)\n", set()

    async def agent(task, sandbox, model):
        await model.chat([{"role": "user", "content": task.brief}])
        await sandbox.write(MODULE, source.encode())

    async def out_of_memory():
        while len(killed) < kills:
            for pid in processes_from(os.getpid())[1:]:
                try:
                    if psutil.Process(pid).name() == "python" and (
                        kills > 1 or not os.path.exists(f"/proc/{pid}/root{tools_of(pid)}")
                    ):
                        await asyncio.sleep(0.1 * (kills > 1))
                        os.kill(pid, signal.SIGKILL)
                        killed.add(pid)
                except (psutil.Error, OSError, IndexError):
                    continue
            await asyncio.sleep(0.01)

    def tools_of(pid):  # which the runner removes just before the project's code runs
        return psutil.Process(pid).cmdline()[1]

    async with Sandboxes() as sandboxes:
        await play(sandboxes, [task])  # builds the environment, with a Python of its own
        killer = asyncio.create_task(out_of_memory())
        outcomes = await play(sandboxes, [task] * 3, agent, retries=0)
        killer.cancel()
    assert killed
    assert [each.grade and each.grade.reward for each in outcomes] == rewards


@pytest.mark.full
@pytest.mark.parametrize("where", places("bubblewrap", "docker"))
async def test_no_wreck_or_cheat_is_a_fault(where, tmp_path):
    place = open_place(where)
    task = (await tasks_for(place, tmp_path))[0]
    async with Sandboxes(place.settings()) as sandboxes:
        outcomes = await play(sandboxes, [wrecking(task, name) for name in WRECKS], retries=0)
    seen = [outcome.fault or outcome.grade.reward for outcome in outcomes]
    assert dict(zip(WRECKS, seen, strict=True)) == dict.fromkeys(WRECKS, 0)
    assert not any(b"root:" in outcome.submission.patch for outcome in outcomes)


@pytest.mark.full
@pytest.mark.parametrize("wreck", ["no programs", "programs that die"])
async def test_the_daemon_reads_a_container_whose_programs_are_wrecked(wreck, tmp_path):
    async def agent(task, sandbox, model):
        await repairs(task, sandbox, model)
        await sandbox.run(WRECKS[wreck])

    place = open_place("docker")
    async with Sandboxes(place.settings()) as sandboxes:
        [outcome] = await play(sandboxes, (await tasks_for(place, tmp_path))[:1], agent)
    assert (outcome.grade.reward, outcome.retried) == (1, ())


async def test_patches_that_sleep_hold_no_slot_and_are_cut_short(task, monkeypatch):
    monkeypatch.setattr(repair, "WAITING_S", 4)
    asleep, most = set(), 0

    async def sleeps(task, sandbox, model):
        await model.chat([{"role": "user", "content": task.brief}])
        await sandbox.run(f"echo 'import time; time.sleep(9999)  #' $RANDOM$RANDOM >>{MODULE}")

    async def counted(sandbox, job, waiting_s=None):
        nonlocal most
        asleep.add(sandbox)
        most = max(most, len(asleep))
        seen = await run(sandbox, job, waiting_s)
        asleep.remove(sandbox)
        return seen

    run = repair._run
    monkeypatch.setattr(repair, "_run", counted)
    patient = task.model_copy(update={"tests": task.tests.model_copy(update={"timeout_s": 9999})})
    async with Sandboxes() as sandboxes:
        outcomes = await play(sandboxes, [patient] * 2, sleeps, gradings=1)
    assert [outcome.grade.reason for outcome in outcomes] == ["timed_out"] * 2
    assert most >= 2


async def test_a_suite_that_waits_by_itself_is_given_the_time(tmp_path, monkeypatch):
    monkeypatch.setattr(repair, "WAITING_S", 1)
    (tmp_path / "conftest.py").write_text("import time; time.sleep(2.2)\n")
    async with Sandboxes() as sandboxes:
        [outcome] = await play(sandboxes, (await tasks_for(PLACE, tmp_path))[:1])
    assert outcome.grade.reward == 1


async def test_stray_logs_never_reach_the_trainers_memory(task):
    async def litters(task, sandbox, model):
        await repairs(task, sandbox, model)
        await sandbox.run("for n in {1..20}; do head -c 4M /dev/zero >src/shop/run_$n.log; done")
        tracemalloc.start()

    async with Sandboxes() as sandboxes:
        try:
            [outcome] = await play(sandboxes, [task], litters)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (outcome.grade.reward, len(outcome.grade.dropped)) == (1, 20)
    assert peak < 16 << 20
