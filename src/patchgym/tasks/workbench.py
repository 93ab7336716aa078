"""Joins a task to its environment, its sandboxes and its grader."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from patchgym import plugins
from patchgym.environments.cache import key_of
from patchgym.environments.prepared import Prepared
from patchgym.environments.tools import in_thread
from patchgym.errors import faults_as
from patchgym.languages.containers import build_in_container
from patchgym.languages.registry import language_named
from patchgym.overrides import Overrides, apply_overrides
from patchgym.plugins import Choice
from patchgym.progress import reporting
from patchgym.protocols import Grader, Sandbox
from patchgym.records import Environment, Grade, SandboxSpec, Submission, Task
from patchgym.sandbox.pool import Sandboxes, SandboxSettings
from patchgym.settings import Settings
from patchgym.tasks.examples.files import buggy_files
from patchgym.tasks.selection import only_for_sft

# These images activate their tools only in a login shell.
_DATASET_IMAGE_ENV = {
    "PATH": "/opt/miniconda3/envs/testbed/bin:/usr/local/go/bin",
    "CONDA_DEFAULT_ENV": "testbed",
}


def environments_of(task: Task) -> str:
    """The same for tasks that share all that has to be prepared."""
    environments = filter(None, (task.environment, task.tests.environment))
    return key_of(*(environment.model_dump_json() for environment in environments))


class Workbench:
    """Prepares each environment once, on first use, and leases sandboxes of it."""

    def __init__(self, sandboxes: Sandboxes, grader: Grader | None = None) -> None:
        self.sandboxes = sandboxes
        self._grader = grader
        self._default_graders: dict[str, Grader] = {}
        self._prepared: dict[str, Prepared] = {}
        self._preparing: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def grader_for(self, task: Task) -> Grader:
        if self._grader is not None:
            return self._grader
        name = "flag" if task.kind == "flag" else "tests"
        if name not in self._default_graders:
            self._default_graders[name] = plugins.build("grader", Choice(name=name))
        return self._default_graders[name]

    async def prepare(self, task: Task) -> SandboxSpec:
        """Build or pull the task's environment, unless that is done."""
        return (await self._environment(task)).for_agent

    async def environment_digest(self, task: Task) -> str:
        """Changes with the tree, the Python, any installed version, or the image."""
        return (await self._environment(task)).digest

    @asynccontextmanager
    async def fresh(
        self, task: Task, on_pulse: Callable[[bool], None] | None = None, *, renewed: bool = False
    ) -> AsyncIterator[Sandbox]:
        """A sandbox of the clean environment, for the trusted side only."""
        spec = (await self._environment(task)).for_grading
        async with self.sandboxes.lease(spec, renewed=renewed) as sandbox:
            if on_pulse:
                on_pulse(False)
                getattr(sandbox, "on_pulse", []).append(on_pulse)
            yield sandbox

    @asynccontextmanager
    async def staged(
        self, task: Task, mounts: Mapping[str, Path] = {}
    ) -> AsyncIterator[tuple[Task, Sandbox]]:
        """The sandbox where the agent stands, and the task as this episode has it."""
        spec = await self.prepare(task)
        spec = replace(spec, mounts={**spec.mounts, **mounts})
        # The agent has a clock of its own, which stops while the model thinks.
        async with self.sandboxes.lease(spec, renewed=True) as sandbox:
            with faults_as("setup"):
                staged = await self.grader_for(task).stage(task, sandbox)
            yield staged, sandbox

    @asynccontextmanager
    async def example(
        self, task: Task, mounts: Mapping[str, Path] = {}
    ) -> AsyncIterator[tuple[Task, Sandbox]]:
        """As `staged`, for an unvalidated example, which gets its buggy files and nothing else."""
        files = await in_thread(buggy_files, task)
        spec = SandboxSpec(task.environment.workdir, None, mounts=dict(mounts))
        async with self.sandboxes.lease(spec, renewed=True) as sandbox:
            with faults_as("setup"):
                for path, data in files.items():
                    await sandbox.write(path, data)
            yield task, sandbox

    async def freeze(self, task: Task, sandbox: Sandbox, answer: str | None) -> Submission:
        """Stop what the agent left running, and copy its work out."""
        with faults_as("grader"):
            await sandbox.stop_processes()
            return await self.grader_for(task).freeze(task, sandbox, answer)

    async def grade(
        self, task: Task, submission: Submission, on_pulse: Callable[[bool], None] | None = None
    ) -> Grade:
        """`on_pulse` is told each second whether the tests only wait."""
        fresh = partial(self.fresh, task, on_pulse)
        with faults_as("grader"):
            return await self.grader_for(task).grade(task, submission, fresh)

    async def _environment(self, task: Task) -> Prepared:
        if task.kind == "unvalidated":
            raise only_for_sft(f"{task.id} is an unvalidated example")
        key = environments_of(task)
        async with self._preparing[key]:
            if key not in self._prepared:
                doing = f"preparing the environment of {task.repo or task.id}"
                with faults_as("setup"), reporting(doing):
                    prepared = await self._build(task.environment)
                    if task.tests.environment:
                        own = await self._build(task.tests.environment)
                        digest = key_of(prepared.digest, own.digest)
                        prepared = replace(prepared, for_grading=own.for_grading, digest=digest)
                    self._prepared[key] = prepared
        return self._prepared[key]

    async def _build(self, environment: Environment) -> Prepared:
        if environment.source is not None:
            if self.sandboxes.images_only:
                return await build_in_container(environment, self.sandboxes)
            return await in_thread(language_named(environment.language).build, environment)
        image = None
        if environment.image or environment.context:
            image = await self.sandboxes.prepare_image(environment)
        env = {} if environment.layout == "plain" else _DATASET_IMAGE_ENV
        spec = SandboxSpec(environment.workdir, image, env=env)
        return Prepared(spec, spec, image or key_of("bare"))


class GraderChoice(Choice):
    name: str = "tests"
    """`tests`, `flag`, or a plugin. Without a `[grader]` table, each task's kind decides."""


class BenchSettings(Settings):
    sandbox: SandboxSettings = SandboxSettings()
    """Where the tests run."""
    grader: GraderChoice | None = None
    """By default, the one for each task's kind."""


@asynccontextmanager
async def open_bench(overrides: Overrides = None) -> AsyncIterator[Workbench]:
    """For work without episodes: the default sandbox and graders, changed by `overrides`."""
    settings = BenchSettings.check(apply_overrides({}, overrides), "--set")
    grader = plugins.build("grader", settings.grader) if settings.grader else None
    async with Sandboxes(settings.sandbox) as sandboxes:
        yield Workbench(sandboxes, grader)
