"""Turns one candidate into a task, or finds why it is none."""

import asyncio
import logging
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from patchgym.environments.cache import key_of
from patchgym.environments.sources import clean_tree
from patchgym.environments.tools import in_thread
from patchgym.errors import FaultError, InputError
from patchgym.languages.registry import language_named
from patchgym.patches import parse_patch
from patchgym.records import Environment, Location, Task, TestPlan
from patchgym.tasks.asking import Ask
from patchgym.tasks.importing.locations import locate
from patchgym.tasks.mining import names, statement
from patchgym.tasks.mining.candidates import Candidate
from patchgym.tasks.mining.history import History
from patchgym.tasks.mining.reasons import Skip
from patchgym.tasks.mining.settings import MineSettings
from patchgym.tasks.mining.validation import Validated, validate
from patchgym.tasks.statement import write_statement
from patchgym.tasks.workbench import Workbench

log = logging.getLogger(__name__)

ATTEMPTS = 3


@dataclass(frozen=True)
class Trial:
    history: History
    language: str
    settings: MineSettings
    bench: Workbench
    ask: Ask | None

    async def run(self, candidate: Candidate) -> Task | Skip:
        if candidate.repeats:
            return Skip("duplicate", f"the same fix as {candidate.repeats[:10]}")
        try:
            task, root = await in_thread(self._draft, candidate)
            await self.bench.prepare(task)
        except InputError as error:
            return Skip("no_environment", str(error))
        code = await asyncio.to_thread(self._code_in, root)
        files = self._test_files(task, code) if self.settings.tests == "related" else []
        validated = await self._validate(task, files)
        if isinstance(validated, Skip):
            return validated
        return await self._state(validated, candidate, "\n".join(code.values()))

    def _draft(self, candidate: Candidate) -> tuple[Task, Path]:
        """The tree is the parent's, and so holds the bug and nothing that came later."""
        commit, settings = candidate.commit, self.settings
        source = self.history.source_at(commit.parents[0])
        tree = clean_tree(source)
        plan = language_named(self.language).recognise(tree.path)
        if settings.test_command:
            plan = TestPlan(runner="junit", options=(settings.test_command,))
        if plan is None:
            raise InputError(f"at that time it was no {self.language} project that patchgym knows")
        task = Task(
            # The id does not name the commit, because agents and endpoints may see it.
            id=f"{self.history.name}.{key_of(commit.sha)[:10]}",
            repo=self.history.name,
            hint=settings.hint,
            environment=Environment(
                source=source,
                tree_digest=tree.digest,
                language=self.language,
                as_of=commit.time.date(),
                python=settings.python,
                requirements=settings.requirements,
                setup=settings.setup,
                rules=2,
            ),
            fix=candidate.fix,
            tests=plan.model_copy(
                update={"test_patch": candidate.test_patch, "leave_out": settings.leave_out}
            ),
        )
        place = locate(task, tree.path) or Location(file=parse_patch(task.fix)[0].path)
        location = place.model_copy(update={"commit": commit.sha})
        return task.model_copy(update={"location": location}), tree.path

    def _code_in(self, root: Path) -> dict[str, str]:
        paths = (path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
        code = sorted(filter(language_named(self.language).is_code, paths))
        return {path: (root / path).read_text("utf-8", "replace") for path in code}

    def _test_files(self, task: Task, code: dict[str, str]) -> list[str]:
        """The test files that the commit changes, and those that name data that it changes."""
        language, changed = language_named(self.language), parse_patch(task.tests.test_patch)
        present = {file.new_path for file in changed if file.new_path}
        files = set(filter(language.is_code, present))
        if stems := [re.escape(PurePosixPath(path).stem) for path in present - files]:
            naming = re.compile(rf"""["'/]({"|".join(stems)})["'.]""")
            files |= {at for at in filter(language.is_test, code) if naming.search(code[at])}
        return sorted(files - {file.old_path for file in changed if not file.new_path})

    async def _validate(self, task: Task, files: list[str]) -> Validated | Skip:
        """A fault may come of this one commit, as where its test runner does not start."""
        for _ in range(ATTEMPTS):
            try:
                return await validate(task, files, self.bench)
            except FaultError as fault:
                if fault.stage == "admission":
                    raise
                cause = str(fault)
        return Skip("fault", cause)

    async def _state(self, validated: Validated, candidate: Candidate, old_code: str) -> Task:
        task, failures = validated.task, validated.failures
        shown = write_statement(task, failures, validated.again)
        text = statement.write(candidate.messages, shown, task.fix)
        if self.ask:
            report = await statement.rewrite(text, task.repo, task.fix, self.ask)
            if not report:
                log.warning("%s: the model wrote no report, so the plain statement stays", task.id)
            text = report or text
        unstated = names.unstated(names.new_names(task, failures.values(), old_code), text)
        columns: dict[str, object] = {"committed": candidate.commit.time.isoformat()}
        return task.model_copy(
            update={
                "statement": text,
                "bug_kind": "feature" if unstated else "mined",
                "columns": columns | ({"unstated_names": unstated} if unstated else {}),
            }
        )
