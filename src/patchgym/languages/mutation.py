"""A bug that could be planted, in any language."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from patchgym.records import Location

BugKind = Literal[
    "operator",
    "comparison",
    "constant",
    "inverted_condition",
    "removed_condition",
    "removed_assignment",
    "removed_loop",
    "swapped_operands",
]


@dataclass(frozen=True)
class Mutation:
    kind: BugKind
    location: Location
    """In the buggy file."""
    statement_lines: range
    """In the clean file: a test must run one of these to notice the bug."""
    function_size: int
    """The lines of the clean function, without its docstring."""
    start: int
    end: int
    replacement: str
    text: str = field(repr=False)
    encoding: str
    compiles: Callable[[str], bool] = field(repr=False)

    def apply(self) -> bytes | None:
        """The buggy file, or None if it would not compile."""
        text = self.text[: self.start] + self.replacement + self.text[self.end :]
        return text.encode(self.encoding) if self.compiles(text) else None
