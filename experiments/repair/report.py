"""Tables in Markdown, from evaluations and the gate."""

import re
from collections.abc import Sequence
from pathlib import Path

from patchgym import Outcome
from patchgym.evaluation.gate import gate_pair
from patchgym.evaluation.summary import figures_of, latest, tally
from patchgym.runs.folder import RunFolder
from patchgym.tasks.store import TaskFile

BASELINES = ("search", "untrained")


def report(folder: Path) -> str:
    runs = {name: RunFolder(folder / name) for name in (*BASELINES, "trained")}
    rows = [(folder.name, *runs, *(f"gate against {name}" for name in BASELINES))]
    for within in (1, 4, 16):
        if within <= runs["trained"].recipe["attempts"]:
            scores = (score(folder / name, within) for name in runs)
            verdicts = (verdict(folder / name, folder / "trained", within) for name in BASELINES)
            rows.append((f"within {within}", *scores, *verdicts))
    rows.append(("the gold patch", *map(_gold, runs.values()), "", ""))
    return table(rows)


def table(rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:], ""])


def score(evaluation: Path, within: int) -> str:
    episodes = RunFolder(evaluation).episodes(outcomes=False)
    figures = figures_of(list(tally(episodes, within).values()))
    low, high = figures["interval"]
    return f"{figures['score']:.1%} ({low * 100:.0f} to {high * 100:.0f})"


def verdict(base: Path, new: Path, within: int) -> str:
    gate = gate_pair(base, new, within)
    if "reasons" in gate:
        return "; ".join(gate["reasons"])
    low, high = gate["interval"]
    return f"{gate['verdict']}, {gate['effect'] * 100:+.1f} ({low * 100:+.1f} to {high * 100:+.1f})"


def _gold(run: RunFolder) -> str:
    """The agent runs the tests that grade it, so a pass may be luck. This cannot be."""
    tasks = TaskFile(run.tasks_path)
    passed = [row for row in latest(run.episodes()) if row["reason"] == "resolved"]
    patches = {row["task_id"]: Outcome.model_validate(row["outcome"]).submission for row in passed}
    same = sum(_lines(own.patch) == _lines(tasks.get(at).fix) for at, own in patches.items() if own)
    return f"{same} of {len(passed)}"


def _lines(patch: bytes) -> list[bytes]:
    """Those that it removes and adds, but for blank ones."""
    return sorted(re.findall(rb"(?m)^(?!--- |\+\+\+ )[-+].*\S", patch))
