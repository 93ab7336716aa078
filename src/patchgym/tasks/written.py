"""Bugs that a model writes. Only its changes to code are taken: a comment would give them away."""

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from random import Random
from typing import get_args

from patchgym.languages.mutation import LINE_END, BugKind, Mutation
from patchgym.languages.protocol import Language
from patchgym.tasks.bugs import weight
from patchgym.tasks.prose import code_lines

MOST_CHANGED_LINES = 20
_PROMPT = (
    "We are making exercises in debugging. Put one subtle bug into this function from {path}: one "
    "that an experienced programmer could write, and a reviewer could miss. "
    "An idea, if it fits: {idea}.\n\n```\n{code}\n```\n\n"
    "The function must still compile, and give a wrong result for some input. Keep its name and "
    "parameters, change few lines, and add no comments. "
    "Answer with the whole function in one code block."
)
_IDEAS = [kind for kind in get_args(BugKind) if kind != "model"]
_BLOCK = re.compile(r"```[^\n]*\n(.*?)```", re.DOTALL)


class Draft:
    """The function of `blank`, as the model is shown it: without its margin and its comments."""

    def __init__(self, blank: Mutation, language: Language) -> None:
        self._blank, self._language, self._path = blank, language, blank.location.file
        self._lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", blank.text)
        self._functions = language.functions(self._path, blank.text.encode(blank.encoding))
        assert blank.location.function_lines
        self._first = first = blank.location.function_lines[0]
        self._last = next(each.last for each in self._functions if each.first <= first <= each.last)
        self._margin = _indent(self._lines[first - 1])
        self._shown = self._code("".join(self._lines[first - 1 : self._last]), first - 1)

    def prompt(self, seed: int) -> str:
        (kind,) = Random(seed).choices(_IDEAS, list(map(weight, _IDEAS)))
        code = "\n".join(self._shown.values())
        return _PROMPT.format(path=self._path, idea=kind.replace("_", " "), code=code)

    def bug_in(self, reply: str) -> Mutation | None:
        """None, unless the reply is this function with a few lines changed."""
        head = next(iter(self._shown.values())).partition("(")[0]
        blocks = [block for block in _BLOCK.findall(reply) or [reply] if head in block]
        if not blocks:
            return None
        code = blocks[-1][blocks[-1].rfind("\n", 0, blocks[-1].index(head)) + 1 :]
        new = list(self._code(code).values())
        matcher = SequenceMatcher(None, list(self._shown.values()), new, autojunk=False)
        changes = [change[1:] for change in matcher.get_opcodes() if change[0] != "equal"]
        size = sum(stop - start + end - begin for start, stop, begin, end in changes)
        if not 0 < size <= MOST_CHANGED_LINES or changes[0][0] == 0:
            return None
        return self._applied([(start, stop, new[begin:end]) for start, stop, begin, end in changes])

    def _applied(self, changes: Sequence[tuple[int, int, list[str]]]) -> Mutation | None:
        numbers, lines = list(self._shown), list(self._lines)
        newline = found[0] if (found := LINE_END.search(self._blank.text)) else "\n"
        for start, stop, new in reversed(changes):
            begin = numbers[start] if stop > start else numbers[start - 1] + 1
            end = numbers[stop - 1] + 1 if stop > start else begin
            lines[begin:end] = [self._margin + line + newline for line in new]
        text, grown = "".join(lines), len(lines) - len(self._lines)
        try:
            functions = self._language.functions(self._path, text.encode(self._blank.encoding))
        except UnicodeEncodeError:
            return None
        place, last = self._blank.location, self._last + grown
        same = [each.name for each in functions] == [each.name for each in self._functions]
        if not same or not any(each.first <= self._first < each.last == last for each in functions):
            return None
        # With the line before each end, so that neither added nor removed lines leave it empty.
        first = numbers[changes[0][0] - (changes[0][0] == changes[0][1] or not changes[0][2])]
        stop = numbers[changes[-1][1] - 1] + 1
        where = {"function_lines": (self._first, last), "lines": (first + 1, stop + grown)}
        return replace(
            self._blank,
            location=place.model_copy(update=where),
            statement_lines=range(self._first + 1, self._last + 1),
            start=len("".join(self._lines[:first])),
            end=len("".join(self._lines[:stop])),
            replacement="".join(lines[first : stop + grown]),
        )

    def _code(self, text: str, start: int = 0) -> dict[int, str]:
        """By line number, from 0."""
        lines = code_lines(self._path, text)
        margin = _indent(text)
        return {start + at: line.removeprefix(margin) for at, line in lines.items()}


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]
