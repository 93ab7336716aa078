"""The baseline runner: any model or endpoint, with any agent, scored on a set of tasks."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from patchgym import plugins
from patchgym.concurrency import map_bounded
from patchgym.environments.cache import key_of
from patchgym.errors import FaultError, InputError, PatchgymError
from patchgym.evaluation.lineage import lineage, run_of
from patchgym.evaluation.reports import write_reports
from patchgym.evaluation.scoring import jobs_of, play_jobs
from patchgym.evaluation.settings import BaselineSettings, chosen_tasks
from patchgym.evaluation.subjects import check_model, open_subject
from patchgym.evaluation.summary import latest
from patchgym.files import writing
from patchgym.records import Outcome, Task
from patchgym.rollout.actors import Actor, Job
from patchgym.rollout.runner import Runner
from patchgym.rollout.setup import needs_model, open_runner
from patchgym.runs.folder import LogRecord, RunFolder
from patchgym.runs.keys import Trait, differences, keys_with
from patchgym.runs.writer import RunWriter, check_free, grouping_of
from patchgym.tasks.selection import Selection
from patchgym.tasks.store import TaskFile, write_tasks

log = logging.getLogger(__name__)

_WAVES_PER_COMMIT = 8
_PROGRESS_EVERY_S = 10


async def run_baseline(
    tasks: Sequence[Task], settings: BaselineSettings, out: str | Path, *, resume: bool = False
) -> dict[str, Any]:
    """Fills `out` and returns the summary. A resume plays what is missing, and what faulted."""
    out = Path(out)
    resuming = resume and RunFolder.exists(out)
    if not resuming:
        check_free(out)
    _check_plugins(settings)
    check_model(settings)
    chosen = chosen_tasks(tasks, settings)
    settings = _with_its_limits(settings, RunFolder(out)) if resuming else settings
    recipe = settings.model_dump(mode="json")

    async with AsyncExitStack() as stack:
        if resuming:
            run = stack.enter_context(RunWriter(out))
            _refuse_changes(run, recipe, chosen)
        runner = await stack.enter_async_context(open_runner(settings))
        actor, identity = await stack.enter_async_context(open_subject(settings))
        if not resuming:
            _store_tasks(out, chosen)
            run = stack.enter_context(RunWriter.create(out, recipe, "eval"))
        stored = TaskFile(run.tasks_path)
        _start(run, stored, settings, identity)
        await _Player(run, runner, actor, stored, settings).play()
        return write_reports(run, stored)


def _with_its_limits(settings: BaselineSettings, run: RunFolder) -> BaselineSettings:
    """The default limits were lower in release 0.1. An evaluation goes on with its own."""
    stored, limits = run.recipe.get("sandbox", {}).get("limits", {}), settings.sandbox.limits
    sandbox = settings.sandbox.model_copy(update={"limits": limits.with_defaults(stored)})
    return settings.model_copy(update={"sandbox": sandbox})


def _check_plugins(settings: BaselineSettings) -> None:
    plugins.settings_of("agent", settings.agent)
    if settings.grader:
        plugins.settings_of("grader", settings.grader)
    if trained := run_of(settings.model.name):
        agent = trained.recipe.get("agent", {}).get("name")
        if agent not in (None, settings.agent.name) and "agent" not in settings.model_fields_set:
            remedy = f"add --recipe {trained.path} or --agent {agent}"
            log.warning("%s was trained with another agent; %s", trained.path, remedy)


def _store_tasks(out: Path, chosen: Sequence[Task]) -> None:
    path = out / "tasks.jsonl"
    if not path.exists():
        with writing(path):
            write_tasks(path, chosen)
    elif not _same(TaskFile(path), chosen):  # the user's own file, and not what a kill left
        raise InputError(f"{out} holds another tasks.jsonl; choose a new or empty folder")


def _same(stored: Sequence[Task], chosen: Sequence[Task]) -> bool:
    return len(stored) == len(chosen) and all(
        old.model_dump_json() == new.model_dump_json()
        for old, new in zip(stored, chosen, strict=True)
    )


def _refuse_changes(run: RunFolder, recipe: dict[str, Any], chosen: Sequence[Task]) -> None:
    if run.kind != "eval":
        raise InputError(f"{run.path} holds a training run; choose another --out")
    if changes := differences(run.recipe, recipe, ignore=keys_with(Trait.EVAL_RESUMES)):
        raise _changed(run, "; ".join(changes))
    if not _same(TaskFile(run.tasks_path), chosen):
        raise _changed(run, "the tasks are not the same")


def _changed(run: RunFolder, difference: str) -> InputError:
    return InputError(
        f"cannot resume {run.path}: {difference}. Undo the change, or choose another --out"
    )


def _start(
    run: RunWriter, tasks: TaskFile, settings: BaselineSettings, identity: dict[str, str]
) -> None:
    if started := run.events("started"):
        if changes := differences(started[0]["identity"], identity):
            raise _changed(run, f"the model's {changes[0]}")
        run.event("resumed")
        return
    models = [settings.model.name, *settings.trained_in] if needs_model(settings.agent) else []
    ancestry = lineage(models, tasks)
    if seen := ancestry["trained_on"]:
        log.warning("the model was trained on %d of these tasks, so `gate` will refuse", len(seen))
    run.event(
        "started",
        model=identity.get("served_name", settings.model.name),
        identity=identity,
        agent=settings.agent.name,
        tasks_digest=tasks.digest,
        hint=Selection.of(tasks, "all").hints(),
        episodes=len(tasks) * settings.samples,
        **ancestry,
    )
    run.commit()


class _Player:
    """Plays in batches, so that neither tasks nor outcomes pile up in memory."""

    def __init__(
        self,
        run: RunWriter,
        runner: Runner,
        actor: Actor,
        tasks: TaskFile,
        settings: BaselineSettings,
    ) -> None:
        self._run, self._runner, self._actor = run, runner, actor
        self._tasks, self._settings = tasks, settings
        self._before = {row["id"]: row for row in latest(run.episodes(outcomes=False))}
        graded = [row for row in self._before.values() if not row["fault"]]
        self._done, self._faults = len(graded), 0
        self._resolved = sum(row["reason"] == "resolved" for row in graded)
        self._environments: set[str] = set()
        self._told = time.monotonic()

    async def play(self) -> None:
        # Untried ones first, so that episodes that always fault cannot block a resume.
        groups = (group for faulted in (False, True) for group in self._pending(faulted))
        size = max(1, _WAVES_PER_COMMIT * self._runner.width // self._settings.samples)
        fault = None
        while batch := list(islice(groups, size)):
            if fault:
                raise PatchgymError(
                    f"a whole batch of episodes faulted, the last at {fault.stage}: "
                    f"{fault.cause}. Mend that, then add --resume"
                )
            await self._record_environments(group[0].task for group in batch)
            jobs = [job for group in batch for job in group]
            attempts = self._settings.attempts
            outcomes = await play_jobs(self._runner, self._actor, jobs, attempts, self._record)
            self._run.commit()
            fault = outcomes[-1].fault if all(outcome.fault for outcome in outcomes) else None

    def _pending(self, faulted: bool) -> Iterator[list[Job]]:
        def is_due(row: LogRecord | None) -> bool:
            return bool(row and row["fault"]) if faulted else row is None

        for position in range(len(self._tasks)):
            name, every = f"{position:06d}", range(self._settings.samples)
            if samples := [at for at in every if is_due(self._before.get(f"{name}.{at}"))]:
                yield jobs_of(self._tasks[position], name, samples, self._settings.seed)

    async def _record_environments(self, tasks: Iterable[Task]) -> None:
        async def record(task: Task) -> None:
            environment = task.environment
            key = key_of(environment.model_dump_json())
            if task.kind != "prompt" and key not in self._environments:
                self._environments.add(key)
                with suppress(FaultError):  # its episodes will report it
                    digest = await self._runner.bench.environment_digest(task)
                    name = environment.source or environment.image or key
                    self._run.event("environment", name=name, digest=digest)

        await map_bounded(record, list(tasks), 4)

    def _record(self, job: Job, outcome: Outcome) -> None:
        self._run.episode(outcome, phase="eval", **grouping_of(job.task))
        self._done += 1
        self._faults += outcome.fault is not None
        self._resolved += bool(outcome.grade and outcome.grade.resolved)
        if time.monotonic() - self._told > _PROGRESS_EVERY_S:
            self._told, total = time.monotonic(), len(self._tasks) * self._settings.samples
            counts = self._done, total, self._resolved, self._faults
            log.info("%d of %d episodes: %d resolved, %d faults", *counts)
