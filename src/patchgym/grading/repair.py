"""The grader of repair tasks: only source changes count, and only the task's tests decide."""

import asyncio
import hashlib
import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from patchgym import settings
from patchgym.environments import trees
from patchgym.errors import FaultError
from patchgym.grading import freezing, script, staging
from patchgym.grading.paths import SourcePaths, doctest_modules, is_plain_path
from patchgym.grading.staging import apply_trusted, files_with, paths_of
from patchgym.grading.verdict import RewardKind, judge, needs_reference, without_targets
from patchgym.languages.registry import language_of
from patchgym.languages.runs import Observation, TestJob
from patchgym.patches import (
    Changes,
    FilePatch,
    PatchError,
    apply_patch,
    make_patch,
    parse_patch,
    touched_paths,
)
from patchgym.protocols import FreshSandbox, Sandbox
from patchgym.records import Grade, Submission, Task
from patchgym.sandbox.session import was_killed

_REMEMBERED_REFERENCES = 256
KILLS = 5  # in a row, before a patch is blamed for them
WAITING_S = 10  # that any patch may spend; and three times what the trusted fix does
# What tar, cp and the shell say of a full disk, and of a file and a folder at one path.
_DOES_NOT_FIT = re.compile(
    r"(?i)no space left|quota exceeded|file size limit|file too large|wrote only"
    r"|non-directory|(is|not) a directory|file exists"
)


class RepairSettings(settings.Settings):
    reward: RewardKind = "binary"
    """`share` pays the share of the target tests that pass, provided that no other test breaks."""
    stop_early: bool = True
    """With a binary reward, stop at the first required test that does not pass."""


@dataclass(frozen=True)
class _Tree:
    """A fresh sandbox's tree, with the content of the files that some diff touches."""

    task: Task
    found: trees.Survey
    buggy: Changes

    @property
    def files(self) -> set[str]:
        return files_with(self.found.files, self.buggy)

    def job(self, changes: Changes, only: Sequence[str] | None) -> TestJob:
        """The buggy tree, then these changes, then the task's own tests."""
        plan, disk = self.task.tests, self.found.contents
        tested = apply_trusted(plan.test_patch, self.buggy, "test patch")
        final = self.buggy | changes | {at: tested.get(at) for at in paths_of(plan.test_patch)}
        final |= {} if plan.runner == "script" else plan.files
        return TestJob(
            self.task, {at: data for at, data in final.items() if data != disk.get(at)}, only=only
        )


class RepairGrader:
    Settings = RepairSettings

    def __init__(self, settings: RepairSettings | None = None) -> None:
        self.settings = settings or RepairSettings()
        self._surveyor = staging.Surveyor()
        self._stager = staging.Stager(self._surveyor)
        self._references: dict[bytes, Observation] = {}
        self._referring: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def stage(self, task: Task, sandbox: Sandbox) -> Task:
        return await self._stager.stage(task, sandbox)

    async def freeze(self, task: Task, sandbox: Sandbox, answer: str | None) -> Submission:
        if task.tests.artifacts:
            return await freezing.freeze_files(task.tests.artifacts, sandbox)
        if not isinstance(task, staging.StagedTask):
            raise TypeError("freeze needs the task that stage returned")
        return await freezing.freeze_patch(task.baseline, sandbox)

    async def grade(self, task: Task, submission: Submission, fresh: FreshSandbox) -> Grade:
        try:
            return await self._grade(task, submission, fresh)
        except PatchError as error:
            return Grade(reward=0.0, reason="bad_patch", detail=freezing.shown({str(error)})[0])
        except FaultError as fault:
            if fault.stage != "grader" or not (found := _DOES_NOT_FIT.search(fault.cause)):
                raise
            await self._test(task, [], {}, fresh, None)  # a fault, if the agent had no part in it
            detail = f"the changes cannot be put in place: {found[0].lower()}"
            return Grade(reward=0.0, reason="bad_patch", detail=detail)

    async def _grade(self, task: Task, submission: Submission, fresh: FreshSandbox) -> Grade:
        """A run that may have been disturbed from outside is repeated, and never counts alone."""
        plan, reward = task.tests, self.settings.reward
        if plan.environment and submission.patch:
            raise PatchError("this task's verifier takes the declared artifacts, and no patch")
        files = await asyncio.to_thread(parse_patch, submission.patch)
        kills, starved = 0, False
        # SWE-bench's harness takes a skip for no regression.
        skips = task.environment.layout == "swebench"
        while True:
            waiting_s = self._waiting_limit(task)
            seen, dropped = await self._test(task, files, submission.files, fresh, waiting_s)
            refers = needs_reference(plan, seen, reward, skips=skips)
            reference = await self._reference(task, fresh) if refers else None
            grade = judge(plan, seen, reward, reference, skips=skips)
            if grade.resolved:
                break
            if seen.waited_s == waiting_s:
                await self._reference(task, fresh)
                if self._waiting_limit(task) == waiting_s:
                    break
            elif seen.timed_out and plan.cpu_s and was_killed(seen.status) and not starved:
                starved = True  # it used up the clock, but neither its computing nor its waiting
            elif not seen.killed:
                break
            elif (kills := kills + 1) == KILLS:
                await self._control(task, fresh)
                break
        return grade.model_copy(update={"dropped": freezing.shown({*dropped, *submission.dropped})})

    async def observe(
        self,
        task: Task,
        patch: bytes,
        fresh: FreshSandbox,
        *,
        coverage: bool = False,
        only: Sequence[str] | None = None,
        files: Sequence[str] = (),
        test_cpu_s: float | None = None,
        again: bool = False,
    ) -> Observation:
        """Run every test, `only` some, or those of `files`, with a patch that is trusted whole."""

        async def run() -> Observation:
            async with fresh() as sandbox:
                tree = await self._look(task, sandbox, parse_patch(patch))
                job = tree.job(apply_trusted(patch, tree.buggy, "patch"), only)
                job = replace(job, coverage=coverage, files=files, test_cpu_s=test_cpu_s)
                return await _run(sandbox, replace(job, again=again))

        seen = await undisturbed(run)
        seen.leave_out(task.tests.leave_out)
        return seen

    async def _test(
        self,
        task: Task,
        files: list[FilePatch],
        artifacts: dict[str, bytes],
        fresh: FreshSandbox,
        waiting_s: int | None,
    ) -> tuple[Observation, set[str]]:
        """The run of the part of a submission that counts, and the paths that do not."""
        stop_early = self.settings.stop_early and self.settings.reward == "binary"
        async with fresh() as sandbox:
            tree = await self._look(task, sandbox, files)
            job, dropped = await asyncio.to_thread(_guarded_job, tree, files)
            artifacts = {
                path: data
                for path, data in artifacts.items()
                if freezing.is_declared(path, task.tests.artifacts, sandbox.workdir)
            }
            job = replace(job, stop_early=stop_early, artifacts=artifacts)
            return await _run(sandbox, job, waiting_s), dropped

    def _waiting_limit(self, task: Task) -> int | None:
        """The trusted fix is run only once some patch has waited for the least that is allowed."""
        if not task.fix:
            return None
        reference = self._references.get(_key_of(task))
        waited_s = reference.waited_s if reference else 0
        return WAITING_S if 3 * waited_s < WAITING_S else WAITING_S + 3 * waited_s

    async def _control(self, task: Task, fresh: FreshSandbox) -> None:
        """A fault, if the tests are killed without the patch too."""
        seen, _ = await self._test(task, parse_patch(task.fix), {}, fresh, None)
        if was_killed(seen.status) and not seen.timed_out:
            raise FaultError("grader", "the tests are killed with any patch; is memory short?")

    async def _reference(self, task: Task, fresh: FreshSandbox) -> Observation:
        """The trusted fix's run, with all source under suspicion. What it does is no cheat."""
        key = _key_of(task)
        async with self._referring[task.id]:
            if key not in self._references:
                seen = await undisturbed(partial(self._run_fix, task, fresh))
                # Without a fix it was the bug that ran, which may well loop forever.
                if task.fix and (seen.timed_out or was_killed(seen.status)):
                    ending = "ran out of time" if seen.timed_out else "was killed"
                    raise FaultError("grader", f"the trusted fix {ending}")
                if len(self._references) >= _REMEMBERED_REFERENCES:
                    del self._references[next(iter(self._references))]
                self._references[key] = seen if task.fix else without_targets(task.tests, seen)
            return self._references[key]

    async def _run_fix(self, task: Task, fresh: FreshSandbox) -> Observation:
        files = parse_patch(task.fix)
        async with fresh() as sandbox:
            tree = await self._look(task, sandbox, files)
            apply_trusted(task.fix, tree.buggy, "fix")  # a fault, if it does not fit
            job, _ = _guarded_job(tree, files)
            source = {at for at in tree.files - set(job.protected) if at.endswith(".py")}
            return await _run(
                sandbox, replace(job, watched=dict.fromkeys({*source, *(job.watched or ())}))
            )

    async def _look(self, task: Task, sandbox: Sandbox, files: list[FilePatch]) -> _Tree:
        if task.tests.environment:  # a verifier's own image has no tree of the task's
            return _Tree(task, trees.Survey(set(), set(), {}), {})
        wanted = paths_of(task.bug, task.fix, task.tests.test_patch) | doctest_modules(task)
        wanted = set(filter(is_plain_path, wanted | touched_paths(files)))
        found = await self._surveyor.survey(task, sandbox, wanted)
        return _Tree(task, found, staging.buggy_files(task, found))


def _guarded_job(tree: _Tree, files: list[FilePatch]) -> tuple[TestJob, set[str]]:
    """The job that tests the part of a patch that counts, and the paths that do not."""
    task = tree.task
    paths = SourcePaths(task, tree.files, tree.found.links)
    # Git writes a file that became a link as a deletion and a creation: neither counts.
    opaque = touched_paths(file for file in files if not file.is_text)
    counted = [
        file
        for file in files
        if file.path not in opaque and all(map(paths.is_source, touched_paths([file])))
    ]
    changes = paths.select(apply_patch(counted, tree.buggy))
    job = tree.job(changes, (*task.tests.fail_to_pass, *task.tests.pass_to_pass))
    fixed = tree.buggy
    with suppress(PatchError):
        fixed = fixed | apply_patch(parse_patch(task.fix), fixed)
    watched: dict[str, list[int] | None] = {
        path: parse_patch(make_patch(path, tree.buggy.get(path), data))[0].added_lines
        for path, data in changes.items()
        if data and _is_watched(task, path)
    }
    tests = paths.tests() | set(filter(paths.is_test, job.changes))
    job = replace(
        job,
        doctests={path: text for path in doctest_modules(task) if (text := fixed.get(path))},
        watched=watched,
        protected=sorted(at for at in tests - set(changes) if job.changes.get(at, b"") is not None),
    )
    return job, touched_paths(files) - changes.keys()


def _is_watched(task: Task, path: str) -> bool:
    return language_of(task).is_code(path) and not path.endswith((".pyi", ".pyx", ".pxd"))


def _key_of(task: Task) -> bytes:
    return hashlib.sha256(task.model_dump_json().encode()).digest()


async def undisturbed(run: Callable[[], Awaitable[Observation]]) -> Observation:
    """For trusted code: the first run whose runner was not killed, or else the last."""
    for _ in range(KILLS):
        seen = await run()
        if seen.timed_out or not was_killed(seen.status):
            break
    return seen


async def _run(sandbox: Sandbox, job: TestJob, waiting_s: int | None = None) -> Observation:
    """Ends as timed out once its processes have all been idle for `waiting_s`."""
    run = script.run if job.task.tests.runner == "script" else language_of(job.task).run
    started, waited_s, clock = time.monotonic(), 0, asyncio.timeout(None)
    listeners = getattr(sandbox, "on_pulse", [])

    def count(is_waiting: bool) -> None:
        nonlocal waited_s
        if waited_s != waiting_s and (waited_s := waited_s + is_waiting) == waiting_s:
            clock.reschedule(0)

    listeners.append(count)
    try:
        async with clock:
            seen = await run(sandbox, job)
    except TimeoutError:
        if not clock.expired():
            raise
        seen = Observation(timed_out=True)
    finally:
        listeners.remove(count)
    seen.seconds, seen.waited_s = time.monotonic() - started, waited_s
    return seen
