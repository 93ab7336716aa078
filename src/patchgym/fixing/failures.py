"""Runs a checkout's tests, and makes a task of those that fail."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from patchgym.concurrency import map_bounded
from patchgym.environments.sources import fetch_source, source_name
from patchgym.environments.tools import in_thread
from patchgym.errors import InputError
from patchgym.grading.repair import RepairGrader
from patchgym.languages.python.inside.ids import PASSES
from patchgym.languages.python.inside.referee import ENDLESS
from patchgym.languages.python.requirements import checked
from patchgym.languages.registry import recognise, refuse_python_settings
from patchgym.languages.runs import Observation, matching
from patchgym.progress import reporting
from patchgym.records import Environment, Task
from patchgym.tasks.suite import limits_after
from patchgym.tasks.workbench import Workbench

log = logging.getLogger(__name__)

_STATED = 3  # failures in the statement


@dataclass(frozen=True)
class Request:
    folder: Path
    tests: Sequence[str] = ()
    """Patterns of the tests to make pass. By default, all that fail."""
    leave_out: Sequence[str] = ()
    python: str | None = None
    requirements: Sequence[str] | None = None
    test_cpu_s: float = 20.0
    time_s: float = 600.0


@dataclass(frozen=True)
class Failures:
    task: Task
    """It may have no failing test."""
    root: Path
    """A copy of the files as they were found."""
    flaky: Sequence[str]
    unchosen: int
    """How many other tests fail."""


async def find_failures(request: Request, bench: Workbench) -> Failures:
    """The suite runs twice. A test is required only if it ends alike both times."""
    task, root = await _project(request)
    await bench.prepare(task)
    run = partial(observe, task, bench, test_cpu_s=request.test_cpu_s)
    with reporting(f"running the tests of {task.repo}"):
        first, second = await map_bounded(lambda _: run(), range(2), 2)
    _check_run(request, first)
    chosen = _chosen(request, first)
    failing = first.with_status("failed", "error") & second.with_status("failed", "error")
    passing = first.with_status(*PASSES) & second.with_status(*PASSES)
    flaky = chosen & (first.failures.keys() | second.failures.keys()) - failing
    failing, unchosen = failing & chosen, len(failing - chosen)
    if first.broken and not (failing or flaky or request.tests):
        raise _cannot_start(request, "some tests cannot be loaded", first)
    for place, cause in first.broken.items():
        log.warning("%s does not load and is left out: %s", place, cause)
    endless = [test for test in first.failures if ENDLESS in first.failures[test]]
    if stopped := sorted(failing.intersection(endless)):
        remedy = "if it is only slow, raise --test-seconds"
        log.warning("%s was stopped as endless, and counts as failing; %s", stopped[0], remedy)
    spent = len(endless) * request.test_cpu_s
    usual = replace(first, cpu_seconds=first.cpu_seconds - spent, seconds=first.seconds - spent)
    lists = {"fail_to_pass": tuple(sorted(failing)), "pass_to_pass": tuple(sorted(passing))}
    plan = task.tests.model_copy(update=lists | limits_after(usual))
    statement = _statement({test: first.failures.get(test, "") for test in sorted(failing)})
    task = task.model_copy(update={"tests": plan, "statement": statement})
    return Failures(task, root, sorted(flaky), unchosen)


async def observe(task: Task, bench: Workbench, **job: Any) -> Observation:
    return await RepairGrader().observe(task, b"", partial(bench.fresh, task), **job)


async def _project(request: Request) -> tuple[Task, Path]:
    if not request.folder.is_dir():
        raise InputError(f"{request.folder} is not a folder; name the root of a project")
    source, tree = await in_thread(fetch_source, str(request.folder.resolve()))
    language, plan = await in_thread(recognise, tree.path, source)
    refuse_python_settings(language, request.python, request.requirements)
    environment = Environment(
        source=source,
        tree_digest=tree.digest,
        language=language,
        python=request.python,
        requirements=request.requirements and tuple(checked(request.requirements)),
        rules=2,
    )
    update = {"visible": True, "leave_out": tuple(request.leave_out), "timeout_s": request.time_s}
    name = source_name(source) or "project"
    task = Task(id=name, repo=name, environment=environment, tests=plan.model_copy(update=update))
    return task, tree.path


def _chosen(request: Request, run: Observation) -> set[str]:
    for flag, patterns in (("--test", request.tests), ("--leave-out", request.leave_out)):
        for pattern in patterns:
            if not any(map(re.compile(matching([pattern])).search, run.statuses)):
                unloaded = "".join(f". {at} does not load: {why}" for at, why in run.broken.items())
                raise InputError(
                    f"{flag} {pattern!r} matches no test of {request.folder}; give whole parts "
                    f"of an id such as {min(run.statuses)}, with * for any text{unloaded}"
                )
    return set(filter(re.compile(matching(request.tests or ["*"])).search, run.statuses))


def _check_run(request: Request, run: Observation) -> None:
    if run.timed_out:
        raise InputError(
            f"the tests of {request.folder} do not end in {request.time_s:g} s; "
            "raise --time-limit, or name the slow ones with --leave-out"
        )
    if run.ended != "finished":
        raise _cannot_start(request, "the test process crashes", run)
    if not set(run.statuses.values()) & {*PASSES, "failed", "error"}:
        raise _cannot_start(request, "no test runs", run)


def _cannot_start(request: Request, what: str, run: Observation) -> InputError:
    causes = "\n".join(f"{place}: {cause}" for place, cause in list(run.broken.items())[:5])
    return InputError(
        f"the test suite of {request.folder} cannot start: {what}.\n{causes or run.log[-600:]}\n"
        "fix needs a test that runs and fails. Mend that first; if a Python package is missing, "
        "declare it in the project or name it with --require"
    )


def _statement(failures: Mapping[str, str]) -> str:
    parts = [f"{test} fails:\n{text}" for test, text in list(failures.items())[:_STATED]]
    more = f"{len(failures) - _STATED} more tests fail. " * (len(failures) > _STATED)
    return "\n\n".join([*parts, f"{more}Repair the source code, and change no test."])
