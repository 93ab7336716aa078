"""Preparing and checking a whole tasks file, with only the tasks in progress held in memory."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchgym.concurrency import map_bounded
from patchgym.environments.cache import key_of
from patchgym.errors import InputError, PatchgymError
from patchgym.files import NO_ROOM, DiskFullError
from patchgym.progress import Journal, reporting
from patchgym.records import Environment
from patchgym.settings import cache_dir
from patchgym.tasks.controls import check_task
from patchgym.tasks.selection import Selection, only_for_sft
from patchgym.tasks.store import TaskFile, write_tasks
from patchgym.tasks.workbench import Workbench, environments_of

log = logging.getLogger(__name__)

BUILDS_AT_ONCE = 4  # they mostly wait for downloads


@dataclass
class Readiness:
    """One environment, and what became of preparing it."""

    name: str
    positions: list[int]
    """Of its tasks in the file."""
    digest: str | None = None
    error: PatchgymError | None = None


@dataclass(frozen=True)
class Finding:
    id: str
    reason: str
    detail: str


@dataclass(frozen=True)
class CheckReport:
    valid: int
    invalid: list[Finding]

    @property
    def reasons(self) -> dict[str, int]:
        return dict(Counter(finding.reason for finding in self.invalid).most_common())


async def prepare_repositories(tasks: TaskFile, bench: Workbench) -> dict[str, str]:
    """Build one environment of each repository, so that a broken one is found at once."""
    firsts: dict[str, int] = {}
    for position, entry in enumerate(tasks.entries):
        if entry.kind not in ("prompt", "unvalidated"):
            firsts.setdefault(entry.repo, position)
    digests = await map_bounded(
        lambda at: bench.environment_digest(tasks[at]), list(firsts.values()), BUILDS_AT_ONCE
    )
    return dict(zip(firsts, digests, strict=True))


async def prepare_all(tasks: TaskFile, bench: Workbench, workers: int) -> list[Readiness]:
    """Prepare each environment once. One that fails does not stop the others."""
    found: dict[str, Readiness] = {}
    validated = Selection.of(tasks, "all")
    if tasks and not validated:
        raise only_for_sft(f"{tasks.path} holds only unvalidated examples")
    for position, task in zip(validated.positions, validated, strict=True):
        name = _name(task.environment, task.repo or task.id)
        found.setdefault(environments_of(task), Readiness(name, [])).positions.append(position)

    async def prepare(readiness: Readiness) -> Readiness:
        try:
            readiness.digest = await bench.environment_digest(tasks[readiness.positions[0]])
            log.info("ready: %s", readiness.name)
        except PatchgymError as error:
            readiness.error = error
        return readiness

    return await map_bounded(prepare, list(found.values()), workers)


async def check_all(
    tasks: TaskFile,
    bench: Workbench,
    *,
    repeats: int,
    workers: int,
    valid_out: Path | None = None,
    resume: bool = False,
    facts: Mapping[str, Any] = {},
) -> CheckReport:
    """Verdicts are kept in the cache until the end. A resume needs equal `facts`."""
    if any(entry.kind == "unvalidated" for entry in tasks.entries):
        raise only_for_sft(f"{tasks.path} holds unvalidated examples, which cannot be checked")
    path = cache_dir() / "checks" / key_of(tasks.path.resolve())
    with closing(Journal(path, resume=resume)) as journal:
        journal.rests_on({"the digest of the tasks": tasks.digest, "repeats": repeats, **facts})
        try:
            findings = await _findings(tasks, bench, repeats, workers, journal)
            if valid_out is not None:
                valid = (tasks[place] for place, finding in enumerate(findings) if finding is None)
                controls = {"of": tasks.digest, "repeats": repeats}
                splits = {entry.split for entry in tasks.entries}
                manifest = {**tasks.manifest, "controls": controls}
                write_tasks(valid_out, valid, manifest, splits=splits)
        except BaseException as error:
            if journal.results and not isinstance(error, InputError):
                log.info(
                    "stopped with %d of %d tasks checked; add --resume to go on",
                    *(len(journal.results), len(tasks)),
                )
            raise
    journal.remove()
    return CheckReport(findings.count(None), [finding for finding in findings if finding])


async def _findings(
    tasks: TaskFile, bench: Workbench, repeats: int, workers: int, journal: Journal
) -> list[Finding | None]:
    environments = await prepare_all(tasks, bench, workers)
    errors = [each.error for each in environments if each.error]
    if full := [
        error for error in errors if isinstance(error, DiskFullError) or NO_ROOM.search(str(error))
    ]:
        raise full[0]  # which is no verdict on a task
    if errors and len(errors) == len(environments):
        raise errors[0]
    readiness = {place: each for each in environments for place in each.positions}

    async def check(position: int) -> Finding | None:
        task, ready = tasks[position], readiness[position]
        if ready.error:
            return Finding(task.id, "no_environment", str(ready.error))
        key = key_of(task.id, ready.digest)
        if not (verdict := journal.results.get(key)):
            control = await check_task(task, bench, repeats)
            verdict = control.reason, control.detail
            if not control.reason.endswith("_fault"):  # a resume tries those again
                journal.add(key, verdict)
        log.info("[%d/%d] %s: %s", position + 1, len(tasks), task.id, verdict[0])
        return None if verdict[0] == "valid" else Finding(task.id, *verdict)

    with reporting(
        lambda: f"checking: {len(journal.results)} of {len(tasks)} tasks have a verdict"
    ):
        return await map_bounded(check, range(len(tasks)), workers)


def _name(environment: Environment, otherwise: str) -> str:
    built = f"the image of {otherwise}" if environment.context else "the bare sandbox"
    return environment.source or environment.image or built
