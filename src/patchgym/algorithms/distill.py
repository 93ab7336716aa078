"""On-policy distillation: a teacher scores the student's own tokens, and the loss is their KL."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import Field

from patchgym.algorithms.base import Policy
from patchgym.algorithms.grpo import Grpo, GrpoSettings, GrpoTerm, ratio_of
from patchgym.learner.terms import Term
from patchgym.records import Episode
from patchgym.rollout.groups import Group

if TYPE_CHECKING:
    from torch import Tensor


class Distill(Grpo):
    table = "distill"
    gate = ()
    needs_rewards = False

    class Settings(GrpoSettings):
        teacher: str = Field(min_length=1)
        """A model with the student's vocabulary, or the URL of a vLLM server that serves one."""
        weight: float = Field(1.0, gt=0)
        """The weight of the KL from the student to the teacher."""
        reward_weight: float = Field(1.0, ge=0)
        """The weight of GRPO's loss on the rewards, if there are any. 0 distils and no more."""

    @property
    def teacher(self) -> str:
        return self.settings.teacher

    def terms(self, examples: Sequence[Group], policy: Policy) -> list[Term]:
        assert policy.teacher
        terms = [term for term in super().terms(examples, policy) if isinstance(term, GrpoTerm)]
        scores = policy.teacher([term.rows[0] for term in terms])
        return [
            DistillTerm(**vars(term), teacher=tuple(outputs.logprobs.tolist()))
            for term, outputs in zip(terms, scores, strict=True)
        ]

    def learns_from(self, group: Group) -> bool:
        return bool(self.trained(group))

    def trained(self, group: Group) -> list[tuple[Episode, float]]:
        """The teacher has something to say of every episode, even in a flat group."""
        weight, masks = self.settings.reward_weight, self.settings.mask_cut_off
        rows = zip(group.outcomes, group.advantages, group.refusals, strict=True)
        return [
            (outcome.episode, weight * (advantage or 0))
            for outcome, advantage, refused in rows
            if not (refused or (masks and outcome.episode.cut_off))
        ]

    @property
    def trains_without_advantage(self) -> bool:
        return True


@dataclass(frozen=True)
class DistillTerm(GrpoTerm):
    teacher: tuple[float, ...]

    def token_losses(self, logprobs: Tensor, old: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The score-function gradient of the reverse KL at each token."""
        losses, metrics = super().token_losses(logprobs, old)
        kl = logprobs.detach() - logprobs.new_tensor(self.teacher)
        losses = losses + self.grpo.settings.weight * ratio_of(logprobs - old) * kl
        return losses, metrics | {"teacher_kl": kl.sum() * self.share}
