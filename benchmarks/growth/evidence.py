"""Ten times the tasks file, to 3.6 GB: what a run of two steps takes, stores and verifies."""

import tempfile
from pathlib import Path

from benchmarks.growth.meter import Figures, metered, tenfold
from benchmarks.growth.models import tiny
from benchmarks.growth.steps import checksum
from patchgym.config.recipe import Recipe
from patchgym.evaluation.verify import verify
from patchgym.records import Task
from patchgym.tasks.store import write_tasks
from patchgym.training.launch import train_recipe

_BULK = {"tests": "x" * 72_000}  # what a SWE-smith task's lists of tests weigh


def measure() -> Figures:
    return tenfold(_run, 5000)


def _run(count: int) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        path, out = folder / "tasks.jsonl", folder / "run"
        tasks = (Task(id=f"{n}", kind="prompt", statement="?", columns=_BULK) for n in range(count))
        write_tasks(path, tasks)
        tables = {
            "model": tiny(folder / "model").model_dump(),
            "tasks": {"path": str(path)},
            "rewards": [{"name": f"{checksum.__module__}:checksum"}],
            "sampling": {"max_tokens": 4},
            "train": {"steps": 2, "batch_size": 8, "group_size": 4},
        }
        figures: Figures = {"file_mb": round(path.stat().st_size / 1e6)}
        with metered(figures, "train"):
            train_recipe(Recipe.check(tables, "the benchmark"), out)
        path.unlink()
        with metered(figures, "verify"):
            assert not verify(out).problems
        stored = sum(path.stat().st_size for path in out.rglob("*"))
    return figures | {"stored_mb": round(stored / 1e6, 2)}
