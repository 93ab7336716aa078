"""Sandboxes for one trusted test run after another. Each is kept while its tree stays clean."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

from patchgym.environments import trees
from patchgym.grading.readers import Digests, reader_of
from patchgym.grading.repair import RepairGrader
from patchgym.grading.staging import paths_of
from patchgym.languages.runs import Observation
from patchgym.patches import Changes
from patchgym.protocols import Sandbox
from patchgym.records import Task
from patchgym.tasks.workbench import Workbench


class _Kept(NamedTuple):
    sandbox: Sandbox
    lease: AsyncExitStack
    clean: Digests


class ReusedSandboxes:
    """For tasks of one environment. With `reuses` off, every run gets a fresh sandbox."""

    def __init__(self, bench: Workbench, reuses: bool) -> None:
        self.reuses, self._bench, self._grader = reuses, bench, RepairGrader()
        self._idle: list[_Kept] = []
        # Or a run could wait for room that an idle sandbox holds.
        self._room = asyncio.Semaphore(bench.sandboxes.capacity)

    async def observe(
        self, task: Task, *, only: list[str] | None = None, coverage: bool = False
    ) -> Observation:
        """Of the buggy tree."""
        fresh = partial(self._borrowed if self.reuses else self._bench.fresh, task)
        return await self._grader.observe(
            task, b"", fresh, only=only, coverage=coverage, again=self.reuses
        )

    async def aclose(self) -> None:
        async with AsyncExitStack() as leases:
            while self._idle:
                await leases.enter_async_context(self._idle.pop().lease)

    @asynccontextmanager
    async def _borrowed(self, task: Task) -> AsyncIterator[Sandbox]:
        async with self._room, AsyncExitStack() as lease:
            if self._idle:
                sandbox, held, clean = self._idle.pop()
                await lease.enter_async_context(held)
            else:
                sandbox = await lease.enter_async_context(self._bench.fresh(task, renewed=True))
                clean = await reader_of(sandbox, "setup").digests()
            reader, touched = reader_of(sandbox, "setup"), {*paths_of(task.bug), *task.files}
            before: Changes = dict.fromkeys(touched)
            before |= await reader.read(sorted(touched), trees.MAX_TREE_BYTES)
            yield sandbox
            undone = (
                not before or not (await trees.run_script(sandbox, *trees.delivery(before))).status
            )
            if undone and await reader.digests() == clean:
                self._idle.append(_Kept(sandbox, lease.pop_all(), clean))
