"""Ten times the tasks: writing their file, opening it, and drawing an epoch in shuffled order."""

import tempfile
from pathlib import Path

from benchmarks.growth.meter import Figures, metered, tenfold
from benchmarks.growth.stand_ins import excerpt
from patchgym.records import Location, Task, TestPlan
from patchgym.tasks.selection import Selection
from patchgym.tasks.store import TaskFile, write_tasks
from patchgym.training.task_samplers.base import TaskSampler

_TESTS = TestPlan(pass_to_pass=tuple(f"tests/test_parser.py::test_option[{n}]" for n in range(50)))


def measure() -> Figures:
    return tenfold(_tasks, 5000)


def _tasks(count: int) -> Figures:
    figures: Figures = {"tasks": count}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "tasks.jsonl"
        with metered(figures, "write"):
            write_tasks(path, map(_task, range(count)))
        with metered(figures, "open"):
            tasks = TaskFile(path)
        with metered(figures, "epoch"):
            sampler = TaskSampler(None, Selection.of(tasks, "train"), seed=0, state={})
            drawn = {sampler.draw(place).id for place in range(count)}
    assert len(drawn) == count
    return figures


def _task(number: int) -> Task:
    return Task(
        id=f"project.task_{number}",
        repo=f"project{number % 100}",
        statement=excerpt(1000),
        location=Location(file="parser.py", function=f"parse_{number}"),
        bug=excerpt(500).encode(),
        fix=excerpt(500).encode(),
        tests=_TESTS,
    )
