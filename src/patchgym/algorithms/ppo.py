"""PPO on one-call episodes, with a value head and generalised advantage estimation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import Field

from patchgym.algorithms.base import Algorithm, Policy, Score
from patchgym.errors import InputError
from patchgym.learner.terms import Outputs, Row, Term
from patchgym.records import Call
from patchgym.rollout.groups import Group
from patchgym.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


class PpoSettings(Settings):
    clip: float = Field(0.2, gt=0, le=1)
    """A token gives no gradient once its ratio has moved this far from 1, in its favour."""
    value_clip: float = Field(0.2, gt=0)
    """The same for a value, and its distance from the old one."""
    value_weight: float = Field(0.1, ge=0)
    """The weight of the value loss."""
    gamma: float = Field(1.0, gt=0, le=1)
    """The discount for each token."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """0 trusts the value head, and 1 the rewards alone."""
    kl: float = Field(0.05, ge=0)
    """Each token's reward falls by this times its log-ratio to the starting policy."""


class Ppo(Algorithm):
    Settings = PpoSettings
    table = "ppo"
    takes = "rollouts"
    head = "both"
    gate = ("success", "mixed_steps")  # it trains on advantages for each token

    def learns_from(self, group: Group) -> bool:
        return any(reward is not None for reward in group.rewards)  # the value head is the baseline

    def terms(self, examples: Sequence[Group], policy: Policy) -> list[Term]:
        episodes = [pair for group in examples for pair in group.episodes_with(group.rewards)]
        for episode, _ in episodes:
            if len(episode.calls) > 1:
                raise InputError(
                    f"ppo trains on episodes of one call, and {episode.task_id} took "
                    f"{len(episode.calls)}. Use grpo, or set budgets.calls = 1"
                )
        calls = [(episode.calls[0], reward) for episode, reward in episodes]
        return ppo_terms(calls, self.settings, policy.score, policy.reference)

    @property
    def needs_reference(self) -> bool:
        return self.settings.kl > 0


@dataclass(frozen=True)
class PpoTerm:
    """One call. Each tensor has a value for each sampled token."""

    rows: tuple[Row]
    settings: PpoSettings
    weight: float
    old: Outputs
    advantages: Tensor
    returns: Tensor
    metrics: dict[str, float]

    def loss(self, outputs: Sequence[Outputs]) -> tuple[Tensor, dict[str, Tensor | float]]:
        settings, (logprobs, values, _) = self.settings, outputs[0]
        old_logprobs, old_values, advantages, returns = (
            tensor.to(values.device) for tensor in (*self.old[:2], self.advantages, self.returns)
        )
        ratio = (logprobs - old_logprobs).exp()
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        gains = (ratio * advantages).minimum(clipped * advantages)
        policy_loss = -gains.sum() * self.weight

        near = values.clamp(old_values - settings.value_clip, old_values + settings.value_clip)
        errors = ((values - returns) ** 2).maximum((near - returns) ** 2)
        value_loss = errors.sum() / 2 * self.weight
        clip_share = (gains < ratio * advantages).sum() * self.weight
        loss = policy_loss + settings.value_weight * value_loss
        return loss, {"value_loss": value_loss.detach(), "clip_share": clip_share, **self.metrics}


def ppo_terms(
    calls: Sequence[tuple[Call, float]], settings: PpoSettings, old: Score, reference: Score
) -> list[Term]:
    """Each call comes with its reward, which its last token earns."""
    rows = [Row.of(call) for call, _ in calls]
    olds = old(rows)
    references = reference(rows) if settings.kl else olds
    drifts = [now.logprobs - then.logprobs for now, then in zip(olds, references, strict=True)]
    estimates = []
    for (_, reward), before, drift in zip(calls, olds, drifts, strict=True):
        rewards = -settings.kl * drift
        rewards[-1] += reward
        estimates.append(estimate_advantages(rewards, before.values, settings))

    together = estimates[0].new_tensor([value for each in estimates for value in each.tolist()])
    mean, spread, weight = together.mean(), together.std(correction=0) + 1e-8, 1 / len(together)
    terms: list[Term] = []
    for (call, _), row, before, drift, estimate in zip(
        calls, rows, olds, drifts, estimates, strict=True
    ):
        gap = (before.logprobs - drift.new_tensor(call.logprobs)).abs().sum().item()
        metrics = {"logprob_gap": gap * weight, "kl": drift.sum().item() * weight}
        whitened, returns = (estimate - mean) / spread, estimate + before.values
        terms.append(PpoTerm((row,), settings, weight, before, whitened, returns, metrics))
    return terms


def estimate_advantages(rewards: Tensor, values: Tensor, settings: PpoSettings) -> Tensor:
    """GAE. `values[t]` is of the state before token t, and the state after the last is worth 0."""
    td_errors = rewards + settings.gamma * values.new_tensor([*values[1:].tolist(), 0]) - values
    running, backwards = 0.0, []
    for td_error in reversed(td_errors.tolist()):
        running = td_error + settings.gamma * settings.gae_lambda * running
        backwards.append(running)
    return values.new_tensor(backwards[::-1])
