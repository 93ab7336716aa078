"""Sorts the files of a change into source, tests and the rest, by their paths."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from patchgym.grading.paths import is_plain_path
from patchgym.languages.protocol import Language
from patchgym.patches import make_patch
from patchgym.tasks.mining.history import Change, FileChange, History

_ASIDE = re.compile(r"(?i)(\.[^/]*|docs?|_?examples?|bench(marks?)?|dist|vendor|node_modules)/")
_PROSE = re.compile(r"(?i).*\.(md|rst|adoc)")
_BUILD_SCRIPT = re.compile(r"setup\.py|noxfile\.py|\..*|.*\.conf(ig)?\.\w+")


@dataclass(frozen=True)
class Parts:
    """Documentation, examples and the project's configuration are in neither part."""

    source: tuple[FileChange, ...]
    """The file with the most changed lines first."""
    tests: tuple[FileChange, ...]
    """With their helpers and data."""

    @classmethod
    def of(cls, change: Change, language: Language) -> Self:
        files = [file for file in change.files if matters(file.path, language)]
        tests = [file for file in files if language.is_test(file.path)]
        rest = [file for file in files if not language.is_test(file.path)]
        # Data counts as source where it lies in the same top folder as changed code.
        tops = {file.path.partition("/")[0] for file in rest if language.is_code(file.path)}
        source = [
            file
            for file in rest
            if file.path.partition("/")[0] in tops and not _PROSE.fullmatch(file.path)
        ]
        source.sort(key=lambda file: (not language.is_code(file.path), -file.lines))
        return cls(tuple(source), tuple(tests))

    @property
    def source_lines(self) -> int:
        return sum(file.lines for file in self.source)


def matters(path: str, language: Language) -> bool:
    if "/" not in path and (_BUILD_SCRIPT.fullmatch(path) or not language.is_code(path)):
        return False
    return is_plain_path(path) and not _ASIDE.match(path)


def patch_of(files: Sequence[FileChange], history: History) -> bytes:
    versions = zip(files, history.read(files), strict=True)
    return b"".join(make_patch(file.path, before, after) for file, (before, after) in versions)
