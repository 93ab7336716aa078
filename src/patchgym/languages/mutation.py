"""A bug that could be planted, in any language."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from patchgym.records import Location

ClassicKind = Literal[
    "operator",
    "comparison",
    "constant",
    "inverted_condition",
    "removed_condition",
    "removed_assignment",
    "removed_loop",
    "swapped_operands",
]
BugKind = Literal[
    ClassicKind,
    "wrong_variable",
    "wrong_argument",
    "wrong_attribute",
    "wrong_call",
    "wrong_index",
    "wrong_bound",
    "wrong_condition",
    "wrong_string",
    "wrong_exception",
    "swapped_arguments",
    "missing_argument",
    "missing_term",
    "extra_term",
    "missing_guard",
    "extra_guard",
    "missing_call",
    "extra_call",
    "swapped_branches",
    "misplaced_statement",
    "several_places",
    "model",
]
LINE_END = re.compile(r"\r\n|\r|\n")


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
    """Asked of the file's text, after any change within this function."""
    defines_its_names: Callable[[str], bool] = field(default=lambda text: True, repr=False)
    """Asked of a text that compiles: does a linter find no undefined name that is new?"""
    keeps_names: bool = False
    """It brings in no variable and touches no binding, so the slow linter need not be asked."""
    parts: tuple[Self, ...] = field(default=(), repr=False)
    """Of a bug in several places."""

    def joined(self, other: Self) -> Self | None:
        """Both bugs at once, if they are on different lines of one function."""
        first, second = sorted((self, other), key=lambda each: each.start)
        one, two = first.location, second.location
        assert one.lines and two.lines and one.function_lines and two.function_lines
        between = self.text[first.end : second.start]
        if one.function_lines[0] != two.function_lines[0] or not LINE_END.search(between):
            return None
        removed = self.text[first.start : first.end]
        grown = len(LINE_END.findall(first.replacement)) - len(LINE_END.findall(removed))
        place = {
            "function_lines": (two.function_lines[0], two.function_lines[1] + grown),
            "lines": (one.lines[0], two.lines[1] + grown),
        }
        return replace(
            first,
            kind="several_places",
            location=one.model_copy(update=place),
            statement_lines=range(first.statement_lines.start, second.statement_lines.stop),
            end=second.end,
            replacement=first.replacement + between + second.replacement,
            keeps_names=first.keeps_names and second.keeps_names,
            parts=(first, second),
        )

    def apply(self) -> bytes | None:
        """The buggy file, or None if it would not compile."""
        text = self.buggy_text()
        return text.encode(self.encoding) if self.compiles(text) else None

    def leaves_undefined_name(self) -> bool:
        return not self.keeps_names and not self.defines_its_names(self.buggy_text())

    def buggy_text(self) -> str:
        return self.text[: self.start] + self.replacement + self.text[self.end :]


def alternatives(groups: str) -> dict[str, list[str]]:
    """`a b, c d` says that a and b are mixed up with each other, and so are c and d."""
    lists = [group.split() for group in groups.split(",")]
    return {name: [each for each in names if each != name] for names in lists for name in names}
