"""Per-call GRPO: an episode's one advantage goes to the sampled tokens of all its calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from patchgym.algorithms.base import Algorithm, Policy, Score
from patchgym.learner.terms import Outputs, Row, Term
from patchgym.records import Episode
from patchgym.rewards.advantages import Scale
from patchgym.rollout.groups import Group
from patchgym.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

_MAX_LOG_RATIO = 20.0  # far beyond any clip; an infinite ratio would turn a zero gradient into NaN


class GrpoSettings(Settings):
    clip_low: float = Field(0.2, gt=0, le=1)
    """A token is not pushed further down once its ratio is below 1 minus this."""
    clip_high: float = Field(0.28, gt=0)
    """A token is not pushed further up once its ratio is above 1 plus this: DAPO's clip-higher."""
    dual_clip: float = Field(3.0, gt=1)
    """A token with a negative advantage gives no gradient once its ratio is above this."""
    kl: float = Field(0.0, ge=0)
    """The weight of the KL penalty towards the policy that RL started from."""
    importance_cap: float = Field(2.0, ge=0)
    """Truncated importance sampling: the cap on trainer over sampler probability. 0 is off."""
    normalization: Literal["token", "episode"] = "token"
    """What weighs the same in the loss: each sampled token of the step, or each episode."""


class Grpo(Algorithm):
    """For a variant, override `advantages` or `policy_loss`."""

    Settings: ClassVar[type[GrpoSettings]] = GrpoSettings
    table = "grpo"
    takes = "rollouts"
    gate = ("success", "mixed_groups", "advantages")

    def policy_loss(self, logprobs: Tensor, old: Tensor, advantage: float) -> tuple[Tensor, Tensor]:
        """For each sampled token of a call: its loss, and whether it was clipped."""
        settings, ratio = self.settings, _ratio(logprobs - old)
        if advantage > 0:
            clipped = ratio.clamp(max=1 + settings.clip_high)
        else:
            clipped = ratio.clamp(1 - settings.clip_low, settings.dual_clip)
        return -advantage * clipped, clipped != ratio

    def terms(self, examples: Sequence[Group], policy: Policy) -> list[Term]:
        episodes = [pair for group in examples for pair in group.episodes_with(group.advantages)]
        old = policy.score if self.train.updates > 1 else None
        return grpo_terms(
            episodes, self, reference=policy.reference, old=old, version=policy.version
        )

    def check(self) -> None:
        if self.train.group_size < 2:
            raise ValueError("train.group_size: GRPO compares episodes, so set it to 2 or more")
        if self.train.max_staleness and not self.settings.importance_cap:
            raise ValueError(
                f"{self.table}.importance_cap: 0 turns off the correction for older calls, which "
                "train.max_staleness needs; remove one"
            )

    @property
    def needs_reference(self) -> bool:
        return self.settings.kl > 0

    @property
    def advantage_scale(self) -> Scale | None:
        return self.train.advantage_scale if type(self).advantages is Algorithm.advantages else None


@dataclass(frozen=True)
class GrpoTerm:
    """One call."""

    rows: tuple[Row]
    grpo: Grpo
    advantage: float
    weight: float
    """Of each token in the step's loss."""
    share: float
    """Of each token in the step's metrics."""
    gap_share: float
    """The same among calls of the current version; 0 for an older one."""
    sampled: tuple[float, ...]
    """The sampler's log-probs."""
    old: tuple[float, ...] | None
    """The trainer's before its first update on this batch. None: that is now."""
    reference: tuple[float, ...] | None

    def loss(self, outputs: Sequence[Outputs]) -> tuple[Tensor, dict[str, Tensor]]:
        settings, logprobs = self.grpo.settings, outputs[0].logprobs
        old = logprobs.detach() if self.old is None else logprobs.new_tensor(self.old)
        losses, clipped = self.grpo.policy_loss(logprobs, old, self.advantage)

        gap = old - logprobs.new_tensor(self.sampled)
        if settings.importance_cap:  # importance sampling, for the sampler's other numerics or age
            losses = losses * gap.exp().clamp(max=settings.importance_cap)
        metrics = {"clip_share": clipped.sum() * self.share}
        if self.gap_share:
            metrics["logprob_gap"] = gap.abs().sum() * self.gap_share
        elif settings.importance_cap:
            metrics["capped_share"] = (gap.exp() > settings.importance_cap).sum() * self.share
        if self.reference is not None:
            drift = logprobs.new_tensor(self.reference) - logprobs
            kl = _ratio(drift) - drift - 1
            losses = losses + settings.kl * kl
            metrics["kl"] = kl.sum() * self.share
        return losses.sum() * self.weight, metrics


def grpo_terms(
    episodes: Sequence[tuple[Episode, float]],
    grpo: Grpo,
    *,
    reference: Score | None = None,
    old: Score | None = None,
    version: int | None = None,
) -> list[Term]:
    """The loss of these episodes, each given with its advantage.

    `reference` scores rows under the reference policy, and is called only for a KL penalty.
    `old` scores them under the current one; give it if the terms serve more than one update.
    With `version`, the log-prob gap covers only the calls that this version sampled.
    An episode without advantage counts in the denominator, but costs nothing unless there is KL.
    """
    settings = grpo.settings
    if settings.kl and reference is None:
        raise ValueError("a KL penalty needs the reference policy's log-probs")
    lengths = [sum(len(call.sampled_ids) for call in episode.calls) for episode, _ in episodes]
    by_token, tokens = settings.normalization == "token", sum(lengths)
    calls = [
        (call, advantage, 1 / (tokens if by_token else len(episodes) * length))
        for (episode, advantage), length in zip(episodes, lengths, strict=True)
        for call in episode.calls
        if call.sampled_ids and (advantage or settings.kl)
    ]
    rows = [Row.of(call) for call, _, _ in calls]
    fresh = [version in (None, call.policy_version) for call, _, _ in calls]
    trained = sum(len(row.positions) for row in rows)
    measured = sum(len(row.positions) * counts for row, counts in zip(rows, fresh, strict=True))
    olds, references = _scored(old, rows), _scored(reference if settings.kl else None, rows)
    return [
        GrpoTerm(
            rows=(rows[index],),
            grpo=grpo,
            advantage=advantage,
            weight=weight,
            share=1 / trained,
            gap_share=1 / measured if fresh[index] else 0.0,
            sampled=call.logprobs,
            old=olds[index],
            reference=references[index],
        )
        for index, (call, advantage, weight) in enumerate(calls)
    ]


def _scored(score: Score | None, rows: Sequence[Row]) -> Sequence[tuple[float, ...] | None]:
    if score is None:
        return [None] * len(rows)
    return [tuple(outputs.logprobs.tolist()) for outputs in score(rows)]


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
