"""A source file as lines and tokens, in any language, and edits that change no other byte."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from patchgym.patches.diffs import split_lines

_TOKEN = r"""(?x)
    (?P<comment>{comment})
  | (?P<string>(?i:[rbfu]{{0,2}})(?:\"\"\"(?s:.*?)\"\"\"|'''(?s:.*?)'''|`[^`]*`
        |"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'))
  | (?P<number>\d[\w.]*)
  | (?P<name>is\ not\b|not\ in\b|[^\W\d][\w$]*)
  | (?P<sign>[=!]==?|->|=>|:=|\+\+|--|&&|\|\||(?:\*\*|//|<<|>>|[-+*/%&|^<>])=?|\S)"""
_PYTHON_TOKEN = re.compile(_TOKEN.format(comment=r"\#.*"))
_OTHER_TOKEN = re.compile(_TOKEN.format(comment=r"//.*|/\*(?s:.*?)\*/"))


class Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int
    """Columns of its line."""


class Edit(NamedTuple):
    """Replaces `lines[start:stop]` of a file."""

    path: str
    start: int
    stop: int
    lines: tuple[str, ...]


Candidate = tuple[Edit, ...]
"""Edits that do not overlap, and are tested together."""


@dataclass(frozen=True)
class Source:
    path: str
    data: bytes

    @property
    def is_python(self) -> bool:
        return self.path.endswith((".py", ".pyi", ".pyx"))

    @cached_property
    def lines(self) -> list[str]:
        """Without their ends."""
        text = self.data.decode(errors="surrogateescape").removesuffix("\n")
        return [line.removesuffix("\r") for line in text.split("\n")]

    @cached_property
    def tokens(self) -> list[list[Token]]:
        """By line. Comments, docstrings and other strings of several lines are left out."""
        text, number, start = "\n".join(self.lines), 0, 0
        tokens: list[list[Token]] = [[] for _ in self.lines]
        for found in (_PYTHON_TOKEN if self.is_python else _OTHER_TOKEN).finditer(text):
            while found.start() > start + len(self.lines[number]):
                number, start = number + 1, start + len(self.lines[number]) + 1
            is_prose = "\n" in found[0] or found[0].endswith(('"""', "'''"))
            if found.lastgroup and found.lastgroup != "comment" and not is_prose:
                columns = found.start() - start, found.end() - start
                tokens[number].append(Token(found.lastgroup, found[0], *columns))
        return tokens

    def edit_to(self, data: bytes) -> Edit:
        """One edit, from the first line that differs to the last."""
        old, new = self.lines, Source(self.path, data).lines
        start = _alike(old, new)
        same = _alike(old[start:][::-1], new[start:][::-1])
        return Edit(self.path, start, len(old) - same, tuple(new[start : len(new) - same]))

    def edited(self, edits: Iterable[Edit]) -> bytes:
        lines = split_lines(self.data)
        ending = b"\r\n" if lines and lines[0].endswith(b"\r\n") else b"\n"
        is_open = bool(lines) and not lines[-1].endswith(b"\n")
        if is_open:
            lines[-1] += ending
        for edit in sorted(edits, reverse=True):
            new = [line.encode(errors="surrogateescape") + ending for line in edit.lines]
            lines[edit.start : edit.stop] = new
        return b"".join(lines).removesuffix(ending if is_open else b"")


def changes_of(candidate: Candidate, sources: Mapping[str, Source]) -> dict[str, bytes]:
    """Path -> new content, for the files that it really changes."""
    paths = sorted({edit.path for edit in candidate})
    files = {at: sources[at].edited(edit for edit in candidate if edit.path == at) for at in paths}
    return {path: data for path, data in files.items() if data != sources[path].data}


def overlap(one: Edit, other: Edit) -> bool:
    """Two insertions at one place overlap too, since their order would be a guess."""
    crossed = one.start < other.stop and other.start < one.stop
    return one.path == other.path and (crossed or one[1:3] == other[1:3])


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _alike(one: list[str], other: list[str]) -> int:
    differing = (at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(one), len(other)))
