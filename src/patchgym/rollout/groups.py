"""Several episodes of one task: which may be trained on, and how they compare."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from patchgym.records import Call, Episode, Outcome, Task, derive_seed
from patchgym.records.episode import CAUSES
from patchgym.rewards.scoring import UNSCORED
from patchgym.rollout.actors import Job

Advantages = Callable[[Sequence[float | None]], Sequence[float | None]]


def group_jobs(task: Task, name: str, size: int, *seeds: int) -> list[Job]:
    return [
        Job(task, f"{name}.{sample}", sample, derive_seed(*seeds, name, task.id, sample))
        for sample in range(size)
    ]


def refusal(job: Job, outcome: Outcome, version: int, staleness: int = 0) -> str | None:
    """Why this outcome lacks a trusted finish, or None if it has one.

    Its calls must be of `version`, or at most `staleness` versions older.
    """
    episode, grade = outcome.episode, outcome.grade
    if outcome.fault:
        return f"{outcome.fault.stage} fault: {outcome.fault.cause}"
    if (episode.id, episode.task_id) != (job.id, job.task.id):
        return f"it is episode {episode.id} of {episode.task_id}, not the one asked for"
    if not (grade and grade.reason and outcome.submission and math.isfinite(grade.reward)):
        return "the grader left no evidence: a submission, a finite reward and a reason"
    if grade.reason == UNSCORED:
        return "every reward function gave it None"
    if not outcome.released:
        return "the teardown of its sandboxes was not confirmed"
    if not episode.calls:
        return f"it made no call (it ended on: {episode.ended})"
    for number, call in enumerate(episode.calls):
        if call.policy_version is None or not 0 <= version - call.policy_version <= staleness:
            wanted = f"{max(version - staleness, 0)} to {version}" if staleness else version
            return f"call {number} has policy version {call.policy_version}, not {wanted}"
        if not call.sampled_ids or len(call.logprobs) != len(call.sampled_ids):
            return f"call {number} lacks a log-prob for each sampled token"
    return None


@dataclass(frozen=True)
class Group:
    """The lists run in parallel. An episode that was refused has no reward and no advantage."""

    task: Task
    outcomes: list[Outcome]
    refusals: list[str | None]
    rewards: list[float | None]
    advantages: list[float | None]

    @classmethod
    def of(
        cls,
        jobs: Sequence[Job],
        outcomes: Sequence[Outcome],
        version: int,
        advantages: Advantages,
        staleness: int = 0,
        cut_off_penalty: float = 0.0,
    ) -> "Group":
        refusals = [
            refusal(job, outcome, version, staleness)
            for job, outcome in zip(jobs, outcomes, strict=True)
        ]
        rewards = [
            outcome.grade.reward - cut_off_penalty * outcome.episode.cut_off
            if outcome.grade and not refused
            else None
            for outcome, refused in zip(outcomes, refusals, strict=True)
        ]
        # Whatever a plugin gives: a fault is never trained on, and a tensor cannot be logged.
        pairs = zip(rewards, advantages(rewards), strict=True)
        own = [None if reward is None or each is None else float(each) for reward, each in pairs]
        return cls(jobs[0].task, list(outcomes), refusals, rewards, own)

    @property
    def mixed(self) -> bool:
        return len(set(self.rewards) - {None}) > 1

    @property
    def trusted(self) -> list[Outcome]:
        pairs = zip(self.outcomes, self.refusals, strict=True)
        return [outcome for outcome, refused in pairs if not refused]

    @property
    def pass_rate(self) -> float | None:
        passed = [outcome.grade.resolved for outcome in self.trusted if outcome.grade]
        return fmean(passed) if passed else None

    def episodes_with(self, values: Sequence[float | None]) -> list[tuple[Episode, float]]:
        """Pair the episodes with their `rewards` or `advantages`, where they have one."""
        pairs = zip(self.outcomes, values, strict=True)
        return [(outcome.episode, value) for outcome, value in pairs if value is not None]

    def evidence(self) -> dict[str, Any]:
        return {
            "task_id": self.task.id,
            "cluster": self.task.cluster,
            "episodes": [outcome.episode.id for outcome in self.outcomes],
            "rewards": self.rewards,
            "advantages": self.advantages,
        }


def reward_mismatches(groups: Sequence[Group]) -> list[str]:
    """The episodes that share their task and all their sampled tokens, but not their reward."""
    twins: dict[object, dict[str, float]] = defaultdict(dict)
    for group in groups:
        for episode, reward in group.episodes_with(group.rewards):
            sampled = tuple(tuple(call.sampled_ids) for call in episode.calls)
            twins[episode.task_id, sampled][episode.id] = reward
    return [name for same in twins.values() if len(set(same.values())) > 1 for name in same]


def trusted_calls(groups: Sequence[Group]) -> list[Call]:
    trusted = (episode for group in groups for episode, _ in group.episodes_with(group.rewards))
    return [call for episode in trusted for call in episode.calls]


def rollout_metrics(groups: Sequence[Group], version: int, overlaps: bool) -> dict[str, float]:
    """Some episode must have a trusted finish."""
    outcomes = [outcome for group in groups for outcome in group.outcomes]
    trusted = [outcome for group in groups for outcome in group.trusted]
    causes = Counter(cause for outcome in trusted for cause in outcome.causes)
    rates, calls = [group.pass_rate for group in groups], trusted_calls(groups)
    ages = [version - (call.policy_version or 0) for call in calls]
    return {
        "reward": fmean(r for group in groups for r in group.rewards if r is not None),
        "groups": len(groups),
        "mixed_groups": sum(group.mixed for group in groups),
        "all_passed_share": rates.count(1) / len(groups),
        "all_failed_share": rates.count(0) / len(groups),
        **{f"{cause}_share": causes[cause] / len(trusted) for cause in CAUSES},
        "reply_tokens": fmean(len(call.sampled_ids) for call in calls),
        # An unbiased estimate that needs no forward pass, and so covers flat groups too.
        "entropy": -fmean(logprob for call in calls for logprob in call.logprobs),
        "faults": sum(outcome.fault is not None for outcome in outcomes),
        "retries": sum(len(outcome.retried) for outcome in outcomes),
        "reward_mismatches": len(reward_mismatches(groups)),
        "tokens_sampled": sum(len(c.sampled_ids) for each in outcomes for c in each.episode.calls),
        **({"staleness": fmean(ages), "staleness_max": max(ages)} if overlaps else {}),
    }
