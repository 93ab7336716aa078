"""An episode on a tree of 50,000 files, against one on a few: processor time, sandboxes included.

It stages a task, edits a file, freezes the patch and grades it. Each timed episode has a task of
its own. The first one on a tree, which reads all of it, is told apart.
"""

import asyncio
import os
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.growth.meter import Figures, apart
from patchgym.tasks.workbench import open_bench
from tests.support.sample_repo import sample_tasks, write_files

FILES = 50_000


def measure() -> Figures:
    return {"small": apart(_episodes, 0), "large": apart(_episodes, FILES)}


def _episodes(count: int) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        # Every tenth is a module. The others lie in the package too, so they count as source.
        names = (
            f"shop/a{n // 500}/b{n // 20}/f{n}.{'txt' if n % 10 else 'py'}" for n in range(count)
        )
        write_files(scratch, {name: f"name = {name!r}\n" for name in names})
        first, *others = asyncio.run(_play(Path(scratch)))
    return {"files": count, "first_cpu_s": round(first, 2), "cpu_s": round(median(others), 2)}


async def _play(folder: Path) -> list[float]:
    seconds = []
    async with open_bench() as bench:
        for task in await sample_tasks(folder, bench):
            began = sum(os.times()[:4])
            async with bench.staged(task) as (staged, sandbox):
                await sandbox.exec(["git", "apply"], stdin=task.fix)
                submission = await bench.freeze(staged, sandbox, None)
            assert (await bench.grade(staged, submission)).resolved
            seconds.append(sum(os.times()[:4]) - began)
    return seconds
