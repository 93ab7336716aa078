"""A run on several sources: one tasks file made of theirs, and draws from each by its weight."""

import heapq
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any, TypeVar

from patchgym.errors import InputError
from patchgym.records import Task
from patchgym.tasks.selection import Selection
from patchgym.tasks.store import Entry, TaskFile, write_tasks
from patchgym.training.task_samplers.base import TaskSampler

log = logging.getLogger(__name__)

Item = TypeVar("Item")


def join_sources(sources: Mapping[str, Selection], path: Path) -> TaskFile:
    """Each task is marked with its source, and has the hint that its source gives it."""

    def marked() -> Iterator[Task]:
        owners: dict[str, str] = {}
        for name in sources:
            for task in _unseen_by_others(name, sources):
                # A prompt's id is a digest of its text, which two datasets may share.
                task_id = f"{name}.{task.id}" if task.kind == "prompt" else task.id
                if owners.setdefault(task_id, name) != name:
                    raise InputError(
                        f"mix: {owners[task_id]} and {name} both hold the task {task_id}; "
                        "keep it in one of them"
                    )
                yield task.model_copy(update={"id": task_id, "source": name})

    manifests = [
        each.tasks.manifest for each in sources.values() if isinstance(each.tasks, TaskFile)
    ]
    ancestry: dict[str, Any] = {
        key: sorted({name for manifest in manifests for name in manifest.get(key, ())})
        for key in ("source_tasks", "teachers")
    }
    write_tasks(path, marked(), {"mix": list(sources), **ancestry})
    return TaskFile(path)


def _unseen_by_others(name: str, sources: Mapping[str, Selection]) -> Selection:
    """Without the training tasks whose prompt or function another source holds out."""

    def subject(entry: Entry | Task) -> str:
        return entry.id.partition("-")[0] if entry.kind == "prompt" else entry.cluster

    own, others = sources[name], (sources[other] for other in sources.keys() - {name})
    held_out = {subject(e) for tasks in others for e in tasks.entries if e.split != "train"}
    leaks = {
        at for at, e in enumerate(own.entries) if e.split == "train" and subject(e) in held_out
    }
    if leaks:
        log.warning("mix: %s loses %d tasks that another source holds out", name, len(leaks))
    return replace(own, positions=[at for at in own.positions if at not in leaks])


class Mixture:
    """Every stretch of draws has each source's share, give or take one."""

    def __init__(self, samplers: Mapping[str, TaskSampler], weights: Mapping[str, float]) -> None:
        self._samplers = samplers
        self._coming = heapq.merge(*(_turns(name, weights[name]) for name in samplers))
        self._turns: list[tuple[float, str, int]] = []

    def draw(self, place: int) -> Task:
        self._turns += islice(self._coming, max(0, place + 1 - len(self._turns)))
        _, name, own_place = self._turns[place]
        return self._samplers[name].draw(own_place)

    def observe(self, task: Task, rewards: Sequence[float | None]) -> None:
        self._samplers[task.source or ""].observe(task, rewards)


def reported_apart(
    items: Sequence[Item], task_of: Callable[[Item], Task], report: Callable[[list[Item]], Any]
) -> dict[str, Any]:
    """The `report` of each source's items, under keys such as `maths/reward`."""
    sources: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        if name := task_of(item).source:
            sources[name].append(item)
    reports = {name: report(own) for name, own in sources.items()}
    return {f"{name}/{key}": own[key] for name, own in reports.items() for key in own}


def _turns(name: str, weight: float) -> Iterator[tuple[float, str, int]]:
    return (((place + 0.5) / weight, name, place) for place in count())
