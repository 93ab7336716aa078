"""The settings of making tasks, apart from the parser that `--help` must not wait for."""

from typing import Literal, get_args

from pydantic import Field

from patchgym.languages.mutation import BugKind
from patchgym.records import Hint
from patchgym.tasks.splits import SplitSettings


class MakeSettings(SplitSettings):
    limit: int = Field(default=100, ge=1)
    """The most tasks to make."""
    hint: Hint = "file"
    """How much of the bug's location the agent is told."""
    kinds: tuple[BugKind, ...] = Field(default=get_args(BugKind), min_length=1)
    """The kinds of bug to plant."""
    per_function: int = Field(default=3, ge=1)
    """The most tasks from one function."""
    max_function_lines: int | None = Field(default=None, ge=1)
    """Leave out longer functions. A docstring does not count."""
    tests: Literal["all", "related"] = "all"
    """What a repair must pass: the whole suite, or the test files that reach the function."""
    python: str | None = None
    """A version such as "3.12". By default patchgym's own, if the project supports it."""
    requirements: tuple[str, ...] | None = None
    """What pip installs in place of the test dependencies that the project declares."""
    leave_out: tuple[str, ...] = ()
    """Patterns of tests that no task may require, such as those that assert their own speed."""
    workers: int | None = Field(default=None, ge=1)
    """How many test runs go on at once. By default, one for each core."""
