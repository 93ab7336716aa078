"""Temporary folders that do not outlast `kill -9` for good: the next one made removes them."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "patchgym-scratch-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """An empty folder in TMPDIR. A lock, which dies with its process, marks it as in use."""
    _remove_abandoned()
    top = Path(tempfile.mkdtemp(prefix=_PREFIX))
    with (top / "unlocked").open("wb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (top / "unlocked").rename(top / "lock")  # only now may others try it
            (top / "files").mkdir()
            yield top / "files"
        finally:
            shutil.rmtree(top, ignore_errors=True)


def _remove_abandoned() -> None:
    for top in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # in use, or removed just now
            if top.lstat().st_uid == os.getuid():
                with (top / "lock").open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(top)
