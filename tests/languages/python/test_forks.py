"""Runs in a sandbox that keeps its framework imported."""

import pytest
from support.sample_repo import MODULE, PRICES, sample_tasks

from patchgym.languages.python.runner import run
from patchgym.languages.runs import TestJob
from patchgym.tasks.workbench import open_bench

LOOP, SLEEP = "\nwhile True: pass\n", "\nimport time; time.sleep(600)\n"
SERVERS = "grep -las start.py /proc/[0-9]*/cmdline"


@pytest.fixture
async def testing(tmp_path):
    task = (await sample_tasks(tmp_path))[0]

    async def testing(text, **limits):
        limited = task.model_copy(update={"tests": task.tests.model_copy(update=limits)})
        return await run(sandbox, TestJob(limited, {MODULE: text.encode()}, again=True))

    async with open_bench() as bench, bench.fresh(task) as sandbox:
        testing.sandbox = sandbox
        yield testing


async def test_each_run_sees_the_tree_as_it_is_and_nothing_of_the_run_before(testing):
    wrecking = PRICES + "\nimport pytest; pytest.raises = pytest.main = None\n"
    texts = [PRICES, PRICES.replace("amount += price", "amount -= price"), wrecking, PRICES]
    first, buggy, _, last = [await testing(text) for text in texts]
    assert set(first.statuses.values()) == {"passed"} and "failed" in buggy.statuses.values()
    assert last.statuses == first.statuses
    assert (await testing.sandbox.run(SERVERS)).output.count("\n") <= 2  # with grep itself


async def test_limits_end_one_run_and_the_next_has_its_own(testing):
    assert (await testing(PRICES + LOOP, cpu_s=1)).timed_out
    assert (await testing(PRICES + SLEEP, timeout_s=1)).timed_out
    slow = "\nimport time\nwhile time.process_time() < 2.1: pass\n"
    assert (await testing(PRICES + slow, cpu_s=60)).ended == "finished"
    await testing.sandbox.stop_processes()
    assert (await testing(PRICES)).ended == "finished"
