"""Bytes to text, writes that a crash cannot tear, their errors, and temporary folders."""

import fcntl
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from patchgym.errors import PatchgymError, describe

_RESUME = "Everything up to the last commit is kept; make room, then add --resume"
# safetensors, tokenizers and copytree give the number only in their text.
_ERRNO = re.compile(r"(?:\(os error|\[Errno) (\d+)")
# Programs and `copytree` tell it only in their text.
NO_ROOM = re.compile(r"(?i)no space left on device|disk quota exceeded")
# UTF-8, with or without a byte order mark, unless the first four bytes are UTF-16 or UTF-32.
encoding_of = json.detect_encoding
_SCRATCH = "patchgym-scratch-"


class DiskFullError(PatchgymError):
    def __init__(self, place: str | Path) -> None:
        super().__init__(place)

    def __str__(self) -> str:
        return f"the disk is full: cannot write to {self.args[0]}. Make room, and try again"


@contextmanager
def needing_room(place: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if NO_ROOM.search(str(error)):
            raise DiskFullError(place) from error
        raise


@contextmanager
def writing(path: Path, remedy: str = _RESUME) -> Iterator[None]:
    """Give a failed write its place and remedy. A wrong path is left to be told as bad input."""
    try:
        yield
    except (PatchgymError, PermissionError, FileNotFoundError):
        raise
    except Exception as error:
        if not (number := _ERRNO.search(str(error))):
            raise
        cause = os.strerror(int(number[1]))
        raise PatchgymError(f"cannot write to {path}: {cause}. {remedy}") from error


@contextmanager
def noted_on(first: BaseException, what: str) -> Iterator[None]:
    """A further failure becomes a note, unless both have one cause, such as a full disk."""
    try:
        yield
    except Exception as second:
        one, other = (getattr(error.__cause__, "errno", None) for error in (first, second))
        if str(first) != str(second) and (one is None or one != other):
            first.add_note(f"{what} also failed: {describe(second)}")


@contextmanager
def replacing(final: Path, draft_name: str = "", *, flush: bool = True) -> Iterator[Path]:
    """Where to write a file or folder, so that after a crash `final` is the old or the new one."""
    draft = final.with_name(draft_name or f".{final.name}.partial")
    _remove(draft)
    try:
        yield draft
        if flush:
            _flush(*draft.rglob("*"), draft)
        draft.replace(final)
        _flush(final.parent)
    finally:
        _remove(draft)


def replace_file(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


def remove_whole(folders: Iterable[Path], hidden: Path) -> None:
    """Each that exists goes out of sight first, so that no half of it is ever seen."""
    _remove(hidden)
    for folder in filter(Path.exists, folders):
        shutil.rmtree(folder.rename(hidden))


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """An empty folder in TMPDIR. After `kill -9`, the next one made removes it: a lock, which
    dies with its process, marks it as in use."""
    _remove_abandoned()
    top = Path(tempfile.mkdtemp(prefix=_SCRATCH))
    with (top / "unlocked").open("wb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (top / "unlocked").rename(top / "lock")  # only now may others try it
            (top / "files").mkdir()
            yield top / "files"
        finally:
            shutil.rmtree(top, ignore_errors=True)


def _remove_abandoned() -> None:
    for top in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*"):
        with suppress(OSError):  # in use, or removed just now
            if top.lstat().st_uid == os.getuid():
                with (top / "lock").open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(top)
