"""Deals tasks into train, validation and test, keeping related tasks on one side."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from patchgym.records import Split, Task, derive_seed
from patchgym.settings import Settings


class Shares(Settings):
    validation: float = Field(default=0.1, ge=0, le=1)
    """The expected share of the validation split."""
    test: float = Field(default=0.1, ge=0, le=1)
    """The expected share of the test split."""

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


class SplitSettings(Shares):
    seed: int = 0
    """Decides every random choice."""
    split_by: Literal["function", "repo"] = "function"
    """What stays whole, on one side."""


def split_by_time(oldest_first: Sequence[Task], shares: Shares) -> list[Task]:
    """The test split is the newest, since a later tree holds every earlier fix."""
    count = len(oldest_first)
    test = round(count * shares.test)
    validation = min(round(count * shares.validation), count - test)
    splits = ["train"] * (count - validation - test) + ["validation"] * validation + ["test"] * test
    pairs = zip(oldest_first, splits, strict=True)
    return [task.model_copy(update={"split": split}) for task, split in pairs]


def split_of(task: Task, settings: SplitSettings) -> Split:
    """By a hash, so that adding or removing tasks never moves the others."""
    unit = task.cluster if settings.split_by == "function" else task.repo
    position = derive_seed(settings.seed, "split", unit) / 2**63
    if position < settings.test:
        return "test"
    return "validation" if position < settings.test + settings.validation else "train"
