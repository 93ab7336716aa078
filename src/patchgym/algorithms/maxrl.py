"""MaxRL: advantages over the group's mean reward, which climbs the logarithm of a task's pass rate.

A rare success so weighs far more than a common one.
"""

from patchgym.algorithms.grpo import Grpo


class MaxRl(Grpo):
    table = "maxrl"
    train_defaults = {"advantage_scale": "mean"}
