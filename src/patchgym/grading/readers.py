"""Reads a sandbox's files: from outside where the provider allows, else with its own programs."""

import asyncio
import hashlib
import os
import stat
import tempfile
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from errno import EACCES, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR, ENXIO
from functools import lru_cache
from itertools import islice
from pathlib import Path
from posixpath import join, normpath
from shlex import quote
from typing import Protocol, TypeVar

from patchgym.environments import trees
from patchgym.environments.trees import MAX_FILE_BYTES
from patchgym.errors import FaultError, Stage
from patchgym.protocols import Sandbox
from patchgym.sandbox.outside import Outside
from patchgym.sandbox.session import TRIES, was_killed

Result = TypeVar("Result")
Digests = dict[str, str | None]

MAX_FILES = 1_000_000
_LIST_DIGESTS = (
    f"{trees.FIND} -type f -size -{MAX_FILE_BYTES + 1}c -print0 | xargs -0r sha1sum || status=$?\n"
    f"{trees.FIND} ! -type d -print\n"
    'exit "${status-0}"'
)
_XARGS_SAW_A_KILL = 125
# What an agent can do to a path. Any other error is this machine's.
_OUT_OF_REACH = (ENOENT, ENOTDIR, ELOOP, EACCES, ENXIO, ENAMETOOLONG)


class Reader(Protocol):
    """Relative paths start at the working folder."""

    async def digests(self) -> Digests:
        """Of the whole tree. A link, a special file or a huge one has no digest."""

    async def files(self, places: Sequence[str]) -> list[str]:
        """The regular files at or under these absolute paths."""

    async def read(self, paths: Sequence[str], room: int) -> dict[str, bytes]:
        """Those that are regular and not huge, in this order, as far as `room` bytes go."""


def reader_of(sandbox: Sandbox, stage: Stage) -> Reader:
    """Whatever fails is a fault of this stage."""
    root, layers = _outside(sandbox).root, _outside(sandbox).layers
    return _Folder(root, sandbox.workdir, layers) if root else _Programs(sandbox, stage)


async def after_the_agent(
    sandbox: Sandbox, places: Sequence[str], work: Callable[[Reader], Awaitable[Result]]
) -> Result:
    """`work` on what an agent left at these places. It may have wrecked the sandbox's programs."""
    outside = _outside(sandbox)
    if not (outside.root or outside.copy_out):
        return await work(_Programs(sandbox, "grader", forgiving=True))
    try:
        return await work(reader_of(sandbox, "grader"))
    except FaultError as fault:
        if fault.stage != "grader" or not outside.copy_out:
            raise
    with tempfile.TemporaryDirectory() as root:
        for place in places:
            await outside.copy_out(place, Path(root))
        return await work(_Folder(root, sandbox.workdir))


def _outside(sandbox: Sandbox) -> Outside:
    return getattr(sandbox, "outside", Outside())


@dataclass(frozen=True)
class _Programs:
    sandbox: Sandbox
    stage: Stage
    forgiving: bool = False
    """Take a failure that repeats, unless it is a kill, for the agent's doing."""

    async def digests(self) -> Digests:
        digests: Digests = {}
        for line in os.fsdecode(await self._ask(_LIST_DIGESTS)).split("\n"):
            if line.startswith("./"):
                digests.setdefault(line[2:], None)
            elif line[40:44] == "  ./":
                digests[line[44:]] = line[:40]
        return digests

    async def files(self, places: Sequence[str]) -> list[str]:
        script = "\n".join(
            f"[ ! -e {at} ] || find {at} -type f -print0" for at in map(quote, places)
        )
        return (await self._ask(script)).decode(errors="replace").split("\0")[:-1]

    async def read(self, paths: Sequence[str], room: int) -> dict[str, bytes]:
        archive = await self._ask(trees.PACK, trees.names(paths), room) if paths else b""
        found = await asyncio.to_thread(trees.unpack, archive)
        return {path: found[name] for path in paths if (name := path.lstrip("/")) in found}

    async def _ask(self, script: str, stdin: bytes = b"", room: int | None = None) -> bytes:
        """With `room`, the output may be cut there."""
        for _ in range(TRIES):
            result = await trees.run_script(self.sandbox, script, stdin, room)
            too_much = result.timed_out or (result.truncated and room is None)
            if not (result.status or too_much):
                return result.stdout
            if too_much:
                break
        killed = not too_much and (was_killed(result.status) or result.status == _XARGS_SAW_A_KILL)
        if self.forgiving and not killed:
            return result.stdout
        raise trees.failure(self.stage, result)


@dataclass(frozen=True)
class _Folder:
    """No link is followed: it would lead to this machine's own files."""

    root: str
    workdir: str
    layers: tuple[Path, str] | None = None

    async def digests(self) -> Digests:
        return await asyncio.to_thread(self.scan)

    def scan(self) -> Digests:
        """Of an overlay, only what its upper layer has is read. The rest is as it is below."""
        digests: Digests = {}
        start = len(join(self.workdir, ""))

        def has_changed(path: str) -> bool:
            if not self.layers or os.path.lexists(join(self.layers[1], name := path[start:])):
                return True
            names, below = _scanned(self.layers[0])
            inside = names[bisect_left(names, name + "/") : bisect_left(names, name + "0")]
            digests.update({each: below[each] for each in ([name] if name in below else inside)})
            return False

        for path, folder, entry in islice(
            self._walk(self.workdir, trees.SKIPPED, has_changed), MAX_FILES
        ):
            data = _content(folder, entry.name)
            digests[path[start:]] = None if data is None else hashlib.sha1(data).hexdigest()
        return digests

    async def files(self, places: Sequence[str]) -> list[str]:
        def scan(place: str) -> list[str]:
            found = islice(self._walk(place, ()), MAX_FILES)
            below = [path for path, _, entry in found if entry.is_file(follow_symlinks=False)]
            return below if self._read(place) is None else [place]

        return [path for place in places for path in await asyncio.to_thread(scan, place)]

    async def read(self, paths: Sequence[str], room: int) -> dict[str, bytes]:
        def read_all(room: int) -> Iterator[tuple[str, bytes]]:
            for path in paths:
                if (data := self._read(join(self.workdir, path))) is not None:
                    if (room := room - len(data)) < 0:
                        return
                    yield path, data

        return await asyncio.to_thread(dict, read_all(room))

    def _read(self, path: str) -> bytes | None:
        with self._opened(os.path.dirname(path)) as folder:
            return None if folder is None else _content(folder, os.path.basename(path))

    def _walk(
        self, top: str, skipped: Iterable[str], wanted: Callable[[str], bool] = bool
    ) -> Iterator[tuple[str, int, os.DirEntry[str]]]:
        """All but the folders, the shallow ones first, each with its folder's descriptor."""
        pending = [top]
        for path in pending:
            with self._opened(path) as folder:
                if folder is None:
                    continue
                with os.scandir(folder) as entries:
                    for entry in entries:
                        if entry.name in skipped or not wanted(join(path, entry.name)):
                            continue
                        if not entry.is_dir(follow_symlinks=False):
                            yield join(path, entry.name), folder, entry
                        elif len(path) < 1000 and len(pending) < MAX_FILES:
                            pending.append(join(path, entry.name))

    @contextmanager
    def _opened(self, path: str) -> Iterator[int | None]:
        folder: int | None = os.open(self.root, os.O_RDONLY)  # fails once the sandbox is gone
        try:
            for name in filter(None, normpath(path).split("/")):
                if (parent := folder) is not None:
                    folder = _open(parent, name, os.O_DIRECTORY)
                    os.close(parent)
            yield folder
        finally:
            if folder is not None:
                os.close(folder)


@lru_cache(maxsize=16)
def _scanned(tree: Path) -> tuple[list[str], Digests]:
    digests = _Folder(str(tree), "/").scan()
    return sorted(digests), digests


def _open(folder: int, name: str, flags: int = 0) -> int | None:
    try:
        return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | flags, dir_fd=folder)
    except OSError as error:
        if error.errno not in _OUT_OF_REACH:
            raise
        return None


def _content(folder: int, name: str) -> bytes | None:
    with suppress(FileNotFoundError, PermissionError):
        status = os.stat(name or ".", dir_fd=folder, follow_symlinks=False)
        is_small = stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES
        if is_small and (descriptor := _open(folder, name)) is not None:
            with open(descriptor, "rb") as file:
                return file.read(status.st_size)
    return None
