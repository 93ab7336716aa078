"""A run's episodes as data: its successes for SFT, its groups as preference pairs."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchgym.errors import InputError
from patchgym.files import replace_file, writing
from patchgym.records import Message, Outcome
from patchgym.runs.folder import RunFolder
from patchgym.tasks.store import TaskFile


def harvest(run: Path, out: Path, *, pairs: bool = False) -> int:
    """Only training episodes with a trusted finish: held-out tasks must stay unseen."""
    folder = RunFolder(run)
    if os.path.lexists(out):
        raise InputError(f"{out} exists; remove it, or name another file")
    outcomes = {
        row["id"]: Outcome.model_validate(row["outcome"])
        for row in folder.episodes()
        if row.get("phase") == "train" and not row.get("refused")
    }
    rows = _pairs(folder, outcomes) if pairs else _successes(outcomes)
    # With these, `gate` knows which functions a model has met through the rows.
    clusters = {entry.id: entry.cluster for entry in TaskFile(folder.tasks_path).entries}
    rows = (row | {"task_cluster": clusters.get(row["task_id"])} for row in rows)
    lines = dict.fromkeys(json.dumps(row) + "\n" for row in rows)  # equal episodes count once
    if not lines:
        wanted = "group with unequal rewards" if pairs else "successful training episode"
        raise InputError(f"{run} has no {wanted}, so there is nothing to write")
    out.parent.mkdir(parents=True, exist_ok=True)
    with writing(out, "Make room, or name another file"):
        replace_file(out, "".join(lines).encode())
    return len(lines)


def _successes(outcomes: dict[str, Outcome]) -> Iterator[dict[str, Any]]:
    for outcome in outcomes.values():
        if outcome.grade and outcome.grade.resolved:
            for messages in outcome.episode.conversations():
                yield {"messages": messages, **_context(outcome)}


def _pairs(folder: RunFolder, outcomes: dict[str, Outcome]) -> Iterator[dict[str, Any]]:
    for group in (group for step in folder.events("step") for group in step.get("groups", ())):
        scored = zip(group["rewards"], group["episodes"], strict=True)
        ranked = sorted((reward, name) for reward, name in scored if reward is not None)
        # The best against the worst, the second best against the second worst, and so on.
        for (low, worse), (high, better) in zip(ranked, reversed(ranked), strict=True):
            if low >= high:
                break
            chosen, rejected = (
                outcomes[name].episode.conversations()[0] for name in (better, worse)
            )
            prompt = _opening(chosen)
            if prompt == _opening(rejected) and chosen != rejected:
                answers = {"chosen": chosen[len(prompt) :], "rejected": rejected[len(prompt) :]}
                yield {"prompt": prompt, **answers, **_context(outcomes[better])}


def _opening(messages: list[Message]) -> list[Message]:
    return messages[: [message["role"] for message in messages].index("assistant")]


def _context(outcome: Outcome) -> dict[str, Any]:
    tools = outcome.episode.calls[0].tools
    return {"task_id": outcome.episode.task_id} | ({"tools": tools} if tools else {})
