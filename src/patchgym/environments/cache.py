"""Folders that are built once, whole or not at all, however many processes ask for them."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path

from patchgym.errors import InputError
from patchgym.files import DiskFullError, needing_room, replacing
from patchgym.settings import cache_dir

# Set where tasks are not trusted to run code on this machine: the error to give for any build.
REFUSAL: ContextVar[str | None] = ContextVar("refusal", default=None)
_NEARLY_FULL_BYTES = 64 << 10


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:20]


def cached(kind: str, key: str, build: Callable[[Path], object] | None = None) -> Path:
    """The cache's folder for this key. If it is missing, `build` fills a draft of it first."""
    folder = cache_dir() / kind / key
    if build is None or folder.is_dir():
        return folder
    if message := REFUSAL.get():
        raise InputError(message)
    with needing_room(f"the cache, {cache_dir()}"):
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)  # sources may be private
        (folder.parent / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n")
        with folder.with_name(f"{key}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.is_dir():
                _build(folder, build)
    return folder


def _build(folder: Path, build: Callable[[Path], object]) -> None:
    # A build that was killed leaves its draft, and for a moment its tools go on writing there.
    for stale in folder.parent.glob(f"{folder.name}.draft*"):
        shutil.rmtree(stale, ignore_errors=True)
    with replacing(folder, f"{folder.name}.draft{os.getpid()}", flush=False) as draft:
        draft.mkdir()
        try:
            build(draft)
        except InputError as error:  # not every tool tells why it failed, or not in English
            disk = shutil.disk_usage(draft)
            if disk.free < _NEARLY_FULL_BYTES < disk.total:
                raise DiskFullError(f"the cache, {cache_dir()}") from error
            raise
        _make_readable(draft)


def _make_readable(folder: Path) -> None:
    """Sandboxes may run as another user, whatever our umask is."""
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
