"""The files that an evaluation ends with: its summary, its patches, and its mixed tasks."""

import json
from itertools import pairwise
from typing import Any

from patchgym.evaluation.summary import latest, summarise, tally
from patchgym.files import replace_file, writing
from patchgym.records import Submission
from patchgym.runs.folder import LogRecord, file_digests
from patchgym.runs.writer import RunWriter
from patchgym.tasks.store import TaskFile, write_tasks


def write_reports(run: RunWriter, tasks: TaskFile) -> dict[str, Any]:
    started, episodes = run.events("started")[0], run.episodes(outcomes=False)
    mixed = [name for name, task in tally(episodes).items() if len(set(task.rewards)) > 1]
    summary = {
        **{key: started[key] for key in ("model", "agent", "hint")},
        "samples": run.recipe["samples"],
        "attempts": run.recipe.get("attempts"),
        **summarise(episodes),
        "seconds": _seconds(run.events(), episodes),
        "mixed_tasks": len(mixed),
        "last_fault": _last_fault(run, episodes),
    }
    paths = [run.path / name for name in ("summary.json", "predictions.jsonl", "mixed.jsonl")]
    with writing(run.path):
        replace_file(paths[0], (json.dumps(summary, indent=2) + "\n").encode())
        replace_file(paths[1], _predictions(run, tasks, episodes, started["model"]))
        write_tasks(paths[2], map(tasks.get, mixed), {"mixed_for": started["model"]})
    run.event("finished", files=file_digests(run.path, paths))
    return summary


def _predictions(run: RunWriter, tasks: TaskFile, episodes: list[LogRecord], model: str) -> bytes:
    """SWE-bench's format holds one patch a task: the first graded sample's, never the best."""
    repairs = {entry.id for entry in tasks.entries if entry.kind == "repair"}
    first = {
        row["task_id"]: row["n"]
        for row in sorted(latest(episodes), key=lambda row: -row["sample"])
        if row["task_id"] in repairs and not row["fault"]
    }
    lines = []
    for row in run.history("episodes"):
        if first.get(row["task_id"]) == row["n"]:
            patch = Submission.model_validate(row["outcome"]["submission"]).patch
            prediction = {
                "instance_id": row["task_id"],
                "model_name_or_path": model,
                "model_patch": patch.decode(errors="surrogateescape"),
            }
            lines.append(json.dumps(prediction) + "\n")
    return "".join(sorted(lines)).encode()


def _seconds(events: list[LogRecord], episodes: list[LogRecord]) -> float:
    """Time on the clock, without the pause before each resume."""
    rows = sorted([*events, *episodes], key=lambda row: row["time"])
    spans = pairwise(rows)
    return round(sum(b["time"] - a["time"] for a, b in spans if b.get("kind") != "resumed"), 1)


def _last_fault(run: RunWriter, episodes: list[LogRecord]) -> str | None:
    last = max((row["n"] for row in latest(episodes) if row["fault"]), default=None)
    rows = (row for row in run.history("episodes") if row["n"] == last)
    return "{stage}: {cause}".format(**next(rows)["outcome"]["fault"]) if last else None
