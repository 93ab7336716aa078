"""Makes tasks from a repository: plants bugs in covered lines, and keeps those that tests catch."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from patchgym.concurrency import cores, map_bounded
from patchgym.environments.cache import key_of
from patchgym.environments.sources import fetch_source, source_name
from patchgym.environments.tools import in_thread
from patchgym.errors import InputError, PatchgymError
from patchgym.languages.mutation import Mutation
from patchgym.languages.python.mutations import find_mutations
from patchgym.languages.python.requirements import checked
from patchgym.patches import make_patch
from patchgym.progress import Journal, reporting
from patchgym.records import Environment, Task, TestPlan, derive_seed
from patchgym.tasks.settings import MakeSettings
from patchgym.tasks.splits import split_of
from patchgym.tasks.store import TaskFile, write_tasks
from patchgym.tasks.suite import Dropped, Suite
from patchgym.tasks.workbench import Workbench

__all__ = ["MakeSettings", "make_file", "make_tasks"]

log = logging.getLogger(__name__)

MISSES_PER_FUNCTION = 4


async def make_file(
    source: str,
    out: Path,
    bench: Workbench,
    settings: MakeSettings,
    *,
    resume: bool = False,
    facts: Mapping[str, Any] = {},
) -> list[Task]:
    """Write the tasks to `out`, with a journal beside it. A resume needs equal `facts`."""
    with closing(Journal(out.with_name(f"{out.name}.progress"), resume=resume)) as journal:
        journal.rests_on({**_made_with(settings), **facts})
        try:
            tasks = await make_tasks(source, bench, settings, journal)
            write_tasks(out, tasks, _manifest(tasks, settings), splits=settings.splits)
        except BaseException as error:
            if journal.results and not isinstance(error, InputError):
                _keep_found(journal, out, settings)
            raise
    journal.remove()
    return tasks


def _made_with(settings: MakeSettings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude={"workers"})


def _manifest(tasks: Sequence[Task], settings: MakeSettings) -> dict[str, Any]:
    return {"source": tasks[0].environment.source, "make": _made_with(settings)}


def _keep_found(journal: Journal, out: Path, settings: MakeSettings) -> None:
    """Write the tasks so far, though never over a finished file."""
    trials = map(_trial, journal.results.values())
    found, place = [trial for trial in trials if isinstance(trial, Task)], journal.path
    with suppress(PatchgymError, OSError):  # the journal has them
        if found and (not out.exists() or TaskFile(out).manifest.get("unfinished")):
            write_tasks(out, found, {**_manifest(found, settings), "unfinished": True})
            place = out
    log.info(
        "stopped with %d of %d tasks, which are kept in %s; add --resume to go on",
        *(len(found), settings.limit, place),
    )


def _trial(result: Any) -> Task | Dropped:
    return Task.model_validate(result) if isinstance(result, dict) else result


async def make_tasks(
    source: str, bench: Workbench, settings: MakeSettings, journal: Journal | None = None
) -> list[Task]:
    """The same source and settings give the same tasks, however the work is scheduled.

    So to resume is to do the same again, with the journal's verdicts in place of test runs.
    """
    requirements = settings.requirements and tuple(checked(settings.requirements))
    with reporting("fetching the source"):
        source, tree = await in_thread(fetch_source, source)
    environment = Environment(
        source=source,
        tree_digest=tree.digest,
        python=settings.python,
        requirements=requirements,
        rules=2,
    )
    repo = source_name(source)
    clean = Task(
        id=repo,
        repo=repo,
        hint=settings.hint,
        environment=environment,
        tests=TestPlan(leave_out=settings.leave_out),
    )
    if journal:
        journal.rests_on({"the source": source, "the digest of the source's files": tree.digest})
        installed = await bench.environment_digest(clean)
        journal.rests_on({"the digest of Python and the installed packages": installed})
    suite = await Suite.of(clean, tree.path, bench)
    with reporting("looking for places that can take a bug"):
        functions = await asyncio.to_thread(_functions, suite, tree.path, settings)
    if not functions:
        raise InputError(
            f"the tests of {source} run no line that can take a bug. "
            "Allow more kinds of bug or longer functions, or add tests"
        )
    maker = _Maker(clean, tree.path, suite, settings, journal)
    for _ in range(settings.per_function):
        waiting = iter(functions)
        # Never more functions at once than tasks are missing, so that no race decides which stay.
        while batch := list(islice(waiting, settings.limit - len(maker.tasks))):
            with reporting(maker.doing):
                made = await map_bounded(maker.next_task, batch, settings.workers or cores())
            maker.tasks += filter(None, made)
    dropped = ", ".join(f"{count} {reason}" for reason, count in sorted(maker.dropped.items()))
    log.info("%s: %d tasks; bugs dropped: %s", repo, len(maker.tasks), dropped or "none")
    if not maker.tasks:
        if journal:
            journal.remove()
        raise InputError(f"the tests of {source} catch none of the planted bugs ({dropped})")
    return maker.tasks


@dataclass
class _Function:
    untried: Iterator[Mutation]
    reaching: set[str]
    """The tests that run any of its lines."""
    misses: int = 0


def _functions(suite: Suite, root: Path, settings: MakeSettings) -> list[_Function]:
    """The functions that can take a bug, and the bugs of each, in the seed's order."""
    found: dict[tuple[str, str | None], list[Mutation]] = defaultdict(list)
    for path in suite.source_files:
        for mutation in find_mutations(path, (root / path).read_bytes()):
            short = mutation.function_size <= (settings.max_function_lines or float("inf"))
            covered = suite.reaching(path, mutation.statement_lines)
            if short and covered and mutation.kind in settings.kinds:
                found[path, mutation.location.function].append(mutation)
    functions = []
    for path, name in sorted(found, key=lambda key: derive_seed(settings.seed, key)):
        mutations = found[path, name]
        lines = [line for mutation in mutations for line in mutation.statement_lines]
        functions.append(_Function(_mixed(mutations, settings.seed), suite.reaching(path, lines)))
    return functions


def _mixed(mutations: Sequence[Mutation], seed: int) -> Iterator[Mutation]:
    """Shuffled, with the kinds taking turns."""
    by_kind = defaultdict(list)
    for mutation in sorted(mutations, key=lambda each: derive_seed(seed, _identity(each))):
        by_kind[mutation.kind].append(mutation)
    return (mutation for turn in zip_longest(*by_kind.values()) for mutation in turn if mutation)


def _identity(mutation: Mutation) -> str:
    return key_of(mutation.location.file, mutation.start, mutation.end, mutation.replacement)


@dataclass
class _Maker:
    clean: Task
    root: Path
    suite: Suite
    settings: MakeSettings
    journal: Journal | None
    tasks: list[Task] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    kept: int = 0

    def doing(self) -> str:
        return f"trying bugs: {self.kept} kept, {self.dropped.total()} dropped"

    async def next_task(self, function: _Function) -> Task | None:
        while function.misses < MISSES_PER_FUNCTION and (mutation := next(function.untried, None)):
            if planted := self._planted(mutation):
                result = await self._try(planted, mutation, function)
                if isinstance(result, Task):
                    self.kept += 1
                    log.info("[%d/%d] %s", self.kept, self.settings.limit, result.id)
                    return result
                self.dropped[result] += 1
                function.misses += 1
        return None

    async def _try(self, planted: Task, mutation: Mutation, function: _Function) -> Task | Dropped:
        key = f"{mutation.kind}.{_identity(mutation)}"
        if self.journal and key in self.journal.results:
            return _trial(self.journal.results[key])
        reaching = self.suite.reaching(mutation.location.file, mutation.statement_lines)
        related = function.reaching if self.settings.tests == "related" else None
        trial = await self.suite.try_bug(planted, reaching, related)
        if self.journal:
            self.journal.add(
                key, trial if isinstance(trial, str) else trial.model_dump(mode="json")
            )
        return trial

    def _planted(self, mutation: Mutation) -> Task | None:
        path, buggy = mutation.location.file, mutation.apply()
        if buggy is None:
            return None
        right = (self.root / path).read_bytes()
        bug = make_patch(path, right, buggy)
        if not bug or any(task.bug == bug for task in self.tasks):
            return None
        task = self.clean.model_copy(
            update={
                # The id says nothing of the bug, because agents and endpoints may see it.
                "id": f"{self.clean.repo}.{key_of(bug)[:10]}",
                "location": mutation.location,
                "bug_kind": mutation.kind,
                "bug": bug,
                "fix": make_patch(path, buggy, right),
            }
        )
        return task.model_copy(update={"split": split_of(task, self.settings)})
