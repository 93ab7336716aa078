"""From an evaluation's episodes to its figures. A fault is counted apart, never as a failure."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from patchgym.evaluation.statistics import pass_at, rate
from patchgym.rewards.scoring import UNSCORED
from patchgym.runs.folder import LogRecord

_PASS_AT = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclass
class Tally:
    """One task's graded samples."""

    repo: str
    cluster: str
    bug_kind: str
    rewards: list[float] = field(default_factory=list)
    resolved: int = 0

    @property
    def graded(self) -> int:
        return len(self.rewards)

    @property
    def score(self) -> float:
        return self.resolved / self.graded


def latest(episodes: Iterable[LogRecord]) -> list[LogRecord]:
    """A resume plays faulted episodes again, and the new result stands for the old."""
    return list({episode["id"]: episode for episode in episodes}.values())


def tally(episodes: Iterable[LogRecord], within: int | None = None) -> dict[str, Tally]:
    """By task id. A task whose samples all faulted, or went unscored, has no entry."""
    tallies: dict[str, Tally] = {}
    for row in sorted(latest(episodes), key=lambda row: row["id"]):
        if row["fault"] is None and row["reason"] != UNSCORED:
            new = Tally(*(row.get(key, "") for key in ("repo", "cluster", "bug_kind")))
            task = tallies.setdefault(row["task_id"], new)
            task.rewards.append(row["reward"])
            in_time = within is None or row["attempts"] <= within
            task.resolved += row["reason"] == "resolved" and in_time
    return tallies


def score_episodes(episodes: Sequence[LogRecord]) -> dict[str, Any]:
    """Each task counts the same, however many of its samples were graded."""
    tasks = tally(episodes).values()
    return {
        "resolved": sum(task.resolved for task in tasks),
        "graded": sum(task.graded for task in tasks),
        "faults": sum(row["fault"] is not None for row in latest(episodes)),
        "score": fmean(task.score for task in tasks) if tasks else None,
        "reward": fmean(fmean(task.rewards) for task in tasks) if tasks else None,
    }


def describe_score(score: Mapping[str, Any]) -> str:
    if "graded" not in score:
        return ", ".join(f"{name} {score[name]:.4f}" for name in score if "/" not in name)
    if not score["graded"]:
        return f"nothing was graded ({score['faults']} faults)"
    text = f"resolved {score['resolved']}/{score['graded']} ({score['score']:.0%})"
    if abs(score["reward"] - score["score"]) > 1e-9:
        text += f", mean reward {score['reward']:.3f}"
    if "teacher_kl" in score:
        text += f", KL to the teacher {score['teacher_kl']:.3f}"
    return text + (f", {score['faults']} faults left out" if score["faults"] else "")


def by_source(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """What a mix reports apart, under keys such as `maths/reward`."""
    sources: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in values.items():
        if "/" in key:
            sources[key.partition("/")[0]][key.partition("/")[2]] = value
    return sources


def merit(score: Mapping[str, Any]) -> tuple[float, ...] | None:
    """Higher is better: the share resolved, then the reward; or else a lower loss."""
    if "graded" not in score:
        return (-score["loss"],) if "loss" in score else None
    return (score["score"], score["reward"]) if score["graded"] else None


def summarise(episodes: Sequence[LogRecord]) -> dict[str, Any]:
    final, tasks = latest(episodes), list(tally(episodes).values())
    faults = Counter(row["fault"] for row in final if row["fault"])
    most = max((task.graded for task in tasks), default=0)
    return {
        **figures_of(tasks),
        **score_episodes(episodes),
        "faults_by_stage": dict(faults),
        "pass_at": {
            str(k): fmean(pass_at(k, t.graded, t.resolved) for t in tasks if t.graded >= k)
            for k in sorted({*_PASS_AT, most})
            if 0 < k <= most
        },
        "within_attempts": _within_attempts([row for row in final if not row["fault"]]),
        "by_repo": _by(tasks, lambda task: task.repo),
        "by_bug_kind": _by(tasks, lambda task: task.bug_kind),
        "reasons": dict(Counter(row["reason"] for row in final if row["reason"]).most_common()),
        "causes": dict(Counter(row["cause"] for row in final if row.get("cause")).most_common()),
        "ended": dict(Counter(row["ended"] for row in final).most_common()),
        "prompt_tokens": sum(row["prompt_tokens"] for row in episodes),
        "sampled_tokens": sum(row["sampled_tokens"] for row in episodes),
        "episode_seconds": round(sum(row["seconds"] for row in episodes), 1),
    }


def _within_attempts(rows: Sequence[LogRecord]) -> dict[str, float]:
    """The share that was resolved after so many candidates, where they were counted."""
    needed = [row["attempts"] for row in rows if row["reason"] == "resolved" and "attempts" in row]
    most = max((row.get("attempts", 0) for row in rows), default=0)
    steps = sorted(k for k in {*_PASS_AT, most} if 0 < k <= most)
    return {str(k): sum(count <= k for count in needed) / len(rows) for k in steps}


def figures_of(tasks: Sequence[Tally]) -> dict[str, Any]:
    graded = sum(task.graded for task in tasks)
    scores, clusters = [task.score for task in tasks], [task.cluster for task in tasks]
    estimate = rate(scores, clusters, graded) if tasks else None
    return {
        "tasks": len(tasks),
        "resolved": sum(task.resolved for task in tasks),
        "graded": graded,
        "score": estimate.value if estimate else None,
        "interval": [estimate.low, estimate.high] if estimate else None,
    }


def _by(tasks: Iterable[Tally], key: Callable[[Tally], str]) -> dict[str, dict[str, Any]]:
    groups = defaultdict(list)
    for task in tasks:
        groups[key(task)].append(task)
    return {name: figures_of(groups[name]) for name in sorted(groups) if name}
