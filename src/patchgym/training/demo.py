"""The demo: tasks from real repositories, then the recipe beside this file."""

import logging
from pathlib import Path

from patchgym.config.recipe import load_recipe
from patchgym.errors import InputError
from patchgym.records import Outcome, Task
from patchgym.runs.folder import RunFolder
from patchgym.runs.writer import check_free
from patchgym.sandbox.pool import Sandboxes
from patchgym.stopping import run_to_end
from patchgym.tasks.make import MakeSettings, make_tasks
from patchgym.tasks.store import write_tasks
from patchgym.tasks.workbench import Workbench
from patchgym.training.run import TrainResult

log = logging.getLogger(__name__)

RECIPE = Path(__file__).with_name("demo.toml")
SOURCES = {"pypi:toolz==1.2.0": 90, "pypi:addict==2.4.0": 15}  # and how many tasks of each
# One wrong line in a short function is what a model of this size can learn to repair.
BUGS = MakeSettings(
    hint="line",
    kinds=("operator", "comparison", "inverted_condition"),
    max_function_lines=12,
    tests="related",
    validation=0,
    test=0.25,
)


def run_demo(out: Path, *, resume: bool) -> TrainResult:
    from patchgym.training.launch import train_recipe

    tasks = out / "tasks.jsonl"
    if not (resume and RunFolder.exists(out)):
        check_free(out)
    if not (resume and tasks.exists()):
        if tasks.exists():
            raise InputError(f"{tasks} exists; add --resume, or choose another --out")
        write_tasks(tasks, run_to_end(_make_tasks()), {"sources": list(SOURCES)})
    return train_recipe(load_recipe(RECIPE, {"tasks.path": str(tasks)}), out, resume=resume)


async def _make_tasks() -> list[Task]:
    tasks = []
    async with Sandboxes() as sandboxes:
        for source, limit in SOURCES.items():
            log.info("planting bugs in %s", source)
            settings = BUGS.model_copy(update={"limit": limit})
            tasks += await make_tasks(source, Workbench(sandboxes), settings)
    return tasks


def show_a_repair(out: Path) -> str:
    """A held-out bug that the final model repaired, if possible one that it could not at first."""
    rows = [row for row in RunFolder(out).episodes() if row["phase"] == "eval"]
    resolved = [row for row in rows if row["reason"] == "resolved"]
    at_first = {row["task_id"] for row in resolved if row["stage"] == "start"}
    at_last = [row for row in resolved if row["stage"] == rows[-1]["stage"]]
    if not at_last:
        return "The final model repaired no held-out task.\n"
    row = min(at_last, key=lambda row: row["task_id"] in at_first)
    outcome = Outcome.model_validate(row["outcome"])
    assert outcome.submission and outcome.grade
    patch = outcome.submission.patch.decode(errors="replace")
    return (
        f"Its repair of the held-out task {row['task_id']}, which passes all "
        f"{len(outcome.grade.tests)} required tests:\n{patch}"
    )
