"""Several episodes of one task, and how each compares with the others."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

from patchgym.records import Call, Episode, Outcome, Task, derive_seed
from patchgym.rollout.actors import Job
from patchgym.rollout.trust import refusal

Advantages = Callable[[Sequence[float | None]], Sequence[float | None]]


def group_jobs(task: Task, name: str, size: int, *seeds: int) -> list[Job]:
    return [
        Job(task, f"{name}.{sample}", sample, derive_seed(*seeds, name, task.id, sample))
        for sample in range(size)
    ]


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
    ) -> "Group":
        check = partial(refusal, version=version, staleness=staleness)
        refusals = [
            check(outcome, episode_id=job.id, task_id=job.task.id)
            for job, outcome in zip(jobs, outcomes, strict=True)
        ]
        rewards = [
            outcome.grade.reward if outcome.grade and not refused else None
            for outcome, refused in zip(outcomes, refusals, strict=True)
        ]
        return cls(jobs[0].task, list(outcomes), refusals, rewards, list(advantages(rewards)))

    @classmethod
    def split(
        cls,
        batch: Sequence[Sequence[Job]],
        outcomes: Sequence[Outcome],
        version: int,
        advantages: Advantages,
        staleness: int = 0,
    ) -> list["Group"]:
        """`outcomes` are those of all the batch's jobs, in order."""
        rest = iter(outcomes)
        return [
            cls.of(jobs, list(islice(rest, len(jobs))), version, advantages, staleness)
            for jobs in batch
        ]

    @property
    def mixed(self) -> bool:
        return len(set(self.rewards) - {None}) > 1

    @property
    def trusted_calls(self) -> list[Call]:
        return [call for episode, _ in self.episodes_with(self.rewards) for call in episode.calls]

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
    return [call for group in groups for call in group.trusted_calls]


def rollout_metrics(groups: Sequence[Group], version: int, overlaps: bool) -> dict[str, float]:
    outcomes = [outcome for group in groups for outcome in group.outcomes]
    calls = [call for outcome in outcomes for call in outcome.episode.calls]
    ages = [version - (call.policy_version or 0) for call in trusted_calls(groups)]
    return {
        "reward": fmean(r for group in groups for r in group.rewards if r is not None),
        "groups": len(groups),
        "mixed_groups": sum(group.mixed for group in groups),
        "faults": sum(outcome.fault is not None for outcome in outcomes),
        "retries": sum(len(outcome.retried) for outcome in outcomes),
        "reward_mismatches": len(reward_mismatches(groups)),
        "tokens_sampled": sum(len(call.sampled_ids) for call in calls),
        **({"staleness": fmean(ages), "staleness_max": max(ages)} if overlaps else {}),
    }
