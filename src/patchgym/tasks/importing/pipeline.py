"""From a dataset to a tasks file, one row at a time, with every row accounted for."""

import hashlib
import heapq
import logging
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import closing
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError

from patchgym import __version__
from patchgym.concurrency import cores, map_bounded
from patchgym.data import DataRow, data_files, read_file
from patchgym.environments import sources
from patchgym.errors import FaultError, InputError
from patchgym.languages.python import requirements
from patchgym.languages.python.interpreters import find_interpreter
from patchgym.progress import Journal
from patchgym.records import Environment, Split, Task, derive_seed
from patchgym.settings import explain
from patchgym.stopping import stop_if_signalled
from patchgym.tasks.importing import folders
from patchgym.tasks.importing.absent import AbsentTests
from patchgym.tasks.importing.fields import Fields
from patchgym.tasks.importing.humanevalpack import HumanEvalPackRow
from patchgym.tasks.importing.locations import locate
from patchgym.tasks.importing.mbpp import MbppRow
from patchgym.tasks.importing.reasons import Skip, Skipped
from patchgym.tasks.importing.settings import ImportSettings
from patchgym.tasks.importing.swe import SweRow
from patchgym.tasks.splits import split_of
from patchgym.tasks.store import TaskFile, write_tasks

log = logging.getLogger(__name__)

State = Callable[[Task], Awaitable[Task]]


async def import_dataset(
    dataset: str,
    out: Path,
    settings: ImportSettings,
    state: State | None = None,
    *,
    tables: Mapping[str, Any] = {},
    resume: bool = False,
) -> dict[str, Any]:
    """Write the tasks and return their manifest.

    `state` fills in an empty statement. Bugs are planted in the sandbox that `tables` choose.
    """
    reading = _Reading(dataset, out, settings, keep_unstated=state is not None)
    if reading.has_programs:
        await reading.write_planted(tables, resume)
        return reading.manifest()
    if settings.bugs or settings.kinds or resume:
        log.warning("--bugs, --kind and --resume have no effect: no row is a program to plant in")
    if tables and state is None:
        log.warning("--recipe and --set have no effect, since only --state-from-tests runs tests")
    if state is None and settings.limit is None:
        reading.write(reading.tasks())
        return reading.manifest()
    # Which tasks are drawn, and what they state, is known only at the end; until then, on disk.
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".import-", dir=out.parent) as scratch:
        write_tasks(Path(scratch, "draft"), reading.contenders())
        draft = TaskFile(Path(scratch, "draft"))
        chosen = reading.draw([entry.id for entry in draft.entries])
        statements = await reading.statements(draft, chosen, state) if state else {}
        tasks = (draft.get(task_id) for task_id in chosen)
        stated = (
            task.model_copy(update={"statement": statements.get(task.id, task.statement)})
            for task in tasks
        )
        reading.write(task for task in stated if task.statement.strip())
    return reading.manifest()


class _Reading:
    def __init__(
        self, dataset: str, out: Path, settings: ImportSettings, *, keep_unstated: bool
    ) -> None:
        self._dataset, self._out, self._settings = dataset, out, settings
        self._keep_unstated = keep_unstated
        self._inputs: list[dict[str, str]] = []
        self._places: dict[str, str] = {}
        self._skipped = Skipped()
        self._rows = self._written = self._without_fix = 0
        self._tree: Path | None = None
        self._absent: AbsentTests | None = None
        self._phantoms = Counter[str]()
        self._environment: Environment | None = None
        self._splits = set[Split]()
        if settings.python is not None:
            find_interpreter(settings.python)
        pins = tuple(requirements.checked(settings.requirements))
        self._pins = {"python": settings.python, "requirements": pins or None}
        if settings.source is not None:
            source, tree = sources.fetch_source(settings.source)
            self._tree, self._absent = tree.path, AbsentTests(tree.path)
            self._environment = Environment(source=source, tree_digest=tree.digest, rules=2)
        self.has_programs = False
        self._tasks = self._read()
        self._first = list(islice(self._tasks, 1))  # which tells whether it has programs

    def tasks(self) -> Iterator[Task]:
        return chain(self._first, self._tasks)

    def _read(self) -> Iterator[Task]:
        for place, read in self._candidates():
            stop_if_signalled()
            self._rows += 1
            if self._rows % 10_000 == 0:
                log.info("read %d rows", self._rows)
            try:
                yield self._completed(read(), place)
            except Skip as skip:
                self._skipped.add(place, skip)
            except ValidationError as error:
                self._skipped.add(place, Skip("malformed", explain(error)))
            except OSError as error:
                self._skipped.add(place, Skip("unreadable", str(error)))

    def contenders(self) -> Iterator[Task]:
        """The tasks that were among the best `limit` draws when they came."""
        best: list[int] = []
        for task in self.tasks():
            ticket = self._ticket(task.id)
            heapq.heappush(best, ticket)
            full = self._settings.limit is not None and len(best) > self._settings.limit
            if full and heapq.heappop(best) == ticket:
                self._not_drawn(task.id)
            else:
                yield task

    def draw(self, ids: list[str]) -> list[str]:
        drawn = set(sorted(ids, key=self._ticket, reverse=True)[: self._settings.limit])
        for task_id in ids:
            if task_id not in drawn:
                self._not_drawn(task_id)
        return [task_id for task_id in ids if task_id in drawn]

    async def statements(self, draft: TaskFile, ids: list[str], state: State) -> dict[str, str]:
        async def statement(task_id: str) -> str:
            log.info("running the tests of %s, for a statement", task_id)
            try:
                return (await state(draft.get(task_id))).statement
            except FaultError as error:
                self._skipped.add(self._places[task_id], Skip("not_stated", str(error)))
                return ""

        unstated = [task_id for task_id in ids if not draft.get(task_id).statement.strip()]
        statements = await map_bounded(statement, unstated, cores())
        return dict(zip(unstated, statements, strict=True))

    async def write_planted(self, tables: Mapping[str, Any], resume: bool) -> None:
        from patchgym.tasks.importing.planting import plant_in_programs
        from patchgym.tasks.workbench import open_bench

        contenders = {task.id: task for task in self.contenders()}
        programs = [contenders[task_id] for task_id in self.draw(list(contenders))]
        path = self._out.with_name(f"{self._out.name}.progress")
        with closing(Journal(path, resume=resume)) as journal:
            journal.rests_on({"the sandbox": tables.get("sandbox")})
            async with open_bench(tables) as bench:
                results = await plant_in_programs(programs, bench, self._settings, journal)
            for program, result in zip(programs, results, strict=True):
                if isinstance(result, Skip):
                    self._skipped.add(self._places[program.id], result)
            if not (tasks := [task for made in results if isinstance(made, list) for task in made]):
                journal.remove()
            self.write(tasks)
        journal.remove()

    def write(self, tasks: Iterable[Task]) -> None:
        def counted() -> Iterator[Task]:
            for task in tasks:
                self._written += 1
                self._without_fix += task.kind == "repair" and not (task.fix or task.solution)
                yield task
            if not self._written:
                raise InputError(
                    f"none of the {self._rows} rows of {self._dataset} became a task, "
                    f"so {self._out} was not written\n{self._skipped}".strip()
                )

        write_tasks(self._out, counted(), self.manifest, splits=self._splits)
        if not self._splits and (self._settings.validation or self._settings.test):
            log.warning("--validation and --test have no effect: HumanEvalPack is all in test")
        if self._without_fix:
            log.warning(
                "%d tasks have no gold patch. They serve `eval` and RL, but give no hint and no "
                "demonstration, and no control can show that they can be solved",
                self._without_fix,
            )
        if self._absent and (absent := list(self._absent.counts)):
            log.warning(
                "the source lacks %d of the PASS_TO_PASS tests, such as %s; they are not required",
                len(absent),
                absent[0],
            )
        if self._phantoms:
            log.warning(
                "%d listed ids are other text of a log and name no test, such as %a; "
                "they are not required",
                len(self._phantoms),
                next(iter(self._phantoms)),
            )

    def manifest(self) -> dict[str, Any]:
        return {
            "patchgym_version": __version__,
            "dataset": self._dataset,
            "inputs": self._inputs,
            "settings": self._settings.model_dump(mode="json"),
            "rows": self._rows,
            "tasks": self._written,
            "without_fix": self._without_fix,
            "skipped": dict(self._skipped.counts.most_common()),
            "skipped_examples": self._skipped.examples,
            "absent_tests": dict(self._absent.counts) if self._absent else {},
            "not_tests": dict(self._phantoms),
        }

    def _candidates(self) -> Iterator[tuple[str, Callable[[], Task]]]:
        root = Path(self._dataset).expanduser()
        root = root.parent if root.name.lower() in folders.MARKERS else root
        if found := list(folders.task_folders(root)):
            for folder in found:
                nested = folder.relative_to(root).as_posix()
                name = root.resolve().name if folder == root else nested
                yield str(folder), partial(self._from_folder, folder, name)
            return
        for path in data_files(self._dataset, split=self._settings.split):
            if self._out.exists() and path.samefile(self._out):
                raise InputError(f"{self._out} is part of the dataset; write the tasks elsewhere")
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            self._inputs.append({"path": str(path), "sha256": digest})
            for row in read_file(path):
                yield row.place, partial(self._from_row, row)

    def _from_folder(self, folder: Path, name: str) -> Task:
        self._check_wanted(name, name)
        files = folders.read_folder(folder)
        self._inputs.append({"path": str(folder), "sha256": folders.digest_of(files)})
        return folders.task_from_folder(name, files)

    def _from_row(self, row: DataRow) -> Task:
        if row.fields is None:
            raise Skip("unreadable", str(row.problem))
        fields = Fields(row.fields)
        is_program = "test_list" in fields
        if self._places and is_program != self.has_programs:
            raise Skip("malformed", "MBPP's rows and others are mixed; import them apart")
        self.has_programs = is_program
        read = MbppRow if is_program else HumanEvalPackRow if "buggy_solution" in fields else SweRow
        found = read(fields)
        self._check_wanted(found.id, found.repo)
        task = found.task()
        self._phantoms.update(found.phantoms if isinstance(found, SweRow) else ())
        return task

    def _check_wanted(self, task_id: str, repo: str) -> None:
        repos, ids = self._settings.repos, self._settings.ids
        if repos and not any(part.lower() in repo.lower() for part in repos):
            raise Skip("other_repo", repo)
        if ids and not any(fnmatchcase(task_id.lower(), pattern.lower()) for pattern in ids):
            raise Skip("other_id", task_id)

    def _completed(self, task: Task, place: str) -> Task:
        settings = self._settings
        required = len(task.tests.fail_to_pass) + len(task.tests.pass_to_pass)
        if task.id in self._places:
            raise Skip("duplicate_id", f"{task.id} is at {self._places[task.id]} too")
        if settings.max_tests is not None and required > settings.max_tests:
            raise Skip("too_many_tests", f"it requires {required}")
        environment = self._environment_of(task)
        location = task.location or locate(task, self._tree)
        will_be_stated = self.has_programs or (self._keep_unstated and required)
        if not task.statement.strip() and not will_be_stated:
            raise Skip("empty_statement", "--state-from-tests writes one from the failing tests")
        task = task.model_copy(
            update={"environment": environment, "location": location, "hint": settings.hint}
        )
        try:
            task.model_dump_json()
        except PydanticSerializationError:
            raise Skip("malformed", "a path or a test's id is not valid Unicode") from None
        self._places[task.id] = place
        task = self._absent.removed_from(task) if self._absent else task
        if task.split == "test":  # a benchmark, which nothing may be trained on
            return task
        self._splits.update(settings.splits)
        return task.model_copy(update={"split": split_of(task, settings)})

    def _environment_of(self, task: Task) -> Environment:
        environment = task.environment
        if self._environment is not None:
            if task.files:
                raise InputError(f"{task.id} holds its own files; leave out --source")
            language = "go" if task.tests.runner == "go" else "python"
            update = {"workdir": environment.workdir, "language": language}
            environment = self._environment.model_copy(update=update)
        elif environment.layout == "swesmith" and environment.image is None:
            raise Skip("malformed", "it names no image; give its clean tree with --source")
        if not any(self._pins.values()):
            return environment
        if environment.source is None:
            raise InputError("an image has its own Python and packages; add --source to set them")
        if environment.language != "python":
            raise Skip("unsupported_runner", "--python and --require are for Python's rows")
        return environment.model_copy(update=self._pins)

    def _ticket(self, task_id: str) -> int:
        """By id, so that the draw depends on neither the order nor the format of the rows."""
        return derive_seed(self._settings.seed, "limit", task_id)

    def _not_drawn(self, task_id: str) -> None:
        self._skipped.add(self._places[task_id], Skip("over_limit", task_id))
