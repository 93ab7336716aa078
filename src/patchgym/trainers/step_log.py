"""What a step of RL leaves behind: its episodes, its evidence and its metrics."""

import logging
from collections import Counter
from statistics import fmean
from typing import Any

from patchgym.records import Outcome, Task
from patchgym.rollout.groups import Group, reward_mismatches, trusted_calls
from patchgym.trainers.run import Run

log = logging.getLogger(__name__)


def log_step(
    run: Run, groups: list[Group], values: dict[str, float], seconds: dict[str, float]
) -> None:
    _log_groups(run, groups)
    outcomes = [outcome for group in groups for outcome in group.outcomes]
    calls = [call for outcome in outcomes for call in outcome.episode.calls]
    sampled = sum(len(call.sampled_ids) for call in calls)
    values = values | {f"seconds_{phase}": spent for phase, spent in seconds.items()}
    if mismatches := reward_mismatches(groups):
        log.warning(
            "step %d: %d episodes got different rewards for the same tokens on the same task, "
            "such as %s. Look for a flaky test, a random reward or processes that were killed",
            *(run.state.step + 1, len(mismatches), mismatches[0]),
        )
    values |= {
        "reward": fmean(r for group in groups for r in group.rewards if r is not None),
        "groups": len(groups),
        "mixed_groups": sum(group.mixed for group in groups),
        "faults": sum(outcome.fault is not None for outcome in outcomes),
        "retries": sum(len(outcome.retried) for outcome in outcomes),
        "reward_mismatches": len(mismatches),
        "tokens_sampled": sampled,
        "seconds": sum(seconds.values()),
        "tokens_per_s": (sampled + values.get("tokens", 0)) / sum(seconds.values()),
    }
    if run.recipe.train.max_staleness:
        versions = [call.policy_version or 0 for call in trusted_calls(groups)]
        values["staleness"] = run.state.policy_version - fmean(versions)
        values["staleness_max"] = run.state.policy_version - min(versions)
    run.state.cursor += len(groups)
    scale = run.recipe.train.advantage_scale if run.recipe.algorithm == "grpo" else None
    run.finish_step(values, advantage_scale=scale, groups=[group.evidence() for group in groups])


def log_passed_over(run: Run, groups: list[Group]) -> None:
    """A batch without a trusted episode makes no step, and its tasks have had their turn."""
    _log_groups(run, groups)
    run.state.cursor += len(groups)
    run.folder.event("passed_over", step=run.state.step + 1, tasks=[g.task.id for g in groups])


def _log_groups(run: Run, groups: list[Group]) -> None:
    step = run.state.step + 1
    for group in groups:
        rows = zip(group.outcomes, group.advantages, group.refusals, strict=True)
        for outcome, advantage, refused in rows:
            log_episode(
                run, group.task, outcome, "train", step, advantage=advantage, refused=refused
            )
    for reason, count in Counter(why for group in groups for why in group.refusals if why).items():
        log.warning("step %d leaves out %d of its episodes: %s", step, count, reason)


def log_episode(run: Run, task: Task, outcome: Outcome, phase: str, step: int, **more: Any) -> None:
    run.folder.episode(
        outcome, phase=phase, step=step, repo=task.repo, bug_kind=task.bug_kind, **more
    )
    for fault in filter(None, (*outcome.retried, outcome.fault)):
        run.state.faults[fault.stage] = run.state.faults.get(fault.stage, 0) + 1
