"""Finds a patch for a checkout, just as `eval --attempts` does for a task, and applies it."""

import asyncio
import logging
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from patchgym.agents.attempts import Attempts
from patchgym.agents.repair.checkout import Diagnoses
from patchgym.agents.repair.localisation import Suspect
from patchgym.errors import FaultError, InputError
from patchgym.evaluation.scoring import play_attempts
from patchgym.evaluation.settings import BaselineSettings
from patchgym.evaluation.subjects import check_model, open_subject
from patchgym.fixing.failures import Failures, Request, find_failures, observe
from patchgym.languages.registry import language_of
from patchgym.patches import Changes, apply_patch, make_patch, parse_patch, touched_paths
from patchgym.progress import reporting
from patchgym.records import Outcome, Task
from patchgym.rollout.actors import Job
from patchgym.rollout.runner import Runner
from patchgym.rollout.setup import open_runner
from patchgym.tasks.workbench import Workbench

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fix:
    verdict: Literal["fixed", "no_failure", "flaky", "not_found", "out_of_time"]
    failures: Failures
    attempts: int = 0
    changes: Changes = field(default_factory=dict)
    suspects: Sequence[Suspect] = ()

    def patch(self, prefix: str = "") -> bytes:
        before = _read(self.failures.root, list(self.changes))
        return b"".join(make_patch(prefix + at, before[at], self.changes[at]) for at in before)


async def find_fix(request: Request, settings: BaselineSettings) -> Fix:
    check_model(settings)
    attempts = Attempts(settings.attempts or 1)
    async with open_runner(settings) as runner:
        failures = await find_failures(request, runner.bench)
        task = failures.task.model_copy(update={"hint": settings.hint or "none"})
        if not task.tests.fail_to_pass:
            return Fix("flaky" if failures.flaky else "no_failure", failures)
        counts = len(task.tests.fail_to_pass), len(task.tests.pass_to_pass)
        log.info("tests: %d failing, %d passing; the agent is %s", *counts, settings.agent.name)
        outcome = await _play(runner, settings, task, attempts, request.time_s)
        if outcome and outcome.fault:
            raise FaultError(outcome.fault.stage, outcome.fault.cause)
        is_resolved = outcome and outcome.grade and outcome.grade.resolved
        patch = outcome.submission.patch if is_resolved and outcome and outcome.submission else b""
        if flaky := await _flaky(task, runner.bench):
            return Fix("flaky", replace(failures, flaky=flaky), len(attempts.tested))
        if patch:
            files = parse_patch(patch)
            changes = apply_patch(files, _read(failures.root, sorted(touched_paths(files))))
            return Fix("fixed", failures, len(attempts.tested), changes)
        async with runner.staged(task) as (staged, sandbox):
            diagnosis = await getattr(runner.agent, "diagnoses", Diagnoses()).of(staged, sandbox)
    verdict: Literal["not_found", "out_of_time"] = "not_found" if outcome else "out_of_time"
    return Fix(verdict, failures, len(attempts.tested), suspects=diagnosis.suspects)


async def _play(
    runner: Runner, settings: BaselineSettings, task: Task, attempts: Attempts, time_s: float
) -> Outcome | None:
    """None if the time ran out."""
    job = Job(task, "fix", 0, settings.seed)
    async with open_subject(settings) as (actor, _):
        with (
            suppress(TimeoutError),
            reporting(lambda: f"{len(attempts.tested)} of at most {attempts.limit} patches tested"),
        ):
            async with asyncio.timeout(time_s):
                return await play_attempts(runner, actor, job, attempts)
    return None


async def _flaky(task: Task, bench: Workbench) -> list[str]:
    """Among many candidates, some would pass a flaky test by luck. So it must fail again."""
    targets = task.tests.fail_to_pass
    again = partial(observe, task, bench, test_cpu_s=(task.tests.cpu_s or 0) / 3)
    with reporting("checking that the failures repeat"):
        runs = [*await asyncio.gather(again(only=targets), again(only=targets))]
        if any(run.statuses.get(test) == "passed" for run in runs for test in targets):
            runs += [await again(only=[*targets, *task.tests.pass_to_pass])]
    # One that passes alone each time, and fails among the others, only depends on their order.
    passes = {test: [run.statuses.get(test) == "passed" for run in runs] for test in targets}
    return [test for test, got in passes.items() if any(got) and got != [True, True, False]]


def apply_fix(fix: Fix, folder: Path) -> None:
    """Only to the very code that was tested."""
    root, language = fix.failures.root, language_of(fix.failures.task)
    files = (path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
    paths = sorted({*fix.changes, *filter(language.is_code, files)})
    then, now = _read(root, paths), _read(folder, paths)
    if changed := [path for path in paths if then[path] != now[path]]:
        raise InputError(
            f"{folder / changed[0]} has changed since the tests ran, so the patch is not applied. "
            "Run fix again, or apply it yourself with git apply"
        )
    for path, data in fix.changes.items():
        if data is None:
            (folder / path).unlink()
        else:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
        # Python takes bytecode for current if the size and the second of the edit are the same.
        for compiled in (folder / path).parent.glob(f"__pycache__/{Path(path).stem}.*.pyc"):
            compiled.unlink()


def repository_prefix(folder: Path) -> str:
    """`git apply` reads paths from the repository's top, and skips others without a word."""
    command = ["git", "-C", str(folder), "rev-parse", "--show-prefix"]
    found = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape")
    return found.stdout.removesuffix("\n")


def _read(root: Path, paths: Sequence[str]) -> Changes:
    return {at: (root / at).read_bytes() if (root / at).is_file() else None for at in paths}
