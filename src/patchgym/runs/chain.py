"""An append-only JSON Lines file in which each record's hash covers all that came before it.

A line is `{"n":NUMBER,...,"hash":"HEX"}`. Its hash is the SHA-256 of the previous hash followed by
the line's own bytes up to `,"hash"`, so a chain is checked without parsing any JSON.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

_SEAL_BYTES = len(',"hash":""}\n') + 64
_NUMBER = re.compile(rb'\{"n":(\d{1,18}),')


class Mark(TypedDict):
    """A place in a log: how many records come before it, and the hash of the last of them."""

    records: int
    hash: str


class Walk(NamedTuple):
    """The sound start of a log. `hashes[n]` is the hash after n records."""

    hashes: list[str]
    size: int
    broken: tuple[int, str] | None
    """The number of the first line that is wrong, and how."""

    def reaches(self, mark: Mark) -> bool:
        return self.hashes[mark["records"] : mark["records"] + 1] == [mark["hash"]]


def lines(path: Path, offset: int = 0) -> Iterator[bytes]:
    """Whole lines only: an unfinished last one is being written, or was cut by a crash."""
    with path.open("rb", buffering=1 << 20) as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            yield line


def walk(path: Path, start: str) -> Walk:
    """Follow the chain from `start` as far as it holds."""
    hashes, size = [start], 0
    rest = lines(path)
    for number, line in enumerate(rest, 1):
        digest, sound = _seal(hashes[-1], line[:-_SEAL_BYTES])
        if line != sound:
            return Walk(hashes, size, (number, _diagnose(number, line, rest)))
        hashes.append(digest)
        size += len(line)
    return Walk(hashes, size, None)


def _seal(before: str, body: bytes) -> tuple[str, bytes]:
    digest = hashlib.sha256(before.encode() + body).hexdigest()
    return digest, body + f',"hash":"{digest}"}}\n'.encode()


def _diagnose(expected: int, line: bytes, rest: Iterator[bytes]) -> str:
    found = _number(line)
    if found == expected:
        return "edited"
    if any(_number(later) == expected for later in rest):
        return "inserted" if found is None or found < expected else "reordered"
    if found is None:
        return "edited"
    return "missing" if found > expected else "inserted"


def _number(line: bytes) -> int | None:
    match = _NUMBER.match(line)
    return int(match[1]) if match else None


def encode(value: object) -> str:
    """Strict, compact JSON: NaN and infinity become null."""
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:
        return encode(json.loads(json.dumps(value), parse_constant=lambda _: None))


class Log:
    """Appends to the sound start of a log, and cuts off whatever follows that."""

    def __init__(self, path: Path, sound: Walk) -> None:
        self.mark = Mark(records=len(sound.hashes) - 1, hash=sound.hashes[-1])
        self._size = sound.size
        self._fd = os.open(path, os.O_WRONLY)
        os.ftruncate(self._fd, self._size)

    def append(self, fields: Mapping[str, Any]) -> None:
        """Adds the whole record or, on a full disk, none of it."""
        number = self.mark["records"] + 1
        digest, line = _seal(self.mark["hash"], encode({"n": number, **fields})[:-1].encode())
        try:
            written = 0
            while written < len(line):
                written += os.pwrite(self._fd, line[written:], self._size + written)
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._fd, self._size)
            raise
        self.mark, self._size = Mark(records=number, hash=digest), self._size + len(line)

    def sync(self) -> None:
        os.fsync(self._fd)

    def close(self) -> None:
        os.close(self._fd)
