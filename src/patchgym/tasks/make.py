"""Makes tasks from a repository: plants bugs in covered lines, and keeps those that tests catch."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from patchgym.concurrency import cores, map_bounded
from patchgym.environments.sources import clean_tree, fetch_source, source_name
from patchgym.environments.tools import in_thread
from patchgym.errors import InputError, PatchgymError
from patchgym.languages.mutation import Mutation
from patchgym.languages.python.requirements import checked
from patchgym.languages.registry import language_of, recognise, refuse_python_settings
from patchgym.progress import Journal, reporting
from patchgym.records import Environment, Task, derive_seed
from patchgym.tasks.asking import Ask
from patchgym.tasks.bugs import Site, identity, planted_in, sites_of
from patchgym.tasks.settings import MakeSettings
from patchgym.tasks.splits import split_of
from patchgym.tasks.store import TaskFile, write_tasks
from patchgym.tasks.suite import Dropped, Suite
from patchgym.tasks.workbench import Workbench
from patchgym.tasks.written import Draft

__all__ = ["MakeSettings", "make_file", "make_tasks", "plant_in"]

log = logging.getLogger(__name__)
Result = TypeVar("Result")

MISSES_PER_FUNCTION = 4
UNDEFINED = "with an undefined name"
FEW_TESTS = 5  # never "most of the suite", however small that is


async def make_file(
    source: str,
    out: Path,
    bench: Workbench,
    settings: MakeSettings,
    *,
    resume: bool = False,
    facts: Mapping[str, Any] = {},
    ask: Ask | None = None,
) -> list[Task]:
    """Write the tasks to `out`, with a journal beside it. A resume needs equal `facts`."""
    with closing(Journal(out.with_name(f"{out.name}.progress"), resume=resume)) as journal:
        journal.rests_on({**_made_with(settings), **facts})
        try:
            tasks = await make_tasks(source, bench, settings, journal, ask)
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
    source: str,
    bench: Workbench,
    settings: MakeSettings,
    journal: Journal | None = None,
    ask: Ask | None = None,
) -> list[Task]:
    """The same source and settings give the same tasks, however the work is scheduled.

    So to resume is to do the same again, with the journal's verdicts in place of test runs.
    """
    requirements = settings.requirements and tuple(checked(settings.requirements))
    with reporting("fetching the source"):
        source, tree = await in_thread(fetch_source, source)
    language, plan = recognise(tree.path, source)
    refuse_python_settings(language, settings.python, settings.requirements)
    environment = Environment(
        source=source,
        tree_digest=tree.digest,
        language=language,
        python=settings.python,
        requirements=requirements,
        rules=2,
    )
    repo = source_name(source)
    plan = plan.model_copy(update={"leave_out": settings.leave_out})
    clean = Task(id=repo, repo=repo, hint=settings.hint, environment=environment, tests=plan)
    if journal:
        journal.rests_on({"the source": source, "the digest of the source's files": tree.digest})
        installed = await bench.environment_digest(clean)
        journal.rests_on({"the digest of Python and the installed packages": installed})
    async with Suite.of(clean, tree.path, bench) as suite:
        maker = _Maker(clean, tree.path, suite, settings, journal, ask)
        with reporting("looking for places that can take a bug"):
            sites = await asyncio.to_thread(maker.sites)
        if not sites:
            raise InputError(
                f"the tests of {source} run no line that can take a bug. "
                "Allow more kinds of bug or longer functions, or add tests"
            )
        await maker.plant(sites)
    dropped = ", ".join(f"{count} {reason}" for reason, count in sorted(maker.dropped.items()))
    log.info("%s: %d tasks; bugs dropped: %s", repo, len(maker.tasks), dropped or "none")
    if not maker.tasks:
        if journal:
            journal.remove()
        raise InputError(f"the tests of {source} catch none of the planted bugs ({dropped})")
    return maker.tasks


async def plant_in(program: Task, bench: Workbench, settings: MakeSettings) -> list[Task]:
    """The same for a small program that a task carries in its `files`. It may take no bug."""
    environment = program.environment
    tree = await in_thread(clean_tree, environment.source, environment.tree_digest)
    async with Suite.of(program, tree.path, bench) as suite:
        maker = _Maker(program, tree.path, suite, settings, level=logging.DEBUG)
        await maker.plant(maker.sites())
    return maker.tasks


@dataclass
class _Maker:
    clean: Task
    root: Path
    suite: Suite
    settings: MakeSettings
    journal: Journal | None = None
    ask: Ask | None = None
    level: int = logging.INFO
    tasks: list[Task] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    kept: int = 0

    def sites(self) -> list[Site]:
        language = language_of(self.clean)
        found = (language.mutations(path, self._read(path)) for path in self.suite.source_files)
        return sites_of(filter(self._reaching, chain.from_iterable(found)), self.settings)

    async def plant(self, sites: Sequence[Site]) -> None:
        settings = self.settings
        for _ in range(settings.per_function):
            waiting = iter(sites)
            # Never more functions at once than tasks are missing, so no race decides which stay.
            while batch := list(islice(waiting, settings.limit - len(self.tasks))):
                with reporting(self._doing):
                    made = await map_bounded(self._next_task, batch, settings.workers or cores())
                self.tasks += filter(None, made)

    def _doing(self) -> str:
        return f"trying bugs: {self.kept} kept, {self.dropped.total()} dropped"

    async def _next_task(self, site: Site) -> Task | None:
        while site.misses < MISSES_PER_FUNCTION and (mutation := next(site.untried, None)):
            result = await self._verdict(mutation, site)
            if isinstance(result, Task):
                self.kept += 1
                log.log(self.level, "[%d/%d] %s", self.kept, self.settings.limit, result.id)
                return result
            if result:
                self.dropped[result] += 1
                # A miss is what cost a test run, or a model's time.
                site.misses += result != UNDEFINED or mutation.kind == "model"
        return None

    async def _verdict(self, offered: Mutation, site: Site) -> Task | str | None:
        """A task, or why the bug is dropped. None, if it does not compile or is a task already."""
        mutation = await self._written(offered, site) if offered.kind == "model" else offered
        if mutation is None:
            return "unusable replies"
        if not (planted := self._planted(mutation)):
            return None
        if not self.settings.keeps_undefined_names and mutation.leaves_undefined_name():
            return UNDEFINED
        return await self._try_parts(mutation) or await self._try(planted, mutation, site)

    async def _written(self, blank: Mutation, site: Site) -> Mutation | None:
        assert self.ask
        site.asked += 1
        seed = derive_seed(self.settings.seed, identity(blank), site.asked)
        draft = Draft(blank, language_of(self.clean))
        ask = partial(self.ask, draft.prompt(seed), seed=seed)
        bug = draft.bug_in(await self._once(f"reply.{seed}", ask))
        return bug if bug and bug.apply() else None

    async def _try_parts(self, mutation: Mutation) -> Dropped | None:
        """Each place must matter, or half of the fix would be paid in full."""
        for part in mutation.parts:
            planted = planted_in(self.clean, part)
            if planted is None:
                return "not caught"
            glance = partial(self.suite.glance, planted, self._reaching(part))
            if dropped := await self._once(f"part.{identity(part)}", glance):
                return dropped
        return None

    async def _try(self, planted: Task, mutation: Mutation, site: Site) -> Task | Dropped:
        async def trial() -> Any:
            settings, related = self.settings, None
            if settings.tests == "related":
                kinds = settings.kinds if settings.classic else None
                bugs = (each for each in site.mutations if not kinds or each.kind in kinds)
                related = set().union(*map(self._reaching, bugs))
            share = settings.max_failing or (1 if settings.classic else 0.5)
            most = max(FEW_TESTS, share * len(self.suite.passing))
            result = await self.suite.try_bug(planted, self._reaching(mutation), related, most)
            return result if isinstance(result, str) else result.model_dump(mode="json")

        return _trial(await self._once(f"{mutation.kind}.{identity(mutation)}", trial))

    async def _once(self, key: str, work: Callable[[], Awaitable[Result]]) -> Result:
        if self.journal and key in self.journal.results:
            return self.journal.results[key]
        result = await work()
        if self.journal:
            self.journal.add(key, result)
        return result

    def _planted(self, mutation: Mutation) -> Task | None:
        task = planted_in(self.clean, mutation)
        if task is None or any(other.bug == task.bug for other in self.tasks):
            return None
        return task.model_copy(update={"split": split_of(task, self.settings)})

    def _reaching(self, mutation: Mutation) -> set[str]:
        return self.suite.reaching(mutation.location.file, mutation.statement_lines)

    def _read(self, path: str) -> bytes:
        return (
            files[path] if path in (files := self.clean.files) else (self.root / path).read_bytes()
        )
