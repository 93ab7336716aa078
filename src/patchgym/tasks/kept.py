"""A run's own copy of its tasks: all of a small file, and of a large one those that it draws.

A partial copy only grows. Each addition is an event with the copy's new length and digest, so the
events that a resume takes back still count here.
"""

import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from patchgym.errors import InputError
from patchgym.files import replacing, writing
from patchgym.records import Task
from patchgym.runs.folder import LogRecord, RunFolder
from patchgym.runs.writer import RunWriter
from patchgym.tasks.store import FORMAT, TaskFile, line_of

WHOLE_UP_TO_BYTES = 64 * 2**20
_EVENT = "tasks_kept"


class KeptTasks:
    tasks: TaskFile
    """All that the run may draw: its own copy, where that is whole."""

    def __init__(self, tasks: TaskFile, folder: RunWriter, *, new: bool, lasting: bool) -> None:
        """`new` is a run without a checkpoint. A file that is not `lasting` is copied whole."""
        self.tasks, self._folder, self._path = tasks, folder, folder.tasks_path
        self._ids: set[str] | None = None
        if tasks.path.resolve() == self._path.resolve():
            return
        additions = _additions(folder)
        large = lasting and tasks.path.stat().st_size > WHOLE_UP_TO_BYTES
        if new and (large or additions):
            self._ids, self._digest, self._size = set(), hashlib.sha256(), 0
            header = {"patchgym": "tasks", "format": FORMAT, "growing": True}
            line = json.dumps(header | {"manifest": tasks.manifest}).encode() + b"\n"
            self._add(line, census=_census(tasks))
        elif new:
            with writing(self._path), replacing(self._path) as draft:
                shutil.copyfile(tasks.path, draft)
            self.tasks = tasks.as_copied_to(self._path)
        elif additions:
            self._size = additions[-1]["bytes"]
            self._digest = _digest_of_start(folder, self._size)
            if self._digest.hexdigest() != additions[-1]["digest"]:
                raise InputError(f"{self._path} is missing or edited; restore it from a copy")
            os.truncate(self._path, self._size)  # what a kill left after the last event
            self._ids = {entry.id for entry in TaskFile(self._path).entries}
        else:
            self.tasks = TaskFile(self._path)

    def keep(self, drawn: Iterable[Task]) -> None:
        """Before any record names them. Each is kept as its file has it, without a run's hint."""
        if self._ids is not None:
            ids = [task.id for task in drawn if task.id not in self._ids]
            if ids:
                self._add(b"".join(line_of(self.tasks.get(each)) for each in dict.fromkeys(ids)))
                self._ids.update(ids)

    def _add(self, lines: bytes, **more: Any) -> None:
        with writing(self._path), self._path.open("ab") as file:
            file.truncate(self._size)
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())
        self._size += len(lines)
        self._digest.update(lines)
        self._folder.event(_EVENT, bytes=self._size, digest=self._digest.hexdigest(), **more)


def is_partial(folder: RunFolder) -> bool:
    return bool(_additions(folder))


def is_as_written(folder: RunFolder, tasks_digest: str) -> bool:
    for last in _additions(folder)[-1:]:
        sound = _digest_of_start(folder, last["bytes"]).hexdigest() == last["digest"]
        ended = bool(folder.events("finished"))  # until then, lines may be ahead of their event
        return sound and not (ended and folder.tasks_path.stat().st_size > last["bytes"])
    try:
        return TaskFile(folder.tasks_path).digest == tasks_digest
    except InputError:
        return False


def census(folder: RunFolder, kept: TaskFile) -> dict[str, Any]:
    """The digest of all the tasks that a run could draw, and their counts by split and repo."""
    told = [event["census"] for event in _additions(folder) if "census" in event]
    return told[-1] if told else _census(kept)


def _census(tasks: TaskFile) -> dict[str, Any]:
    splits = Counter(entry.split for entry in tasks.entries)
    repos = Counter(entry.repo for entry in tasks.entries if entry.repo)
    return {"digest": tasks.digest, "splits": dict(splits), "repos": dict(repos)}


def _additions(folder: RunFolder) -> list[LogRecord]:
    return [event for event in folder.history("events") if event.get("kind") == _EVENT]


def _digest_of_start(folder: RunFolder, size: int) -> "hashlib._Hash":
    digest = hashlib.sha256()
    with suppress(FileNotFoundError), folder.tasks_path.open("rb") as file:
        while block := file.read(min(2**20, size - file.tell())):
            digest.update(block)
    return digest
