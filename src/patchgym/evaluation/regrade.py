"""Grades a sample of a run's stored patches again."""

import math
import random
from itertools import chain, zip_longest
from typing import Any

from patchgym import plugins
from patchgym.agents.attempts import UNTESTED
from patchgym.concurrency import map_bounded
from patchgym.environments.cache import REFUSAL
from patchgym.errors import InputError
from patchgym.evaluation.verify import Problem
from patchgym.overrides import Overrides, apply_overrides
from patchgym.records import Grade, Submission
from patchgym.runs.folder import LogRecord, RunFolder
from patchgym.tasks.store import TaskFile
from patchgym.tasks.workbench import open_bench

_AT_ONCE = 2


async def regrade(
    run: RunFolder, count: int, overrides: Overrides = None
) -> tuple[int, list[Problem]]:
    """How many patches were graded again, and each one whose grade came out differently."""
    settings = _settings(run, overrides)
    tasks = TaskFile(run.tasks_path) if run.tasks_path.exists() else None
    # A flag's secret is never stored, and a prompt's reward function is the user's own code.
    repairs = {entry.id for entry in tasks.entries if entry.kind == "repair"} if tasks else ()
    rows = [r for r in run.episodes(outcomes=False) if r["task_id"] in repairs and not r["fault"]]
    rows = [row for row in rows if row["reason"] not in UNTESTED]
    if tasks is None or not rows:
        raise InputError(f"{run.path} holds no graded patch; leave out --regrade")
    chosen = _sample(rows, count)
    rows = [row for row in run.history("episodes") if row["n"] in chosen]

    unbuilt = (
        "these tasks' environment is not built here, and building runs its code outside any "
        f"sandbox. If you trust the run, first run: patchgym tasks prepare {run.tasks_path}"
    )
    async with open_bench(settings) as bench:

        async def check(row: LogRecord) -> Problem | None:
            REFUSAL.set(unbuilt)  # for this worker's context only
            submission = Submission.model_validate(row["outcome"]["submission"] or {})
            grade = await bench.grade(tasks.get(row["task_id"]), submission)
            stored = Grade.model_validate(row["outcome"]["grade"])
            same = math.isclose(grade.reward + stored.shaping, stored.reward, abs_tol=1e-12)
            if same and grade.resolved == stored.resolved:
                return None
            cause = f"stored as {row['reward']:g} ({row['reason']}), and now graded"
            return Problem("episodes.jsonl", row["n"], f"{cause} {grade.reward:g} ({grade.reason})")

        problems = await map_bounded(check, rows, _AT_ONCE)
    return len(rows), [problem for problem in problems if problem]


def _settings(run: RunFolder, overrides: Overrides) -> dict[str, Any]:
    """Of the run's settings, only a built-in grader is taken: its sandbox could be the host."""
    stored = run.recipe.get("grader")
    named = apply_overrides({}, overrides).get("grader")
    if stored and isinstance(named, dict) and "name" in named:
        if str(named["name"]).lower() != str(stored.get("name")).lower():
            stored = None  # another grader has other options
    elif stored:
        name = str(stored.get("name"))
        if name.lower() not in plugins.BUILT_IN["grader"]:
            raise InputError(
                f"{run.path} was graded by the plugin {name!r}, and a run folder may not load "
                f"code. If you trust it, add --set grader.name={name}; or grade with "
                "--set grader.name=tests"
            )
    return apply_overrides({"grader": stored} if stored else {}, overrides)


def _sample(rows: list[LogRecord], count: int) -> set[int]:
    """Successes and failures in turn, however rare either is. Unseeded, so not foreseeable."""
    random.shuffle(rows)
    paid = [row["n"] for row in rows if row["reward"]]
    unpaid = [row["n"] for row in rows if not row["reward"]]
    return set([n for n in chain(*zip_longest(paid, unpaid)) if n is not None][:count])
