"""GSPO: one ratio for an episode, the geometric mean over the sampled tokens of all its calls."""

from __future__ import annotations

from typing import TYPE_CHECKING

from patchgym.algorithms.grpo import Grpo

if TYPE_CHECKING:
    from torch import Tensor


class Gspo(Grpo):
    table = "gspo"
    whole_episodes = True
    # A mean of many ratios stays far nearer to 1 than a token's does.
    defaults = {"normalization": "episode", "clip_low": 3e-4, "clip_high": 4e-4, "dual_clip": None}

    def policy_loss(self, logprobs: Tensor, old: Tensor, advantage: float) -> tuple[Tensor, Tensor]:
        """Each token has the episode's ratio and its own gradient, which is GSPO-token. The sum is
        GSPO's, and importance sampling can still weigh the tokens of an older call."""
        now = logprobs.detach()
        return super().policy_loss(logprobs, now - (now - old).mean(), advantage)
