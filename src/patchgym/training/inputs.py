"""The tasks of a run: its tasks file, or its data written as one."""

import logging
from pathlib import Path

from patchgym.chat.template import Chat
from patchgym.config.recipe import Recipe
from patchgym.data.tasks import source_digest
from patchgym.errors import InputError
from patchgym.runs.folder import RunFolder
from patchgym.tasks.kept import is_partial
from patchgym.tasks.selection import Selection, only_for_sft
from patchgym.tasks.store import TaskFile
from patchgym.training.rows import describe_rows, write_rows
from patchgym.training.task_samplers.mixture import join_sources

log = logging.getLogger(__name__)


def open_tasks(recipe: Recipe, chat: Chat, scratch: Path) -> TaskFile:
    if recipe.mix:
        return _mixed_tasks(recipe, chat, scratch)
    path = recipe.tasks.path
    tasks = TaskFile(path) if path else write_rows(recipe, chat, scratch / "tasks.jsonl")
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


def _mixed_tasks(recipe: Recipe, chat: Chat, scratch: Path) -> TaskFile:
    sources = {}
    for name, own in recipe.sources.items():
        tasks = open_tasks(own, chat, scratch / name)
        if own.data.source:
            log.info("%-10s %s\n%s", "source", name, describe_rows(own, chat, tasks))
        sources[name] = own.tasks.of(tasks, "all", examples=True)
    return join_sources(sources, scratch / "tasks.jsonl")


def check_validation(recipe: Recipe, tasks: TaskFile) -> None:
    """To choose a step by its score is tuning, so it may not see the test split."""
    if recipe.eval.keep_best or recipe.eval.patience:
        scored = recipe.held_out_tasks(tasks)
        if {scored.entries[at].split for at in scored.positions} != {"validation"}:
            raise InputError(
                "eval.keep_best and eval.patience choose by the validation split, and the run "
                "scores another, or none. Make the tasks with one, or set data.eval_fraction"
            )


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


def stored_tasks(recipe: Recipe, folder: RunFolder | None) -> TaskFile | None:
    """The run's own copy, if that serves a resume."""
    if recipe.mix or not (folder and folder.tasks_path.exists()):
        return None
    if recipe.tasks.path:
        if Path(recipe.tasks.path).exists():
            return None
        if is_partial(folder):
            raise InputError(
                f"cannot resume {folder.path}: it keeps only the tasks that it has drawn, and "
                f"{recipe.tasks.path} is gone. Set tasks.path to where that file is now"
            )
        return TaskFile(folder.tasks_path)
    tasks = TaskFile(folder.tasks_path)
    if "source_digest" not in tasks.manifest:
        log.warning(
            "%s began under a release that read data otherwise, so it goes on with its own copy "
            "of the rows, whatever %s holds now",
            *(folder.path, recipe.data.source),
        )
        return tasks
    digest = tasks.manifest["source_digest"]
    return tasks if digest and digest == source_digest(recipe.data) else None
