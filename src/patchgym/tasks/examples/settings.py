"""The settings of making examples."""

from typing import Literal, Self

from pydantic import Field, model_validator

from patchgym.records import Hint
from patchgym.tasks.settings import BugSettings

Origin = Literal["planted", "history", "releases"]

_ONLY_FOR: dict[str, tuple[Origin, ...]] = {
    "kinds": ("planted",),
    "per_function": ("planted",),
    "undefined_names": ("planted",),
    "max_changed_lines": ("history", "releases"),
    "releases": ("releases",),
    "split_by": ("planted", "releases"),
}


class ExampleSettings(BugSettings):
    origin: Origin = "planted"
    """Bugs planted in a tree, or the small fixes of a git history or between PyPI releases."""
    limit: int = Field(default=100_000, ge=1)
    """The most examples to make."""
    hint: Hint = "function"
    """How much of the bug's location the agent is told. No failing test points at it."""
    max_changed_lines: int = Field(default=10, ge=1)
    """The most lines of code that a real fix may add and remove."""
    releases: int = Field(default=20, ge=2)
    """How many releases are compared, from the newest back."""

    @model_validator(mode="after")
    def _all_apply(self) -> Self:
        for key in sorted(self.model_fields_set & _ONLY_FOR.keys()):
            if self.origin not in _ONLY_FOR[key]:
                raise ValueError(f"{key} has no effect with --from {self.origin}; remove it")
        if "model" in (self.kinds or ()):
            raise ValueError("only tests can tell that a model wrote a bug; use `tasks make`")
        return self
