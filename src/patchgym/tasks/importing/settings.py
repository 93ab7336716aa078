"""The settings of importing a dataset."""

from pydantic import Field, field_serializer

from patchgym.errors import without_credentials
from patchgym.languages.mutation import BugKind
from patchgym.records import Hint
from patchgym.tasks.splits import SplitSettings


class ImportSettings(SplitSettings):
    split: str | None = None
    """Which of the dataset's own splits to read."""
    repos: tuple[str, ...] = ()
    """Keep the rows whose repository's name contains one of these."""
    ids: tuple[str, ...] = ()
    """Keep the rows whose id matches one of these shell patterns."""
    max_tests: int | None = Field(default=None, ge=1)
    """Keep the rows that require at most this many tests."""
    limit: int | None = Field(default=None, ge=1)
    """Keep this many of the rest, drawn by the seed."""
    source: str | None = None
    """The clean tree to run from, in the place of the rows' image."""
    python: str | None = None
    """The Python version of the source's environment, or of the rows' own programs."""
    requirements: tuple[str, ...] = ()
    """The source's test dependencies and pins."""
    hint: Hint = "none"
    """How much of the bug's location the agent is told."""
    bugs: int | None = Field(default=None, ge=1)
    """The most bugs to plant in each right program; by default one."""
    kinds: tuple[BugKind, ...] = ()
    """The kinds of bug to plant; by default those of `tasks make`."""
    validation: float = Field(default=0.0, ge=0, le=1)
    """The expected share of the validation split."""
    test: float = Field(default=0.0, ge=0, le=1)
    """The expected share of the test split."""

    @field_serializer("source")
    def _stored_source(self, source: str | None) -> str | None:
        return source and without_credentials(source)
