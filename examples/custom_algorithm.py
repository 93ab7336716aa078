"""SAPO, a variant of GRPO: a smooth gate on the importance ratio, in place of its clipping.

    patchgym train RECIPE --out RUN --set algorithm=examples/custom_algorithm.py:algorithm

A clipped token gives no gradient at all. Here its gradient fades as the ratio leaves 1, so this
differs from GRPO from the second update on a batch: set `train.updates` to 2 or more.
"""

from pydantic import Field

import patchgym


class Sapo(patchgym.Grpo):
    table = "sapo"  # its settings are the recipe's [sapo] table, which has GRPO's keys too

    class Settings(patchgym.Grpo.Settings):
        tau_positive: float = Field(1.0, gt=0)
        tau_negative: float = Field(1.05, gt=0)
        """Higher, since pushing a token down lifts every other, and is the less stable."""

    def policy_loss(self, logprobs, old, advantage):
        tau = self.settings.tau_positive if advantage > 0 else self.settings.tau_negative
        ratio = (logprobs - old).exp()
        gate = (tau * (ratio - 1)).sigmoid()
        faded = 4 * gate * (1 - gate) < 0.5  # logged as `clip_share`
        return -advantage * 4 / tau * gate, faded


algorithm = Sapo
