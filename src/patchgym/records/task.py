"""A task: what the agent is told, and what only the trusted side knows."""

from typing import Any, Literal, Self

from pydantic import Field

from patchgym.records.base import Blob, Message, Record
from patchgym.records.environment import Environment
from patchgym.records.grading import TestPlan

Hint = Literal["none", "file", "function", "line"]
Split = Literal["train", "validation", "test"]

# Shared, as pydantic would copy a default for each of a dataset's rows.
_NO_ENVIRONMENT, _NO_TESTS = Environment(), TestPlan()


class Location(Record):
    """Where the bug is. Lines count from 1 in the buggy file, and ranges include both ends."""

    file: str
    function: str | None = None
    function_lines: tuple[int, int] | None = None
    lines: tuple[int, int] | None = None
    """The lines to replace. For removed code, the neighbour that it belongs next to."""
    commit: str | None = None
    """The commit that fixed it, where the bug is from a git history."""


class Task(Record):
    id: str = Field(min_length=1)
    kind: Literal["repair", "flag", "prompt", "unvalidated"] = "repair"
    """`unvalidated` is an example: a bug and its fix that no test has confirmed, for SFT only."""
    statement: str = ""
    repo: str = ""
    split: Split = "train"
    hint: Hint = "none"
    location: Location | None = None
    bug_kind: str = ""
    source: str | None = None
    """In a run on a mix, the name of the source that it came from."""

    environment: Environment = Field(default_factory=lambda: _NO_ENVIRONMENT)
    files: dict[str, Blob] = Field(default_factory=dict)
    """Laid over the environment's tree to make the clean one. Tiny programs so share a build."""
    bug: Blob = b""
    """The diff from the clean tree to the buggy one. Empty where the tree holds the bug."""
    fix: Blob = b""
    """The trusted diff that repairs the buggy tree."""
    setup: dict[str, Blob] = Field(default_factory=dict)
    """Files that set a flag task's scene."""
    solution: dict[str, Blob] = Field(default_factory=dict)
    """`solve.sh` and its files, where the trusted solution is a script and not a diff."""
    tests: TestPlan = Field(default_factory=lambda: _NO_TESTS)

    messages: tuple[Message, ...] = ()
    """The prompt of a `prompt` task."""
    columns: dict[str, Any] = Field(default_factory=dict)
    """The other fields of its row, for reward functions."""
    template_arguments: dict[str, Any] = Field(default_factory=dict)
    """What its row hands to the chat template, such as `tools` or `enable_thinking`."""
    secrets: tuple[str, ...] = Field(default=(), exclude=True, repr=False)
    """Made for one episode, and never stored."""

    @property
    def brief(self) -> str:
        """The statement, and as much of the bug's location as the hint level gives away."""
        place = self.location
        if place is None or self.hint == "none":
            return self.statement
        where = place.file
        if self.hint != "file" and place.function:
            where += f", in {place.function}"
        if self.hint == "line" and place.lines:
            where += f", at line {place.lines[0]}"
        return f"{self.statement}\n\nThe bug is in {where}."

    def with_visible_tests(self) -> Self:
        return self.model_copy(update={"tests": self.tests.model_copy(update={"visible": True})})

    def with_own_tests(self) -> Self:
        """The tests of its tree are visible, as in a checkout. Any that it adds stay hidden."""
        return self if self.tests.test_patch or self.tests.files else self.with_visible_tests()

    @property
    def cluster(self) -> str:
        """Tasks of one function are not independent: splits and statistics keep them together."""
        # Mined tasks are split by time, and years apart one function has unrelated bugs.
        if self.location is None or self.location.commit:
            return f"{self.repo}::{self.id}"
        return f"{self.repo}::{self.location.file}::{self.location.function or ''}"
