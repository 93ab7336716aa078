"""Finds the tests that fail before a fix and pass after it, twice over."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from patchgym.grading.repair import RepairGrader
from patchgym.languages.python.inside.referee import ENDLESS
from patchgym.languages.runs import Observation
from patchgym.records import Submission, Task
from patchgym.tasks.mining.reasons import Skip
from patchgym.tasks.suite import limits_after
from patchgym.tasks.workbench import Workbench

FIRST_RUN_LIMITS = {"cpu_s": 600.0, "timeout_s": 1800.0}
TEST_CPU_S = (
    30.0  # or a stretch of history with an endless loop takes the whole limit at each commit
)
GRADINGS = 3


@dataclass(frozen=True)
class Validated:
    task: Task
    failures: dict[str, str]
    """Of the tests that must come to pass."""
    again: dict[str, str]
    """The same, in the second run."""


async def validate(task: Task, files: Sequence[str], bench: Workbench) -> Validated | Skip:
    """Runs the tests of `files`, or all if those hold none. A test that varies is not required."""
    observe = partial(RepairGrader().observe, fresh=partial(bench.fresh, task))
    task = _planned(task, **FIRST_RUN_LIMITS)
    fixed = partial(observe, task, task.fix, test_cpu_s=TEST_CPU_S)
    after = await fixed(files=files)
    if files and after.ended == "finished" and not after.statuses and not after.broken:
        after = await fixed(files=(files := ()))
    passing = after.with_status("passed")
    if after.timed_out or not passing:
        return Skip("fails_after", _trouble(after))
    if endless := [test for test, failure in after.failures.items() if ENDLESS in failure]:
        return Skip("endless", f"with the fix, {endless[0]} computes for over {TEST_CPU_S:g} s")

    task = _planned(task, **limits_after(after))
    first = await observe(task, b"", files=files)
    if first.timed_out:
        return Skip("endless", "before the fix, the tests run out of time")
    if not (failing := _failing(first, passing)):
        # If new tests fail with the fix too, the environment is the likely cause.
        if after.broken or after.with_status("failed", "error"):
            return Skip("fails_after", _trouble(after))
        return Skip("passes_before")
    passing &= first.with_status("passed")

    second = await observe(task, b"", only=sorted(failing))
    if second.timed_out:
        return Skip("flaky", "before the fix, the tests ran out of time once")
    failing = _failing(second, failing)

    for _ in range(GRADINGS):
        if not failing:
            return Skip("flaky", "no test both fails twice before the fix and passes twice after")
        task = _planned(
            task, fail_to_pass=tuple(sorted(failing)), pass_to_pass=tuple(sorted(passing))
        )
        grade = await bench.grade(task, Submission(patch=task.fix))
        if grade.resolved:
            return Validated(task, _failures(first, failing), _failures(second, failing))
        varying = {test for test, got in grade.tests.items() if got not in ("passed", "not_run")}
        if grade.reason != "tests_failed" or not varying:
            break
        failing, passing = failing - varying, passing - varying
    return Skip("fix_not_paid", f"{grade.reason}: {grade.detail}")


def _planned(task: Task, **fields: object) -> Task:
    return task.model_copy(update={"tests": task.tests.model_copy(update=fields)})


def _failing(run: Observation, among: set[str]) -> set[str]:
    """A test that is absent fails too, if something did not load or compile."""
    failing = run.with_status("failed", "error")
    if run.broken or not run.statuses or run.ended == "crashed":
        failing |= among - (run.statuses.keys() - run.with_status("not_run"))
    return failing & among


def _failures(run: Observation, failing: set[str]) -> dict[str, str]:
    def unloaded(test: str) -> str:
        causes = [cause for place, cause in run.broken.items() if test.startswith(place)]
        return next(iter([*causes, *run.broken.values()]), "")

    return {test: run.failures.get(test) or unloaded(test) for test in failing}


def _trouble(run: Observation) -> str:
    if run.timed_out:
        return "the tests run out of time"
    causes = (f"{place}: {cause}" for place, cause in (run.broken | run.failures).items())
    return next(causes, run.log or "no test ran")
