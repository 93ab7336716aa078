"""A Python file's text, and where in it the nodes of its syntax tree stand."""

import ast
import io
import re
import tokenize
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from patchgym.languages.mutation import LINE_END, BugKind
from patchgym.languages.python.functions import parse

Span = tuple[int, int]
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
_TOKEN = re.compile(r"#[^\r\n]*|[()]|[^\s()#\\]+")


class Edit(NamedTuple):
    kind: BugKind
    span: Span
    replacement: str


class Source:
    def __init__(self, data: bytes) -> None:
        """Raises SyntaxError or ValueError for what is not Python."""
        self.encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        self.text = text = data.decode(self.encoding)
        if text.encode(self.encoding) != data:
            raise ValueError("the bytes cannot be written again")
        self.tree = parse(text)
        self.newline = found[0] if (found := LINE_END.search(text)) else "\n"
        self._starts = [0, *(end.end() for end in LINE_END.finditer(text)), len(text)]
        self._ascii = text.isascii()

    def line_at(self, offset: int) -> int:
        return bisect_right(self._starts, offset, hi=len(self._starts) - 1)

    def lines(self, first: int, last: int) -> Span:
        """With the last one's line end."""
        return self._starts[first - 1], self._starts[last]

    def span(self, node: Any) -> Span:
        """Without any parentheses around it."""
        start = self._offset(node.lineno, node.col_offset)
        return start, self._offset(node.end_lineno, node.end_col_offset)

    def code(self, node: ast.AST | Span) -> str:
        start, end = node if isinstance(node, tuple) else self.span(node)
        return self.text[start:end]

    def indent(self, statement: ast.stmt) -> str | None:
        """None, unless it begins its line."""
        before = self.text[self._starts[statement.lineno - 1] : self.span(statement)[0]]
        return None if before.strip() else before

    def split(self, whole: ast.AST, parts: Sequence[ast.AST]) -> tuple[list[Span], list[Span]]:
        """The parts with their own parentheses, and the operators between them."""
        start, end = self.span(whole)
        operands, operators = [], []
        for left, right in pairwise(map(self.span, parts)):
            gap = [at for at in _TOKEN.finditer(self.text, left[1], right[0]) if at[0][0] != "#"]
            words = [at for at in gap if at[0] not in ("(", ")")]
            operators.append((words[0].start(), words[-1].end()))
            operands.append((start, max([left[1], *(at.end() for at in gap if at[0] == ")")])))
            start = min([right[0], *(at.start() for at in gap if at[0] == "(")])
        return [*operands, (start, end)], operators

    def swapped(self, first: Span, second: Span) -> tuple[Span, str]:
        between = self.text[first[1] : second[0]]
        return (first[0], second[1]), self.code(second) + between + self.code(first)

    def _offset(self, line: int, column: int) -> int:
        start = self._starts[line - 1]
        if self._ascii:
            return start + column
        # The parser counts columns in bytes of UTF-8.
        head = self.text[start : start + column].encode()[:column]
        return start + len(head.decode(errors="ignore"))


def blocks_of(node: ast.AST) -> list[list[ast.stmt]]:
    found = (getattr(node, name, None) for name in ("body", "orelse", "finalbody"))
    return [block for block in found if block and isinstance(block, list)]


def last_line(node: ast.stmt) -> int:
    return node.end_lineno or node.lineno
