"""Per-call GRPO: an episode's one advantage goes to the sampled tokens of all its calls."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from pydantic import Field, PositiveInt

from patchgym.algorithms.base import Algorithm, Policy, Score
from patchgym.evaluation.gate import Condition
from patchgym.learner.terms import Outputs, Row, Term
from patchgym.records import Call, Episode
from patchgym.rewards.advantages import Scale
from patchgym.rollout.groups import Group
from patchgym.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_MAX_LOG_RATIO = 20.0  # far beyond any clip; an infinite ratio would turn a zero gradient into NaN


class LossSettings(Settings):
    kl: float = Field(0.0, ge=0)
    """The weight of the KL penalty towards the policy that RL started from."""
    importance_cap: float = Field(2.0, ge=0)
    """Truncated importance sampling: the cap on trainer over sampler probability. 0 is off."""
    normalization: Literal["token", "episode"] | PositiveInt = "token"
    """What weighs the same in the loss: each sampled `token` of the step, or each `episode`. A
    number divides each episode's sum, whatever its length, as in Dr. GRPO."""
    entropy_bonus: float = Field(0.0, ge=0)
    """The weight of the mean entropy at the sampled tokens, which is taken from the loss."""
    mask_cut_off: bool = False
    """Leave an episode with a cut-off reply out of the loss. It still counts in the baseline."""


class GrpoSettings(LossSettings):
    clip_low: float = Field(0.2, gt=0, le=1)
    """A token is not pushed further down once its ratio is below 1 minus this."""
    clip_high: float = Field(0.28, gt=0)
    """A token is not pushed further up once its ratio is above 1 plus this: DAPO's clip-higher."""
    dual_clip: float | None = Field(3.0, gt=1)
    """A token with a negative advantage gives no gradient once its ratio is above this."""


class Grpo(Algorithm):
    """For a variant, override `advantages` or `policy_loss`."""

    Settings: ClassVar[type[LossSettings]] = GrpoSettings
    table = "grpo"
    takes = "rollouts"
    gate: ClassVar[tuple[Condition, ...]] = ("success", "mixed_groups", "advantages")
    whole_episodes: ClassVar[bool] = False
    """Whether a ratio spans the episode, so that `policy_loss` must see all its calls at once."""

    def policy_loss(self, logprobs: Tensor, old: Tensor, advantage: float) -> tuple[Tensor, Tensor]:
        """For each sampled token of a call: its loss, and whether it was clipped."""
        settings, ratio = self.settings, ratio_of(logprobs - old)
        if advantage > 0:
            clipped = ratio.clamp(max=1 + settings.clip_high)
        else:
            clipped = ratio.clamp(1 - settings.clip_low, settings.dual_clip)
        return -advantage * clipped, clipped != ratio

    def terms(self, examples: Sequence[Group], policy: Policy) -> list[Term]:
        episodes = [pair for group in examples for pair in self.trained(group)]
        old = policy.score if self.train.updates > 1 else None
        return grpo_terms(
            episodes, self, reference=policy.reference, old=old, version=policy.version
        )

    def learns_from(self, group: Group) -> bool:
        return any(advantage for _, advantage in self.trained(group))

    def trained(self, group: Group) -> list[tuple[Episode, float]]:
        episodes, masks = group.episodes_with(group.advantages), self.settings.mask_cut_off
        return [(episode, each) for episode, each in episodes if not (masks and episode.cut_off)]

    def check(self) -> None:
        if self.train.group_size < 2 and "mixed_groups" in self.gate:
            raise ValueError("train.group_size: GRPO compares episodes, so set it to 2 or more")
        if self.train.max_staleness and not self.settings.importance_cap:
            raise ValueError(
                f"{self.table}.importance_cap: 0 turns off the correction for older calls, which "
                "train.max_staleness needs; remove one"
            )
        scale = self.train.advantage_scale
        if scale != self.train_defaults.get("advantage_scale", scale):
            log.warning("train.advantage_scale = %r replaces %s's advantages", scale, self.table)

    @property
    def trains_without_advantage(self) -> bool:
        return bool(self.settings.kl or self.settings.entropy_bonus)

    @property
    def needs_reference(self) -> bool:
        return self.settings.kl > 0

    @property
    def advantage_scale(self) -> Scale | None:
        return self.train.advantage_scale if type(self).advantages is Algorithm.advantages else None


@dataclass(frozen=True)
class GrpoTerm:
    """One call, or all of an episode. The log-probs run through its rows."""

    rows: tuple[Row, ...]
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

    @property
    def needs_entropy(self) -> bool:
        return self.grpo.settings.entropy_bonus > 0

    def token_losses(self, logprobs: Tensor, old: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        losses, clipped = self.grpo.policy_loss(logprobs, old, self.advantage)
        return losses, {"clip_share": clipped.sum() * self.share}

    def loss(self, outputs: Sequence[Outputs]) -> tuple[Tensor, dict[str, Tensor]]:
        import torch

        settings, logprobs = self.grpo.settings, torch.cat([each.logprobs for each in outputs])
        old = logprobs.detach() if self.old is None else logprobs.new_tensor(self.old)
        losses, metrics = self.token_losses(logprobs, old)

        gap = old - logprobs.new_tensor(self.sampled)
        if settings.importance_cap:  # importance sampling, for the sampler's other numerics or age
            losses = losses * gap.exp().clamp(max=settings.importance_cap)
        if self.gap_share:
            metrics["logprob_gap"] = gap.abs().sum() * self.gap_share
        elif settings.importance_cap:
            metrics["capped_share"] = (gap.exp() > settings.importance_cap).sum() * self.share
        if self.reference is not None:
            drift = logprobs.new_tensor(self.reference) - logprobs
            kl = ratio_of(drift) - drift - 1
            losses = losses + settings.kl * kl
            metrics["kl"] = kl.sum() * self.share
        entropy = sum(each.entropy.sum() for each in outputs if each.entropy is not None)
        return losses.sum() * self.weight - settings.entropy_bonus * entropy * self.share, metrics


class _Span(NamedTuple):
    calls: list[Call]
    advantage: float
    weight: float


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
    An episode without advantage counts in the denominator, but costs nothing unless there is KL
    or an entropy bonus.
    """
    if grpo.settings.kl and reference is None:
        raise ValueError("a KL penalty needs the reference policy's log-probs")
    # In a first update every ratio is 1, and so an episode need not fit in one micro-batch.
    spans = _spans(episodes, grpo, whole=grpo.whole_episodes and old is not None)
    rows = [tuple(map(Row.of, span.calls)) for span in spans]
    sampled = [tuple(each for call in span.calls for each in call.logprobs) for span in spans]
    fresh = [all(version in (None, call.policy_version) for call in span.calls) for span in spans]
    counts = [sum(len(row.positions) for row in own) for own in rows]
    trained, measured = sum(counts), sum(compress(counts, fresh))
    olds, references = _scored(old, rows), _scored(reference if grpo.settings.kl else None, rows)
    return [
        GrpoTerm(
            rows=rows[index],
            grpo=grpo,
            advantage=span.advantage,
            weight=span.weight,
            share=1 / trained,
            gap_share=1 / measured if fresh[index] else 0.0,
            sampled=sampled[index],
            old=olds[index],
            reference=references[index],
        )
        for index, span in enumerate(spans)
    ]


def _spans(episodes: Sequence[tuple[Episode, float]], grpo: Grpo, whole: bool) -> list[_Span]:
    settings, train = grpo.settings, grpo.train
    lengths = [sum(len(call.sampled_ids) for call in episode.calls) for episode, _ in episodes]
    spans, tokens = [], sum(lengths)
    for (episode, advantage), length in zip(episodes, lengths, strict=True):
        if not (length and (advantage or grpo.trains_without_advantage)):
            continue
        divisor = {"token": tokens, "episode": len(episodes) * length}.get(settings.normalization)
        weight = 1 / (divisor or train.batch_size * train.group_size * settings.normalization)
        calls = [call for call in episode.calls if call.sampled_ids]
        together = [calls] if whole else [[call] for call in calls]
        spans += [_Span(each, advantage, weight) for each in together]
    return spans


def _scored(
    score: Score | None, spans: Sequence[Sequence[Row]]
) -> Sequence[tuple[float, ...] | None]:
    if score is None:
        return [None] * len(spans)
    outputs = iter(score([row for rows in spans for row in rows]))
    return [tuple(each for _ in rows for each in next(outputs).logprobs.tolist()) for rows in spans]


def ratio_of(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
