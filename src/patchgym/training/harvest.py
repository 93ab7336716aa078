"""The episodes of a run or an evaluation as data: successes for SFT, groups as preference pairs."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from patchgym.errors import InputError
from patchgym.evaluation.summary import latest
from patchgym.files import replace_file, writing
from patchgym.records import Message, Outcome
from patchgym.runs.folder import LogRecord, RunFolder
from patchgym.tasks.store import TaskFile

_Row = dict[str, Any]


def harvest(run: Path, out: Path, *, pairs: bool = False, held_out: bool = False) -> int:
    """Only episodes with a trusted finish. Held-out tasks stay unseen unless they are asked for."""
    folder = RunFolder(run)
    if os.path.lexists(out):
        raise InputError(f"{out} exists; remove it, or name another file")
    tasks = {entry.id: entry for entry in TaskFile(folder.tasks_path).entries}
    played = latest(folder.episodes()) if folder.kind == "eval" else folder.episodes()
    played = [row for row in played if not (row.get("refused") or row["fault"])]
    write = _pairs if pairs else _successes
    rows = write(row for row in played if held_out or tasks[row["task_id"]].split == "train")
    # With these, `gate` knows which functions a model has met, through the rows or their author.
    author = {"source_model": _author(folder)}
    rows = (row | {"task_cluster": tasks[row["task_id"]].cluster} | author for row in rows)
    lines = dict.fromkeys(json.dumps(row) + "\n" for row in rows)  # equal episodes count once
    if not lines:
        wanted = "group with unequal rewards" if pairs else "successful episode of the model's own"
        if any(write(played)):
            raise InputError(
                f"{run} has no {wanted} on a training task, only on held-out ones. Evaluate with "
                "--split train; or add --held-out, and never score the model on those tasks"
            )
        remedy = ". Evaluate with --samples 4 or more" * (pairs and folder.kind == "eval")
        raise InputError(f"{run} has no {wanted}, so there is nothing to write{remedy}")
    out.parent.mkdir(parents=True, exist_ok=True)
    with writing(out, "Make room, or name another file"):
        replace_file(out, "".join(lines).encode())
    return len(lines)


def _author(folder: RunFolder) -> str:
    """A model of this machine by its whole path, and any other by its name."""
    name = folder.events("started")[0]["model"] if folder.kind == "eval" else folder.path
    return str(Path(name).resolve() if Path(name).is_dir() else name)


def _successes(played: Iterable[LogRecord]) -> Iterator[_Row]:
    for row in played:
        if row["reason"] == "resolved":
            outcome = Outcome.model_validate(row["outcome"])
            for messages in _lessons(outcome):
                yield {"messages": messages, **_context(outcome)}


def _lessons(outcome: Outcome) -> list[list[Message]]:
    """Its conversations, in which a try that failed is shown but not trained on."""
    episode, calls = outcome.episode, list(outcome.episode.calls)
    if not _is_own_work(outcome):
        return []
    for at, passed in {tried.call: tried.passed for tried in episode.tries}.items():
        if at is not None and not passed:
            *asked, reply = calls[at].turn
            calls[at] = calls[at].model_copy(update={"turn": (*asked, reply | {"weight": 0})})
    conversations = episode.model_copy(update={"calls": tuple(calls)}).conversations()
    return conversations[-1:] if outcome.attempts else conversations  # the earlier ones failed


def _pairs(played: Iterable[LogRecord]) -> Iterator[_Row]:
    groups: dict[object, list[LogRecord]] = defaultdict(list)
    for row in played:
        if row["calls"]:
            groups[row.get("step"), row.get("stage"), row["id"].rpartition(".")[0]].append(row)
    for group in groups.values():
        ranked = sorted(group, key=lambda row: (row["reward"], row["id"]))
        # The best against the worst, the second best against the second worst, and so on.
        for low, high in zip(ranked, reversed(ranked), strict=True):
            if low["reward"] >= high["reward"]:
                break
            better, worse = (Outcome.model_validate(row["outcome"]) for row in (high, low))
            if _is_own_work(better):
                yield from _pair(better, worse)


def _pair(better: Outcome, worse: Outcome) -> Iterator[_Row]:
    chosen = better.episode.conversations()[-1 if better.attempts else 0]
    rejected = worse.episode.conversations()[0]
    prompt = _opening(chosen)
    if prompt == _opening(rejected) and chosen != rejected:
        answers = {"chosen": chosen[len(prompt) :], "rejected": rejected[len(prompt) :]}
        yield {"prompt": prompt, **answers, **_context(better)}


def _is_own_work(outcome: Outcome) -> bool:
    """An agent may pass with an edit that no reply holds, such as one that the model ranked."""
    tries = outcome.episode.tries
    return bool(outcome.episode.calls) and not any(each.passed and each.source for each in tries)


def _opening(messages: list[Message]) -> list[Message]:
    return messages[: [message["role"] for message in messages].index("assistant")]


def _context(outcome: Outcome) -> _Row:
    tools = outcome.episode.calls[0].tools
    return {"task_id": outcome.episode.task_id} | ({"tools": tools} if tools else {})
