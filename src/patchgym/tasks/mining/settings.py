"""The settings of mining a history."""

from datetime import date
from typing import Literal, Self

from pydantic import Field, model_validator

from patchgym.records import Hint
from patchgym.tasks.splits import Shares


class MineSettings(Shares):
    limit: int | None = Field(default=None, ge=1)
    """The most tasks to mine: the newest."""
    since: date | None = None
    """Leave out what reached the main line before this day."""
    max_source_lines: int = Field(default=100, ge=1)
    """The most lines of source that a fix may add and remove."""
    features: bool = True
    """Keep, and mark, tasks whose tests need a new name that the statement does not give."""
    hint: Hint = "none"
    """How much of the bug's location the agent is told."""
    tests: Literal["all", "related"] = "related"
    """What a repair must pass: the whole suite, or the test files that the commit changes."""
    python: str | None = None
    """A version such as "3.12". By default, that of the commit's time."""
    requirements: tuple[str, ...] | None = None
    """What is installed in place of the test dependencies that the project declares."""
    leave_out: tuple[str, ...] = ()
    """Patterns of tests that no task may require, such as those that assert their own speed."""
    test_command: str | None = Field(default=None, min_length=1)
    """For any other language: a shell command that writes JUnit XML to `$JUNIT_XML`."""
    setup: str | None = None
    """With `test_command`: a shell command that installs what the tests need."""
    workers: int | None = Field(default=None, ge=1)
    """How many commits are tried at once. By default, one for each core."""

    @model_validator(mode="after")
    def _commands_agree(self) -> Self:
        if self.setup and not self.test_command:
            raise ValueError("--setup needs --test-command")
        return self
