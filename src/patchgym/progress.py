"""Shows that long work goes on, and keeps its results so that a stop loses none."""

import asyncio
import io
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from patchgym.errors import InputError
from patchgym.files import NO_ROOM, needing_room

log = logging.getLogger(__name__)

REPORT_EVERY_S = 10.0
JOURNAL_START = b'{"patchgym": "progress"'


@contextmanager
def reporting(doing: str | Callable[[], str]) -> Iterator[None]:
    """Log a line at intervals, for as long as the block awaits."""
    loop = asyncio.get_running_loop()
    start = loop.time()
    timer: asyncio.TimerHandle

    def report() -> None:
        nonlocal timer
        log.info("still %s (%.0f s)", doing() if callable(doing) else doing, loop.time() - start)
        timer = loop.call_later(REPORT_EVERY_S, report)

    timer = loop.call_later(REPORT_EVERY_S, report)
    try:
        yield
    finally:
        timer.cancel()


class Journal:
    """A command's results so far, as JSON Lines under a header of the facts that they rest on.

    Without `resume`, an earlier journal is replaced, but not before there is a result to write.
    """

    def __init__(self, path: Path, *, resume: bool) -> None:
        self.path = path
        self.results: dict[str, Any] = {}
        self._facts: dict[str, Any] = {}
        self._file: BinaryIO | None = None
        if path.exists():
            self._read(resume)
        elif resume:
            log.info("there is nothing to resume; starting from the beginning")

    def rests_on(self, facts: Mapping[str, Any]) -> None:
        """Before the first result. A resumed journal must have had the same facts."""
        for name, value in json.loads(json.dumps(dict(facts))).items():
            if (earlier := self._facts.setdefault(name, value)) != value:
                raise InputError(
                    f"cannot resume: {name} was {json.dumps(earlier)}, and is {json.dumps(value)}. "
                    "Put it back as it was, or leave out --resume to start again"
                )

    def add(self, key: str, result: Any) -> None:
        with needing_room(self.path):
            if self._file is None:
                self._file = self._open()
            # The newline comes first, to part this line from one that a crash has torn.
            self._file.write(b"\n" + json.dumps([key, result]).encode())
            self._file.flush()
        self.results[key] = result

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # `add` has told of it
                self._file.close()

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def _open(self) -> BinaryIO:
        if self.results:
            return self.path.open("ab")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.unlink(missing_ok=True)  # a command that still writes there keeps its file
            file = self.path.open("ab")
        except OSError as error:
            if NO_ROOM.search(str(error)):
                raise
            log.warning("this command cannot be resumed: %s", error)  # as on a read-only cache
            return io.BytesIO()
        file.write(json.dumps({"patchgym": "progress", "facts": self._facts}).encode())
        return file

    def _read(self, resume: bool) -> None:
        with self.path.open("rb") as file:
            if not JOURNAL_START.startswith(file.read(len(JOURNAL_START))):
                raise InputError(f"{self.path} is in the way of this command's progress; move it")
            if not resume:
                log.warning("starting again; to go on from the earlier run, stop and add --resume")
                return
            file.seek(0)
            with suppress(ValueError, KeyError):
                self._facts = json.loads(file.readline())["facts"]
                for line in file:
                    with suppress(ValueError, TypeError):
                        key, result = json.loads(line)
                        self.results[key] = result
