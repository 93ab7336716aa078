"""Unified diffs as bytes: made, read, reversed and applied in memory, in any encoding."""

from patchgym.patches.applying import apply_patch
from patchgym.patches.diffs import Changes, FilePatch, Hunk, PatchError, touched_paths
from patchgym.patches.reading import parse_patch
from patchgym.patches.writing import make_patch, reverse_patch

__all__ = [
    "Changes", "FilePatch", "Hunk", "PatchError", "apply_patch", "make_patch", "parse_patch",
    "reverse_patch", "touched_paths",
]  # fmt: skip
