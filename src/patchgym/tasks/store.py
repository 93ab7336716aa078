"""The tasks file: JSON Lines, with a header and then one task a line.

The header carries the digest of the task lines as they were written. While that still holds,
opening reads only the few fields at the front of each line; an edited file is checked whole.
"""

import codecs
import copy
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

from pydantic import ValidationError

from patchgym.errors import InputError, without_credentials
from patchgym.files import encoding_of, needing_room, replacing
from patchgym.records import Split, Task
from patchgym.settings import explain, suggest

log = logging.getLogger(__name__)

FORMAT = 1
MAX_LINE_BYTES = 256 * 2**20
_FRONT = {"id", "kind", "repo", "split", "location", "source"}
_FRONT_END = b",\t"  # a tab is white space to JSON, and never stands bare inside its strings
_NO_CREDENTIALS = "a URL of its environment holds credentials; give them to git's credential helper"


class Entry(NamedTuple):
    """What is known of a task without loading it."""

    id: str
    repo: str
    split: Split
    cluster: str
    kind: str
    source: str | None = None


def write_tasks(
    path: str | Path,
    tasks: Iterable[Task],
    manifest: Mapping[str, Any] | Callable[[], Mapping[str, Any]] = dict,
    *,
    splits: Iterable[Split] = (),
) -> int:
    """Write all of the file or none of it, and warn if one of `splits` gets no task.

    A callable `manifest` is asked after the last task, and `splits` is read then.
    """
    path = Path(path)
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file; name a file such as tasks.jsonl")
    path = path.resolve()
    with needing_room(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    ids: set[str] = set()
    filled: set[Split] = set()
    with needing_room(path), tempfile.TemporaryFile(dir=path.parent) as body:
        for task in tasks:
            if task.id in ids:
                raise InputError(f"{path}: two tasks have the id {task.id!r}; rename one")
            if _holds_credentials(task):
                raise InputError(f"{path}: task {task.id!r}: {_NO_CREDENTIALS}")
            ids.add(task.id)
            filled.add(task.split)
            line = line_of(task)
            digest.update(line)
            body.write(line)
        header = {
            "patchgym": "tasks",
            "format": FORMAT,
            "digest": digest.hexdigest(),
            "manifest": dict(manifest() if callable(manifest) else manifest),
        }
        with (
            replacing(path, f".{path.name}.{os.getpid()}.partial") as draft,
            draft.open("wb") as file,
        ):
            file.write(json.dumps(header, default=str).encode() + b"\n")
            body.seek(0)
            shutil.copyfileobj(body, file)
    for split in sorted(set(splits) - filled):
        log.warning(
            "the %s split of %s is empty; use more tasks, or a larger share",
            *(split, path.name),
        )
    return len(ids)


def _holds_credentials(task: Task) -> bool:
    """A tasks file is shared, and copied into run folders."""
    places = (task.environment.source or "", *(task.environment.requirements or ()))
    return any(without_credentials(place) != place for place in places)


def line_of(task: Task) -> bytes:
    front = task.model_dump_json(include=_FRONT, exclude_none=True).encode()
    rest = task.model_dump_json(exclude=_FRONT, exclude_defaults=True).encode()
    return (front if rest == b"{}" else front[:-1] + _FRONT_END + rest[1:]) + b"\n"


class TaskFile(Sequence[Task]):
    """The tasks of a file, each read when it is asked for."""

    digest: str
    """Depends on the tasks and their order alone, not on the manifest or the file's spelling."""
    entries: list[Entry]

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise InputError(
                f"there is no tasks file at {path}. "
                "Write one with `patchgym tasks make` or `patchgym tasks import`"
            )
        self._absolute = self.path.absolute()
        self._header: dict[str, Any] = {}
        try:
            self._index(as_written=True)
            as_written = self.digest == self._header.get("digest")
        except InputError:
            as_written = False
        if not as_written:
            self._index(as_written=False)
        if not self._header and not self.entries:
            raise InputError(f"{path} is empty; write tasks with `patchgym tasks make`")

    @property
    def manifest(self) -> dict[str, Any]:
        """Where the tasks came from, as their writer recorded it."""
        manifest = self._header.get("manifest")
        return manifest if isinstance(manifest, dict) else {}

    def as_copied_to(self, path: Path) -> "TaskFile":
        """The same tasks in a copy of this file, which is not read again."""
        moved = copy.copy(self)
        with path.open("rb") as file:
            moved.path, moved._absolute, moved._stamp = path, path.absolute(), _stamp(file.fileno())
        return moved

    def get(self, task_id: str) -> Task:
        if task_id not in self._positions:
            raise InputError(
                f"{self.path} has no task {task_id!r}; {suggest(task_id, self._near(task_id))}"
            )
        return self[self._positions[task_id]]

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        number, offset = self._places[index]
        with self._absolute.open("rb") as file:
            if _stamp(file.fileno()) != self._stamp:
                raise InputError(f"{self.path} changed while it was in use; run the command again")
            file.seek(offset)
            return self._parse(file.readline(), number)

    def _index(self, *, as_written: bool) -> None:
        digest = hashlib.sha256()
        self.entries = []
        self._places: list[tuple[int, int]] = []  # line number and offset
        self._positions: dict[str, int] = {}
        for number, offset, line in self._task_lines():
            if as_written:
                end = line.find(_FRONT_END)
                task = self._parse(line if end < 0 else line[:end] + b"}", number)
                digest.update(line)
            else:
                task = self._parse(line, number)
                digest.update(line_of(task))
            if task.id in self._positions:
                first, _ = self._places[self._positions[task.id]]
                raise self._error(number, f"line {first} has the id {task.id!r} too; rename one")
            self._positions[task.id] = len(self.entries)
            self._places.append((number, offset))
            self.entries.append(
                Entry(task.id, task.repo, task.split, task.cluster, task.kind, task.source)
            )
        self.digest = digest.hexdigest()

    def _task_lines(self) -> Iterator[tuple[int, int, bytes]]:
        """Headers may be missing or repeated, as after `grep` or `cat`."""
        with self._absolute.open("rb", buffering=2**20) as file:
            self._stamp = _stamp(file.fileno())
            end = 0
            for number, whole in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
                if len(whole) == MAX_LINE_BYTES:
                    raise self._error(number, f"longer than {MAX_LINE_BYTES >> 20} MiB; remove it")
                if not encoding_of(whole).startswith("utf-8"):
                    raise self._error(number, "the text is not UTF-8; save the file as UTF-8")
                if not whole.endswith(b"\n") and self._header.get("growing"):
                    return  # a run is adding this line, or was killed over it
                end += len(whole)
                line = whole.removeprefix(codecs.BOM_UTF8)
                if line.strip() and not self._read_header(line, number):
                    yield number, end - len(line), line

    def _read_header(self, line: bytes, number: int) -> bool:
        if line.startswith(b'{"id"') or b'"patchgym"' not in line:
            return False
        try:
            header = json.loads(line)
        except (ValueError, RecursionError):
            return False  # reading it as a task says what is wrong
        if not isinstance(header, dict) or "patchgym" not in header:
            return False
        version = header.get("format")
        if header["patchgym"] != "tasks" or not isinstance(version, int) or version < 1:
            raise self._error(number, 'a header starts {"patchgym": "tasks", "format": 1')
        if version > FORMAT:
            raise self._error(
                number, f"format {version} is newer than format {FORMAT}; upgrade patchgym"
            )
        self._header = self._header or header
        return True

    def _parse(self, line: bytes, number: int) -> Task:
        try:
            task = Task.model_validate_json(line)
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] == "json_invalid":
                cause = problem["msg"].replace(" at line 1 column", " at column")
                cause += "; each task is one JSON object on one line"
            else:
                cause = explain(error)
            if not self._header:
                cause += ". If this is a dataset, convert it with `patchgym tasks import`"
            raise self._error(number, cause) from None
        if _holds_credentials(task):
            raise self._error(number, _NO_CREDENTIALS)
        return task

    def _near(self, task_id: str) -> list[str]:
        """Comparing with every id of a large file takes seconds, so look at likely ones."""
        wanted = _triples(task_id)
        return sorted(self._positions, key=lambda known: len(wanted ^ _triples(known)))[:30]

    def _error(self, number: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {number}: {cause}")


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _triples(text: str) -> set[str]:
    return {text[start : start + 3].lower() for start in range(len(text))}
