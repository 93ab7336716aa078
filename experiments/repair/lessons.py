"""Joins the sources into the files that are trained and scored on."""

import builtins
import keyword
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from patchgym import Task
from patchgym.patches import apply_patch, parse_patch
from patchgym.records import derive_seed
from patchgym.tasks.examples.files import buggy_files
from patchgym.tasks.prose import code_lines
from patchgym.tasks.store import TaskFile, write_tasks

_TOKEN = re.compile(r"\w+|\S")
_SHINGLE = 5  # tokens
_COPY = 0.5  # the Jaccard index of two functions' shingles
_KNOWN = {*keyword.kwlist, *vars(builtins)}
_MOST_CHARS = 600  # of a function's code: a longer one costs more and teaches no more
_QUICK_CPU_S = 1.0

Choice = Callable[[Task], Task | None]


class Source(NamedTuple):
    """Of the tasks in these files that may be trained on, in one fixed order."""

    files: Iterable[Path]
    most: int
    skipped: int = 0


class Copies:
    """Finds near copies of these programs, however their variables are named."""

    def __init__(self, programs: Iterable[str]) -> None:
        self._programs = list(map(_shingles, programs))

    def has(self, code: str) -> bool:
        own = _shingles(code)
        return any(len(own & each) >= _COPY * len(own | each) > 0 for each in self._programs)


def join(out: Path, files: Iterable[Path], choice: Choice | None = None) -> None:
    if not out.exists():
        write_tasks(out, _shuffled(_chosen(_tasks(files, "test"), choice)))


def join_lessons(
    out: Path, sources: Iterable[Source], copies: Copies, choice: Choice | None = None
) -> None:
    if out.exists():
        return
    dropped: Counter[str] = Counter()
    drawn = (
        task
        for files, most, skipped in sources
        for task in islice(
            _fit(_shuffled(_tasks(files, "train")), copies, dropped), skipped, skipped + most
        )
    )
    kept = list(_chosen(drawn, choice))
    manifest = {"dropped": dropped, "repos": len({task.repo for task in kept})}
    write_tasks(out, _shuffled(kept), manifest)


def _tasks(files: Iterable[Path], split: str) -> Iterator[Task]:
    return (task for file in files for task in TaskFile(file) if task.split == split)


def quick(kinds: Container[str]) -> Choice:
    """Tasks of these kinds. MBPP's tests take milliseconds, and endless loops would cost most."""

    def choose(task: Task) -> Task | None:
        tests = task.tests.model_copy(update={"cpu_s": task.tests.cpu_s and _QUICK_CPU_S})
        return task.model_copy(update={"tests": tests}) if task.bug_kind in kinds else None

    return choose


def unlike(copies: Copies, choice: Choice) -> Choice:
    return lambda task: None if copies.has(program_of(task)) else choice(task)


def program_of(task: Task) -> str:
    """The file that holds its bug, repaired."""
    return _fixed_code(task, buggy_files(task))


def _chosen(tasks: Iterable[Task], choice: Choice | None) -> Iterable[Task]:
    return filter(None, map(choice, tasks)) if choice else tasks


def _shuffled(tasks: Iterable[Task]) -> list[Task]:
    by_id = {task.id: task for task in tasks}
    return [by_id[name] for name in sorted(by_id, key=derive_seed)]


def _fit(tasks: Iterable[Task], copies: Copies, dropped: Counter[str]) -> Iterator[Task]:
    for task in tasks:
        code = _fixed_code(task, buggy_files(task), whole=False)
        if len(code) > _MOST_CHARS:
            dropped["too_long"] += 1
        elif copies.has(code):
            dropped["copy_of_a_benchmark_function"] += 1
        else:
            yield task


def _fixed_code(task: Task, buggy: dict[str, bytes], whole: bool = True) -> str:
    """Of its file or its function, without comments and docstrings."""
    assert task.location
    path = task.location.file
    fixed = apply_patch(parse_patch(task.fix), {**buggy})[path] or b""
    lines = fixed.decode(errors="replace").splitlines(keepends=True)
    if not whole and task.location.function_lines:
        first, last = task.location.function_lines
        lines = lines[first - 1 : last + fixed.count(b"\n") - buggy[path].count(b"\n")]
    return "\n".join(code_lines(path, "".join(lines)).values())


def _shingles(code: str) -> set[tuple[str, ...]]:
    body = re.sub(r"(?m)^\s*(def|from|import) .*", "", code)
    masked = re.sub(
        r"(?<![.\w])[A-Za-z_]\w*", lambda name: name[0] * (name[0] in _KNOWN) or "_", body
    )
    tokens = _TOKEN.findall(masked)
    return set(zip(*(tokens[start:] for start in range(_SHINGLE)), strict=False))
