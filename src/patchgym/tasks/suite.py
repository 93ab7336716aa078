"""A project's test suite: what it does on the clean tree, and whether it catches a bug."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

from patchgym.errors import InputError
from patchgym.grading.paths import SourcePaths
from patchgym.grading.repair import RepairGrader
from patchgym.languages.runs import Observation, files_of
from patchgym.progress import reporting
from patchgym.records import Task, TestPlan
from patchgym.tasks.statement import write_statement
from patchgym.tasks.workbench import Workbench

log = logging.getLogger(__name__)

Dropped = Literal["not caught", "endless", "too destructive", "flaky"]
CLEAN_TIMEOUT_S = 3600.0
SHORTEST_CPU_S = 10.0


@dataclass(frozen=True)
class _Scope:
    """Tests that pass together on the clean tree, and that run, which sets their time limits."""

    tests: set[str]
    clean: Observation

    @property
    def plan(self) -> TestPlan:
        return TestPlan(pass_to_pass=tuple(sorted(self.tests)), **limits_after(self.clean))

    @property
    def leash(self) -> TestPlan:
        """The tighter limits under which a bug is tried."""
        run = self.clean
        return TestPlan(cpu_s=1 + 3 * run.cpu_seconds, timeout_s=30 + 10 * run.seconds)


class Suite:
    def __init__(
        self, clean: Task, root: Path, bench: Workbench, covered: Observation, plain: Observation
    ) -> None:
        self._clean, self._bench, self._covered = clean, bench, covered.covered
        self.passing = _with_status(covered, "passed") & _with_status(plain, "passed")
        self._whole = _Scope(self.passing, plain)
        files = [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]
        paths = SourcePaths(clean.model_copy(update={"tests": self._whole.plan}), files)
        self.source_files = sorted(filter(paths.is_source, self._covered.keys() & files))
        self._scopes: dict[frozenset[str], _Scope] = {}
        self._checking: dict[frozenset[str], asyncio.Lock] = defaultdict(asyncio.Lock)

    @classmethod
    async def of(cls, clean: Task, root: Path, bench: Workbench) -> Self:
        """Run the clean tree's tests twice. Only those that pass both times are ever required."""
        await bench.prepare(clean)
        task = clean.model_copy(update={"tests": TestPlan(timeout_s=CLEAN_TIMEOUT_S)})
        log.info(doing := f"running the tests of {clean.repo}, with coverage")
        with reporting(doing):
            covered = await _observe(task, bench, coverage=True)
        _check_clean_run(clean.repo, covered)
        passed = sorted(_with_status(covered, "passed"))
        log.info(doing := f"running the {len(passed)} passing tests of {clean.repo} again")
        with reporting(doing):
            plain = await _observe(task, bench, only=passed)
        _check_clean_run(clean.repo, plain)
        suite = cls(clean, root, bench, covered, plain)
        if left_out := _with_status(covered, "passed", "failed", "error") - suite.passing:
            log.warning(
                "%d tests of %s fail or vary on the clean tree and are left out, such as %s",
                *(len(left_out), clean.repo, min(left_out)),
            )
        return suite

    def reaching(self, path: str, lines: Iterable[int]) -> set[str]:
        """The passing tests that run any of these lines."""
        tests = {test for line in lines for test in self._covered[path].get(line, ())}
        return tests & self.passing

    async def try_bug(
        self, task: Task, reaching: Collection[str], related: Collection[str] | None
    ) -> Task | Dropped:
        """The finished task, if the same tests fail in two runs and all others pass.

        The first run, which ends most bugs, is of the tests `reaching` the bug alone. With
        `related`, only the files of those tests are required, not the whole suite.
        """
        scope = self._whole if related is None else await self._files_of(related)
        task, required = task.model_copy(update={"tests": scope.leash}), scope.tests
        first = await _observe(task, self._bench, only=sorted(reaching))
        if dropped := _verdict(first, reaching):
            return dropped
        second = await _observe(task, self._bench, only=sorted(required))
        if dropped := _verdict(second, required):
            return dropped
        failing = _failing(second)
        if failing >= required:
            return "too destructive"
        if _failing(first) != failing:  # perhaps only because tests depend on each other
            first = await _observe(task, self._bench, only=sorted(required))
            if _verdict(first, required) or _failing(first) != failing:
                return "flaky"
        lists = {"fail_to_pass": failing, "pass_to_pass": required - failing}
        plan = scope.plan.model_copy(update={key: tuple(sorted(lists[key])) for key in lists})
        failures = {test: second.failures.get(test, "") for test in failing}
        statement = write_statement(task, failures, first.failures)
        return task.model_copy(update={"tests": plan, "statement": statement})

    async def _files_of(self, tests: Collection[str]) -> _Scope:
        """All tests in the files of these, or the whole suite if they do not pass on their own."""
        files = frozenset(files_of(tests))
        async with self._checking[files]:
            if files not in self._scopes:
                scope = self._whole
                chosen = {test for test in self.passing if test.partition("::")[0] in files}
                if chosen != self.passing:
                    clean = self._clean.model_copy(update={"tests": scope.plan})
                    alone = await _observe(clean, self._bench, only=sorted(chosen))
                    if chosen <= _with_status(alone, "passed"):
                        scope = _Scope(chosen, alone)
                self._scopes[files] = scope
        return self._scopes[files]


async def _observe(
    task: Task, bench: Workbench, *, only: list[str] | None = None, coverage: bool = False
) -> Observation:
    fresh = partial(bench.fresh, task)
    return await RepairGrader().observe(task, b"", fresh, only=only, coverage=coverage)


def _with_status(run: Observation, *statuses: str) -> set[str]:
    return {test for test, status in run.statuses.items() if status in statuses}


def _failing(run: Observation) -> set[str]:
    return _with_status(run, "failed", "error")


def _verdict(run: Observation, tests: Collection[str]) -> Dropped | None:
    # Whether a loop that fills memory meets that limit or the leash first is a race.
    if run.timed_out or any("MemoryError" in text for text in run.failures.values()):
        return "endless"
    if not _with_status(run, "passed", "failed", "error").issuperset(tests):
        return "too destructive"  # it broke an import, ended the process or made tests skip
    return None if _failing(run) else "not caught"


def limits_after(run: Observation) -> dict[str, Any]:
    """A task's limits. Processor time, unlike the clock, does not depend on the machine's load."""
    cpu_s = _allowance(run.cpu_seconds)
    return {"cpu_s": cpu_s, "timeout_s": 12 * max(cpu_s, _allowance(run.seconds / 12))}


def _allowance(seconds: float) -> float:
    """At least three times as long, in steps so coarse that a suite's noise seldom crosses one."""
    return next(limit for step in count() if (limit := SHORTEST_CPU_S * 6**step) >= 3 * seconds)


def _check_clean_run(repo: str, run: Observation) -> None:
    causes = [f"{place}: {cause}" for place, cause in (run.broken | run.failures).items()]
    if run.ended != "finished":
        problem = "run out of time" if run.timed_out else "crash"
        raise InputError(f"the tests of {repo} {problem} on the clean tree:\n{run.log}")
    if _with_status(run, "passed"):
        for place, cause in run.broken.items():
            log.warning("%s does not load and is left out (%s); try --require", place, cause)
    elif causes or run.statuses or "no tests ran" not in run.log:
        raise InputError(
            f"no test of {repo} passes on the clean tree:\n{(causes or [run.log])[0]}\n"
            "Name missing dependencies with --require, or another version with --python"
        )
    else:
        raise InputError(f"pytest finds no tests in {repo}; give a source that includes them")
