"""The parts of a unified diff."""

import io
from collections.abc import Iterable
from dataclasses import dataclass

from patchgym.errors import InputError

Changes = dict[str, bytes | None]
"""Path -> new content, or None for a file that is deleted."""

CONTEXT = 3


class PatchError(InputError):
    """A diff cannot be read, or does not fit the file."""


@dataclass(frozen=True)
class Hunk:
    old_start: int
    """How many lines of the old file come before it."""
    new_start: int
    lines: tuple[bytes, ...]
    """Each starts with a space, `-` or `+`, and keeps its line end."""

    def side(self, sign: bytes) -> list[bytes]:
        return [line[1:] for line in self.lines if line[:1] in (b" ", sign)]


@dataclass(frozen=True)
class FilePatch:
    old_path: str | None
    """None for a file that the patch creates."""
    new_path: str | None
    hunks: tuple[Hunk, ...] = ()
    is_copy: bool = False
    is_text: bool = True
    """False for a symbolic link, a submodule or a binary diff."""

    @property
    def path(self) -> str:
        return self.new_path or self.old_path or ""

    @property
    def added_lines(self) -> list[int]:
        """Numbered from 1 in the new file."""
        numbers = []
        for hunk in self.hunks:
            new = (line for line in hunk.lines if line[:1] != b"-")
            numbers += [at for at, line in enumerate(new, hunk.new_start + 1) if line[:1] == b"+"]
        return numbers


def split_lines(data: bytes) -> list[bytes]:
    """Split at newlines alone, as diff does: `splitlines` also splits at a carriage return."""
    return io.BytesIO(data).readlines()


def touched_paths(files: Iterable[FilePatch]) -> set[str]:
    return {path for file in files for path in (file.old_path, file.new_path) if path}
