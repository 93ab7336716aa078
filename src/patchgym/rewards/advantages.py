"""From a group's rewards to its advantages."""

from collections.abc import Sequence
from math import fsum
from statistics import stdev
from typing import Literal

Scale = Literal["std", "none", "mean", "leave_one_out"]

_EPSILON = 1e-4


def group_advantages(rewards: Sequence[float | None], scale: Scale = "std") -> list[float | None]:
    """How much better than its group each episode did.

    None stands for a fault: it joins no baseline and gets no advantage. Equal rewards give
    exact zeros, and a lone survivor has nothing to be compared with.
    """
    graded = [reward for reward in rewards if reward is not None]
    if len(graded) < 2:
        return [None] * len(rewards)
    if min(graded) == max(graded):
        return [None if reward is None else 0.0 for reward in rewards]
    mean = fsum(graded) / len(graded)
    spread = {
        "std": stdev(graded) + _EPSILON,
        "none": 1.0,
        "mean": fsum(map(abs, graded)) / len(graded),  # a negative mean would turn them around
        "leave_one_out": 1 - 1 / len(graded),  # which gives the reward less the others' mean
    }[scale]
    return [None if reward is None else (reward - mean) / spread for reward in rewards]
