"""RLOO: REINFORCE on a whole episode as one action, against the mean reward of the others."""

from __future__ import annotations

from typing import TYPE_CHECKING

from patchgym.algorithms.grpo import Grpo

if TYPE_CHECKING:
    from torch import Tensor


class Rloo(Grpo):
    table = "rloo"
    train_defaults = {"advantage_scale": "leave_one_out"}
    whole_episodes = True
    defaults = {"normalization": 1, "clip_high": 0.2, "dual_clip": None}

    def policy_loss(self, logprobs: Tensor, old: Tensor, advantage: float) -> tuple[Tensor, Tensor]:
        loss, clipped = super().policy_loss(logprobs.sum(), old.sum(), advantage)
        return loss.expand_as(logprobs) / len(logprobs), clipped.expand_as(logprobs)

    def check(self) -> None:
        if self.train.max_staleness:
            raise ValueError(
                "train.max_staleness: RLOO's ratio is a product over the episode, which weights "
                "on single tokens do not correct; remove it, or use gspo or dr_grpo"
            )
        super().check()
