"""How often fault localisation ranks the buggy function first, and among the first five.

    python scripts/localisation.py TASKS_FILE...

The failing tests are visible, as they are to `fix`. A task that names no function is left out.
"""

import json
import sys
from collections import Counter

from patchgym.agents.repair.checkout import diagnose
from patchgym.records import Task
from patchgym.stopping import run_to_end
from patchgym.tasks.store import TaskFile
from patchgym.tasks.workbench import Workbench, open_bench


async def rank_of(task: Task, bench: Workbench) -> float:
    assert task.location
    async with bench.staged(task.with_visible_tests()) as (staged, sandbox):
        suspects = (await diagnose(staged, sandbox)).suspects
    places = [(suspect.source.path, suspect.name) for suspect in suspects]
    wanted = task.location.file, task.location.function
    return places.index(wanted) + 1 if wanted in places else float("inf")


async def main(files: list[str]) -> None:
    async with open_bench() as bench:
        for file in files:
            counts = Counter[str]()
            for task in TaskFile(file):
                if task.location and task.location.function and task.bug_kind != "feature":
                    rank = await rank_of(task, bench)
                    counts.update({"tasks": 1, "first": int(rank == 1), "five": int(rank <= 5)})
            print(json.dumps({"file": file, **counts}), flush=True)


if __name__ == "__main__":
    run_to_end(main(sys.argv[1:]))
