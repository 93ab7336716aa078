"""CISPO: the ratio is a capped weight on a token's gradient, so that no token loses its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from patchgym.algorithms.grpo import Grpo, LossSettings, ratio_of

if TYPE_CHECKING:
    from torch import Tensor


class Cispo(Grpo):
    table = "cispo"

    class Settings(LossSettings):
        max_ratio: float = Field(5.0, gt=1)
        """The cap on a token's weight."""

    def policy_loss(self, logprobs: Tensor, old: Tensor, advantage: float) -> tuple[Tensor, Tensor]:
        ratio = ratio_of(logprobs.detach() - old)
        capped = ratio.clamp(max=self.settings.max_ratio)
        return -advantage * capped * logprobs, capped != ratio
