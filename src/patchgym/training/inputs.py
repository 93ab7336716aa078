"""The tasks of a run: its tasks file, or its data written as one."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchgym.chat.template import Chat
from patchgym.config.recipe import Recipe
from patchgym.data.columns import Takes
from patchgym.data.tasks import read_tasks
from patchgym.errors import InputError
from patchgym.records import Task
from patchgym.rewards.scoring import check_columns
from patchgym.stopping import stop_if_signalled
from patchgym.tasks.selection import Selection, only_for_sft
from patchgym.tasks.store import TaskFile, write_tasks
from patchgym.training.batches import example_of

log = logging.getLogger(__name__)

_REPORT_EVERY_S = 5.0

_Rows = Iterator[tuple[str, Task]]


def open_tasks(recipe: Recipe, chat: Chat, scratch: Path) -> TaskFile:
    tasks = TaskFile(recipe.tasks.path) if recipe.tasks.path else _from_data(recipe, chat, scratch)
    source = recipe.tasks.path or recipe.data.source
    _check_examples(recipe, tasks)
    for split in ("train", recipe.eval.split):
        if split and not Selection.of(tasks, split, examples=True):
            present = ", ".join(sorted({entry.split for entry in tasks.entries})) or "none"
            raise InputError(
                f"{source} has nothing in the split {split!r} (it has: {present}). "
                "Use more tasks, or other shares for the splits"
            )
    return tasks


def _check_examples(recipe: Recipe, tasks: TaskFile) -> None:
    examples = [entry for entry in tasks.entries if entry.kind == "unvalidated"]
    if not examples:
        return
    if recipe.is_rl and not recipe.training_tasks(tasks):
        raise only_for_sft(f"{tasks.path} has only unvalidated examples to train on")
    if recipe.is_rl and not recipe.warm_start.steps:
        raise only_for_sft(f"{tasks.path} holds unvalidated examples, but warm_start.steps is 0")
    if (split := recipe.eval.split) and not Selection.of(tasks, split):
        raise only_for_sft(f"eval.split: {tasks.path} has no task with tests in {split!r}")
    scored = (each for each in tasks.entries if each.kind != "unvalidated")
    held_out = {each.cluster for each in scored if each.split != "train"}
    for example in examples:
        if example.split == "train" and example.cluster in held_out:
            raise InputError(
                f"{tasks.path}: the example {example.id} is in the function of a held-out task; "
                "make the examples again, and name the tasks with --held-out"
            )


def _from_data(recipe: Recipe, chat: Chat, scratch: Path) -> TaskFile:
    path, source = scratch / "tasks.jsonl", recipe.data.source
    dropped: Counter[str] = Counter()
    origins: set[str] = set()

    def manifest() -> dict[str, Any]:
        return {"source": source, "dropped": dict(dropped), "source_tasks": sorted(origins)}

    rows = _with_progress(read_tasks(recipe.data, recipe.build_algorithm().takes, origins), source)
    kept = write_tasks(path, _usable(rows, recipe, chat, dropped), manifest)
    counts = "; ".join(f"{count} {reason}" for reason, count in dropped.items())
    if not dropped and not kept:
        raise InputError(f"{source} has no rows")
    if not kept:
        raise InputError(f"{source} has no usable row: {counts}. Raise max_length, or mend them")
    if dropped:
        total = dropped.total()
        log.warning("%s: dropped %d of %d rows: %s", source, total, total + kept, counts)
    return TaskFile(path)


def _with_progress(rows: _Rows, source: str | None) -> _Rows:
    reported = time.monotonic()
    for count, row in enumerate(rows, 1):
        stop_if_signalled()
        if time.monotonic() - reported >= _REPORT_EVERY_S:
            log.info("reading %s: %s rows so far", source, f"{count:,}")
            reported = time.monotonic()
        yield row


def _usable(rows: _Rows, recipe: Recipe, chat: Chat, dropped: Counter[str]) -> Iterator[Task]:
    checked, takes = set(), recipe.build_algorithm().takes
    for place, task in rows:
        try:
            reason = _unusable(task, takes, recipe, chat)
            if (names := tuple(task.columns)) not in checked:
                check_columns(recipe.rewards, task)
                checked.add(names)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if reason:
            dropped[reason] += 1
        else:
            yield task


def _unusable(task: Task, takes: Takes, recipe: Recipe, chat: Chat) -> str | None:
    limit = recipe.data.max_length
    if takes == "rollouts":
        limit = min(limit, recipe.budgets.context)
        fits = len(chat.render(task.messages)) < limit
        return None if fits else f"with a prompt of {limit} tokens or more"
    sides = example_of(task, takes, chat, limit)
    if takes == "completions":
        return None if sides else f"with no assistant token within the first {limit}"
    if not sides:
        return f"with an answer that is missing or ends beyond {limit} tokens"
    return "with two equal answers" if sides[0] == sides[1] else None
