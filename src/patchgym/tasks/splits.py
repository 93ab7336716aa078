"""Deals tasks into train, validation and test, keeping related tasks on one side."""

from typing import Literal, Self

from pydantic import Field, model_validator

from patchgym.records import Split, Task, derive_seed
from patchgym.settings import Settings


class SplitSettings(Settings):
    seed: int = 0
    """Decides every random choice."""
    validation: float = Field(default=0.1, ge=0, le=1)
    """The expected share of the validation split."""
    test: float = Field(default=0.1, ge=0, le=1)
    """The expected share of the test split."""
    split_by: Literal["function", "repo"] = "function"
    """What stays whole, on one side."""

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        if self.validation + self.test > 1:
            raise ValueError("validation and test add up to more than 1; lower one")
        return self

    @property
    def splits(self) -> list[Split]:
        """Those that are given a share."""
        held_out: dict[Split, float] = {"validation": self.validation, "test": self.test}
        shares: dict[Split, float] = {"train": 1 - sum(held_out.values()), **held_out}
        return [split for split, share in shares.items() if share > 0]


def split_of(task: Task, settings: SplitSettings) -> Split:
    """By a hash, so that adding or removing tasks never moves the others."""
    unit = task.cluster if settings.split_by == "function" else task.repo
    position = derive_seed(settings.seed, "split", unit) / 2**63
    if position < settings.test:
        return "test"
    return "validation" if position < settings.test + settings.validation else "train"
