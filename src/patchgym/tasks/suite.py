"""A project's test suite: what it does on the clean tree, and whether it catches a bug."""

import asyncio
import logging
import math
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

from patchgym.errors import InputError
from patchgym.grading.paths import SourcePaths, doctest_modules
from patchgym.languages.runs import Observation, files_of, matching
from patchgym.progress import reporting
from patchgym.records import Task, TestPlan
from patchgym.tasks.reuse import ReusedSandboxes
from patchgym.tasks.statement import write_statement
from patchgym.tasks.workbench import Workbench

log = logging.getLogger(__name__)

Dropped = Literal["not caught", "endless", "too destructive", "flaky"]
CLEAN_TIMEOUT_S = 3600.0
SHORTEST_CPU_S = 10.0
MOST_CAUSES = 5

_ERROR = re.compile(r"[\w.]*(Error|Exception|Warning|Failed)\b")
_TESTS = re.compile(r"(^|/)(tests?/|conftest\.py$|\.|node_modules/)")
_HELPER_NAME = re.compile(r"(?i)(helpers?|fixtures?|factories|mocks?|fakes?|support)(\.\w+$|/)")
_HELPER_CODE = re.compile(rb"(?m)^\s*(from|import) (pytest|unittest|mock|hypothesis)\b")


@dataclass(frozen=True)
class _Scope:
    """Tests that pass together on the clean tree, and that run, which sets their time limits."""

    tests: set[str]
    clean: Observation
    base: TestPlan
    """How the project's tests are run."""

    @property
    def plan(self) -> TestPlan:
        return self.base.model_copy(
            update={"pass_to_pass": tuple(sorted(self.tests)), **limits_after(self.clean)}
        )

    @property
    def leash(self) -> TestPlan:
        """The tighter limits under which a bug is tried."""
        run = self.clean
        limits = {"cpu_s": 1 + 3 * run.cpu_seconds, "timeout_s": 30 + 10 * run.seconds}
        return self.base.model_copy(update=limits)


class Suite:
    def __init__(
        self,
        clean: Task,
        root: Path,
        runs: ReusedSandboxes,
        covered: Observation,
        plain: Observation,
    ) -> None:
        self._clean, self._runs, self._covered = clean, runs, covered.covered
        self.passing = covered.with_status("passed") & plain.with_status("passed")
        self._whole = _Scope(self.passing, plain, clean.tests)
        files = [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]
        self.source_files = _source_files(clean, root, [*files, *clean.files], covered)
        self._scopes: dict[frozenset[str], _Scope] = {}
        self._checking: dict[frozenset[str], asyncio.Lock] = defaultdict(asyncio.Lock)

    @classmethod
    @asynccontextmanager
    async def of(cls, clean: Task, root: Path, bench: Workbench) -> AsyncIterator[Self]:
        await bench.prepare(clean)
        async with aclosing(ReusedSandboxes(bench, clean.environment.language == "python")) as runs:
            yield await cls._tried(clean, root, runs)

    @classmethod
    async def _tried(cls, clean: Task, root: Path, runs: ReusedSandboxes) -> Self:
        """Run the clean tree's tests twice. Only those that pass both times are ever required."""
        plan = clean.tests.model_copy(update={"timeout_s": CLEAN_TIMEOUT_S})
        task = clean.model_copy(update={"tests": plan})
        tell = log.debug if clean.files else log.info  # such programs come by the hundred
        tell(doing := f"running the tests of {clean.repo}, with coverage")
        with reporting(doing):
            covered = await runs.observe(task, coverage=True)
        _check_patterns(clean, covered)
        _check_clean_run(clean, covered)
        passed = sorted(covered.with_status("passed"))
        tell(doing := f"running the {len(passed)} passing tests of {clean.repo} again")
        with reporting(doing):
            plain = await runs.observe(task, only=passed)
            if runs.reuses and not plain.with_status("passed").issuperset(passed):
                runs.reuses = False  # the first run may have left something outside the tree
                await runs.aclose()
                plain = await runs.observe(task, only=passed)
        _check_clean_run(clean, plain)
        suite = cls(clean, root, runs, covered, plain)
        if left_out := covered.with_status("passed", "failed", "error") - suite.passing:
            log.warning(
                "%d tests of %s fail or vary on the clean tree and are left out:\n%s",
                *(len(left_out), clean.repo, _causes(left_out, plain.failures | covered.failures)),
            )
        return suite

    def reaching(self, path: str, lines: Iterable[int]) -> set[str]:
        """The passing tests that run any of these lines."""
        tests = {test for line in lines for test in self._covered[path].get(line, ())}
        return tests & self.passing

    async def try_bug(
        self,
        task: Task,
        reaching: Collection[str],
        related: Collection[str] | None,
        most_failing: float = math.inf,
    ) -> Task | Dropped:
        """The finished task, if the same tests fail in two runs and all others pass.

        The first run, which ends most bugs, is of the tests `reaching` the bug alone. With
        `related`, only the files of those tests are required, not the whole suite.
        """
        scope = self._whole if related is None else await self._files_of(related)
        task, required = task.model_copy(update={"tests": scope.leash}), scope.tests
        first = await self._runs.observe(task, only=sorted(reaching))
        if dropped := _verdict(first, reaching):
            return dropped
        if len(_failing(first)) > most_failing:
            return "too destructive"
        second = await self._runs.observe(task, only=sorted(required))
        if dropped := _verdict(second, required):
            return dropped
        failing = _failing(second)
        # A program that a task carries has a few tests of one function, which fail together.
        if len(failing) > most_failing or (failing >= required and not task.files):
            return "too destructive"
        if _failing(first) != failing:  # perhaps only because tests depend on each other
            first = await self._runs.observe(task, only=sorted(required))
            if _verdict(first, required) or _failing(first) != failing:
                return "flaky"
        lists = {"fail_to_pass": failing, "pass_to_pass": required - failing}
        plan = scope.plan.model_copy(update={key: tuple(sorted(lists[key])) for key in lists})
        failures = {test: second.failures.get(test, "") for test in failing}
        statement = write_statement(task, failures, first.failures)
        return task.model_copy(update={"tests": plan, "statement": statement})

    async def glance(self, task: Task, reaching: Collection[str]) -> Dropped | None:
        """Why the bug would be dropped after its first run, if it would."""
        task = task.model_copy(update={"tests": self._whole.leash})
        return _verdict(await self._runs.observe(task, only=sorted(reaching)), reaching)

    async def _files_of(self, tests: Collection[str]) -> _Scope:
        """All tests in the files of these, or the whole suite if they do not pass on their own."""
        files = frozenset(files_of(tests))
        async with self._checking[files]:
            if files not in self._scopes:
                scope = self._whole
                chosen = {test for test in self.passing if test.partition("::")[0] in files}
                if chosen != self.passing:
                    clean = self._clean.model_copy(update={"tests": scope.plan})
                    alone = await self._runs.observe(clean, only=sorted(chosen))
                    if chosen <= alone.with_status("passed"):
                        scope = _Scope(chosen, alone, scope.base)
                self._scopes[files] = scope
        return self._scopes[files]


def _failing(run: Observation) -> set[str]:
    return run.with_status("failed", "error")


def _verdict(run: Observation, tests: Collection[str]) -> Dropped | None:
    # Whether a loop that fills memory meets that limit or the leash first is a race.
    if run.timed_out or any("MemoryError" in text for text in run.failures.values()):
        return "endless"
    if not run.with_status("passed", "failed", "error").issuperset(tests):
        return "too destructive"  # it broke an import, ended the process or made tests skip
    return None if _failing(run) else "not caught"


def limits_after(run: Observation) -> dict[str, Any]:
    """A task's limits. Processor time, unlike the clock, does not depend on the machine's load."""
    cpu_s = _allowance(run.cpu_seconds)
    return {"cpu_s": cpu_s, "timeout_s": 12 * max(cpu_s, _allowance(run.seconds / 12))}


def _allowance(seconds: float) -> float:
    """At least three times as long, in steps so coarse that a suite's noise seldom crosses one."""
    return next(limit for step in count() if (limit := SHORTEST_CPU_S * 6**step) >= 3 * seconds)


def _source_files(clean: Task, root: Path, files: list[str], run: Observation) -> list[str]:
    """What the tests run, and the runner does not collect as tests."""
    plan = clean.tests.model_copy(update={"pass_to_pass": (*run.statuses, *run.broken)})
    whole = clean.model_copy(update={"tests": plan})
    collected = (files_of(run.statuses) | set(run.broken)) - doctest_modules(whole)
    others = sorted((run.covered.keys() & files) - collected)
    surely, by_name = SourcePaths(whole, files), SourcePaths(clean, files)

    def is_helper(path: str) -> bool:
        text = clean.files.get(path) or (root / path).read_bytes()
        return bool(_HELPER_NAME.search(path) or _HELPER_CODE.search(text))

    # Beside the tests lie both their helpers and, in some projects, the code that they test.
    found = [
        path
        for path in others
        if surely.is_source(path) or (by_name.is_source(path) and not is_helper(path))
    ]
    # A package may itself have a name like that of a test folder, such as `speed_test`.
    return found or [path for path in others if not _TESTS.search(path) and not is_helper(path)]


def _causes(tests: Collection[str], failures: Mapping[str, str]) -> str:
    """The commonest errors, each with one of its tests."""
    by_error = defaultdict(list)
    for test in sorted(tests):
        lines = failures.get(test, "").splitlines() or ["it passes only once"]
        by_error[next(filter(_ERROR.match, lines), lines[0])[:200]].append(test)
    ranked = sorted(by_error.items(), key=lambda item: -len(item[1]))
    shown = [
        f"  {first}{f' and {len(more)} more' if more else ''}: {error}"
        for error, (first, *more) in ranked[:MOST_CAUSES]
    ]
    rest = len(ranked) - MOST_CAUSES
    return "\n".join(shown + [f"  and {rest} other errors"] * (rest > 0))


def _check_patterns(clean: Task, run: Observation) -> None:
    for pattern in clean.tests.leave_out:
        if run.statuses and not any(map(re.compile(matching([pattern])).search, run.statuses)):
            raise InputError(
                f"--leave-out {pattern!r} matches no test of {clean.repo}; "
                f"give whole parts of an id such as {min(run.statuses)}, with * for any text"
            )
    if clean.tests.leave_out and set(run.statuses.values()) == {"skipped"}:
        raise InputError(f"--leave-out leaves no test of {clean.repo}; narrow the patterns")


def _check_clean_run(clean: Task, run: Observation) -> None:
    repo, is_python = clean.repo, clean.environment.language == "python"
    causes = [f"{place}: {cause}" for place, cause in (run.broken | run.failures).items()]
    if run.ended != "finished":
        problem = "run out of time" if run.timed_out else "crash"
        raise InputError(f"the tests of {repo} {problem} on the clean tree:\n{run.log}")
    if run.with_status("passed"):
        for place, cause in run.broken.items():
            remedy = "; try --require" if is_python else ""
            log.warning("%s does not load and is left out (%s)%s", place, cause, remedy)
    elif causes or run.statuses or (is_python and "no tests ran" not in run.log):
        remedy = "\nName missing dependencies with --require, or another version with --python"
        raise InputError(
            f"no test of {repo} passes on the clean tree:\n{(causes or [run.log])[0]}"
            + (remedy if is_python else "")
        )
    else:
        raise InputError(
            f"{clean.tests.runner} finds no tests in {repo}; give a source that includes them"
        )
