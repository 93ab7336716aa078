"""The settings of making tasks, apart from the parser that `--help` must not wait for."""

from typing import Literal, get_args

from pydantic import Field

from patchgym.languages.mutation import BugKind, ClassicKind
from patchgym.records import Hint
from patchgym.tasks.splits import SplitSettings


class BugSettings(SplitSettings):
    limit: int = Field(default=100, ge=1)
    """The most tasks to make."""
    hint: Hint = "file"
    """How much of the bug's location the agent is told."""
    kinds: tuple[BugKind, ...] | None = Field(default=None, min_length=1)
    """The kinds of bug, which take turns. By default all, as often as people make them."""
    per_function: int = Field(default=3, ge=1)
    """The most tasks from one function."""
    max_function_lines: int | None = Field(default=None, ge=1)
    """Leave out longer functions. A docstring does not count."""
    undefined_names: bool | None = None
    """Keep a bug that leaves an undefined name. By default, only if `kinds` are all classic."""

    @property
    def classic(self) -> bool:
        """Whoever names these kinds gets every bug of them, likely or not."""
        return self.kinds is not None and set(self.kinds) <= set(get_args(ClassicKind))

    @property
    def keeps_undefined_names(self) -> bool:
        return self.classic if self.undefined_names is None else self.undefined_names


class MakeSettings(BugSettings):
    max_failing: float | None = Field(default=None, gt=0, le=1)
    """The share of the suite that a bug may break. By default half, or all for classic `kinds`."""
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
