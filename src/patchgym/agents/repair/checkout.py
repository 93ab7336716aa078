"""The agent's tree: what its visible tests say, and whether a candidate makes them pass."""

import asyncio
import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from patchgym.agents.attempts import Attempts, still_parses
from patchgym.agents.repair.candidates import Weighted, single_edits
from patchgym.agents.repair.localisation import Suspect, by_tests, by_words
from patchgym.agents.repair.source import Candidate, Source, changes_of, overlap
from patchgym.environments import trees
from patchgym.errors import FaultError, InputError
from patchgym.grading.repair import undisturbed
from patchgym.grading.staging import StagedTask
from patchgym.grading.verdict import required_statuses
from patchgym.languages.protocol import Language
from patchgym.languages.python.inside.ids import PASSES
from patchgym.languages.registry import language_of
from patchgym.languages.runs import Observation, TestJob, files_of
from patchgym.patches import Changes, make_patch
from patchgym.protocols import Sandbox
from patchgym.records import Task, Try

MOST_TESTS = 600  # passing ones, which clear lines and are kept from breaking
_PROBES = 12  # failing ones, which are run first
_TRACING = 5  # how many times as long tests may take under coverage
_REMEMBERED = 256
_NEXT_TEST = re.compile(r"\b(?:it|test|describe)[.(]|\b(?:def test|func Test)")
_BODY_CHARS = 2000


@dataclass(frozen=True)
class Diagnosis:
    language: Language
    sources: Mapping[str, Source]
    suspects: Sequence[Suspect]
    failures: Mapping[str, str] = field(default_factory=dict)
    """Visible test -> its failure, the most telling first. Empty if none fails."""
    passing: Sequence[str] = ()

    @cached_property
    def edits(self) -> list[Weighted]:
        told = "\n".join(list(self.failures.values())[:3])
        return single_edits(self.suspects, self.language, told)

    def parses(self, candidate: Candidate) -> bool:
        changes = changes_of(candidate, self.sources).items()
        return all(
            still_parses(self.language, at, self.sources[at].data, new) for at, new in changes
        )


@dataclass(frozen=True)
class Verdict:
    passed: bool
    report: str
    """For the model."""


class Diagnoses:
    """All episodes of a task share one diagnosis, and so one prompt."""

    def __init__(self) -> None:
        self._known: dict[bytes, Diagnosis] = {}
        self._making: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def of(self, task: Task, sandbox: Sandbox) -> Diagnosis:
        key = hashlib.sha256(task.model_dump_json().encode()).digest()
        async with self._making[task.id]:
            if key not in self._known:
                if len(self._known) >= _REMEMBERED:
                    del self._known[next(iter(self._known))]
                self._known[key] = await diagnose(task, sandbox)
            return self._known[key]


async def diagnose(task: Task, sandbox: Sandbox) -> Diagnosis:
    if not isinstance(task, StagedTask):
        raise InputError(
            f"task {task.id}: this agent edits the source that the grader `tests` stages; "
            "use that grader, or a subclass, on repair tasks"
        )
    files, task = task.baseline.sources, _blind(task)
    language, plan = language_of(task), task.tests
    sources = {
        path: _source(path, data)
        for path, data in files.items()
        if language.is_code(path) and not language.is_test(path)
    }
    near = files_of(plan.fail_to_pass)
    others = sorted(plan.pass_to_pass, key=lambda test: test.partition("::")[0] not in near)
    run = Observation()
    if plan.runner != "script":  # which is never visible
        job = _job(task, [*plan.fail_to_pass, *others[:MOST_TESTS]])
        slower = {"timeout_s": _TRACING * plan.timeout_s, "cpu_s": _TRACING * (plan.cpu_s or 0)}
        traced = task.model_copy(update={"tests": plan.model_copy(update=slower)})
        run = await _run(sandbox, replace(job, task=traced, coverage=True))
    statuses = required_statuses(plan, run)
    failing = [test for test in plan.fail_to_pass if statuses[test] in ("failed", "error")]
    if run.timed_out and plan.visible:
        failing += [test for test in plan.fail_to_pass if statuses[test] in ("missing", "not_run")]
    suspects = await asyncio.to_thread(by_tests, sources, language, run, failing) if failing else []
    texts = {test: run.failures.get(test, "") for test in failing}
    if not suspects:
        bodies = [await _body_of(test, sandbox) for test in failing[:_PROBES]]
        words = "\n".join([task.statement, *texts, *texts.values(), *bodies])
        suspects = await asyncio.to_thread(by_words, sources, language, words)
    telling = sorted(texts, key=lambda test: ("\n" not in texts[test], len(texts[test]), test))
    passing = [test for test in others if statuses[test] in PASSES]
    return Diagnosis(language, sources, suspects, {test: texts[test] for test in telling}, passing)


async def _body_of(test: str, sandbox: Sandbox) -> str:
    """Roughly: from its name in its file to the next test. It names the code that it calls."""
    path, _, name = test.partition("::")
    try:
        text = (await sandbox.read(path)).decode(errors="replace")
    except OSError:
        return ""
    return _NEXT_TEST.split(text.partition(name.rpartition(" > ")[2] or "\0")[2])[0][:_BODY_CHARS]


class Checkout:
    """Tests candidates in one sandbox, each on the tree as it was found, and leaves the last."""

    def __init__(
        self,
        task: Task,
        sandbox: Sandbox,
        diagnosis: Diagnosis,
        attempts: Attempts,
        note: Callable[[Try], None] = lambda _: None,
    ) -> None:
        self._task, self._sandbox, self._note = _blind(task), sandbox, note
        self._diagnosis, self._attempts = diagnosis, attempts
        self._probes = list(diagnosis.failures)[:_PROBES]
        self._changed: set[str] = set()
        self._partial: list[tuple[set[str], Candidate]] = []
        attempts.passed = False

    def objection(self, candidate: Candidate) -> str | None:
        """Why it is not worth a test."""
        if not (patch := self._patch(candidate)):
            return "That changes nothing."
        if patch in self._attempts.tested:
            return "That has been tried."
        return None if self._diagnosis.parses(candidate) else "That does not parse."

    def has_tested(self, candidate: Candidate) -> bool:
        return self._patch(candidate) in self._attempts.tested

    async def test(self, candidate: Candidate, source: str = "") -> Verdict:
        """Spends an attempt. `source` tells readers of a candidate that is not the last reply."""
        self._attempts.tested.add(patch := self._patch(candidate))
        verdict = await self._verdict(candidate)
        self._note(Try(source=source, patch=patch, passed=verdict.passed, report=verdict.report))
        return verdict

    async def _verdict(self, candidate: Candidate) -> Verdict:
        """The failing tests run first, and the others only if those pass."""
        sources, failures = self._diagnosis.sources, self._diagnosis.failures
        new = changes_of(candidate, sources)
        changes: Changes = {**{path: sources[path].data for path in self._changed}, **new}
        self._changed = set(new)
        rest = [*list(failures)[_PROBES:], *self._diagnosis.passing]
        if not (self._probes or rest):
            script, archive = trees.delivery(changes)
            await trees.set_up(self._sandbox, script, archive)
        for tests in filter(None, [self._probes, rest]):
            job = replace(_job(self._task, tests), changes=changes, stop_early=tests is rest)
            run = await _run(self._sandbox, job)
            statuses = required_statuses(self._task.tests, run)
            unmet = [test for test in tests if statuses[test] not in PASSES]
            if unmet and tests is self._probes and len(unmet) < len(tests):
                self._partial.append((set(tests) - set(unmet), candidate))
            if unmet:
                return Verdict(False, _report(unmet, run, failures))
        self._attempts.passed = True
        return Verdict(True, "The tests pass.")

    def combination(self) -> Candidate | None:
        """Edits that have each mended some failing tests, and together all, as with two bugs."""
        mended: set[str] = set()
        edits: Candidate = ()
        for tests, candidate in sorted(self._partial, key=lambda each: -len(each[0])):
            if tests - mended and not any(overlap(a, b) for a in candidate for b in edits):
                mended, edits = mended | tests, edits + candidate
        is_whole = edits and mended == set(self._probes)
        return edits if is_whole and not self.objection(edits) else None

    def _patch(self, candidate: Candidate) -> bytes:
        sources = self._diagnosis.sources
        changes = changes_of(candidate, sources).items()
        return b"".join(make_patch(path, sources[path].data, data) for path, data in changes)


@lru_cache(maxsize=4096)
def _source(path: str, data: bytes) -> Source:
    """The tasks of a project share most of their files."""
    return Source(path, data)


def _blind(task: Task) -> Task:
    """All that these agents know of a task: nothing of its bug, its fix or its hidden tests."""
    plan = task.tests.model_copy(update={"test_patch": b"", "files": {}})
    return Task(id=task.id, statement=task.statement, environment=task.environment, tests=plan)


def _job(task: Task, tests: Sequence[str]) -> TestJob:
    # A task's limit is at least three times what all its tests need.
    each_s = task.tests.cpu_s and task.tests.cpu_s / 3
    return TestJob(task, {}, only=tests, test_cpu_s=each_s, again=True)


async def _run(sandbox: Sandbox, job: TestJob) -> Observation:
    try:
        return await undisturbed(lambda: language_of(job.task).run(sandbox, job))
    except FaultError as fault:
        # An earlier candidate's code may have wrecked the sandbox, and that is no way out of a 0.
        if job.coverage or fault.stage != "grader":
            raise
        return Observation(log=fault.cause)


def _report(unmet: Sequence[str], run: Observation, before: Mapping[str, str]) -> str:
    if run.timed_out:
        return "The tests run out of time."
    if test := next((test for test in unmet if test in run.failures), None):
        verb = "still fails" if test in before else "now fails"
        return f"{short_name(test)} {verb}:\n{run.failures[test]}"
    return f"The tests do not run:\n{next(iter(run.broken.values()), run.log[-200:])}"


def short_name(test: str) -> str:
    return test.partition("[")[0].rpartition("::")[2]
