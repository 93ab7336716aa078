"""The sampler that runs in the trainer's process, on the CPU or on one CUDA device."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from patchgym.concurrency import release_math_threads
from patchgym.errors import FaultError, faults_as
from patchgym.models.settings import ModelSettings
from patchgym.protocols import Weights
from patchgym.records import Sample, SampleRequest
from patchgym.sampling.gate import Gate
from patchgym.sampling.settings import EmbeddedSettings

if TYPE_CHECKING:
    from patchgym.sampling.draw import Draft
    from patchgym.sampling.engines import Counters
    from patchgym.sampling.worker import Worker

T = TypeVar("T")


class EmbeddedSampler:
    """Batches calls as they arrive. The model runs on a thread of its own, a step at a time."""

    Settings = EmbeddedSettings

    def __init__(self, settings: EmbeddedSettings, model: ModelSettings) -> None:
        self.settings, self.model = settings, model
        self.version = 0
        self._gate = Gate()
        self._thread = ThreadPoolExecutor(1, "patchgym-sampler")
        self._worker: Worker
        self._arriving: dict[Draft, asyncio.Future[None]] = {}
        self._calls: dict[Draft, asyncio.Future[None]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._stepped = asyncio.Event()

    @property
    def counters(self) -> Counters:
        return self._worker.counters

    @property
    def cache_tokens(self) -> int | None:
        """Known from the first call on. Without a prefix tree, nothing stays between calls."""
        limits = self._worker.limits
        return limits.cache_tokens if limits and self._worker.shares_prefixes else None

    @property
    def can_score(self) -> bool:
        """Many replies cost little only where they share one prefix tree."""
        return self._worker.shares_prefixes

    async def start(self) -> None:
        from patchgym.sampling.worker import Worker, flush_denormals  # imports torch

        await self._run(flush_denormals)
        self._worker = await self._run(Worker, self.settings, self.model)
        self._gate.closed = None

    async def sample(self, request: SampleRequest) -> Sample:
        async with self._gate.passing():
            draft = self._worker.draft(request)
            await self._enter(draft)
            return self._finished(draft)

    async def sample_stream(self, request: SampleRequest) -> AsyncGenerator[Sample]:
        """The sample so far, whenever it has grown, and then whole. Closing it ends the call."""
        async with self._gate.passing():
            draft = self._worker.draft(request)
            over, shown = self._enter(draft), 0
            try:
                while not over.done():
                    await self._stepped.wait()
                    # The thread draws on meanwhile, and adds each log-prob after its token.
                    if not over.done() and len(logprobs := tuple(draft.logprobs)) > shown:
                        shown = len(logprobs)
                        yield Sample(tuple(draft.tokens[:shown]), logprobs, "length", self.version)
            finally:
                over.cancel()
            yield self._finished(draft)

    async def forget(self) -> None:
        async with self._gate.held():
            await self._run(self._worker.forget)

    async def pause(self) -> None:
        async with self._gate.held():
            self._gate.closed = "it is paused until the next weights are published"
            await self._run(self._worker.rest)
            await self._run(release_math_threads)

    async def publish(self, weights: Weights, version: int) -> None:
        async with self._gate.publishing(version):
            await self._run(self._worker.load, weights)
            self.version = version

    async def close(self) -> None:
        self._gate.closed = "the sampler was closed"
        for over in (self._arriving | self._calls).values():
            if not over.done():
                over.set_result(None)
        self._wake_streams()
        if self._driver:
            await self._driver
        if hasattr(self, "_worker"):
            await self._run(self._worker.unload)

    def _enter(self, draft: Draft) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        if not self._arriving:
            loop.call_soon(self._join)  # after all that runs in this turn of the loop
        self._arriving[draft] = loop.create_future()
        return self._arriving[draft]

    def _finished(self, draft: Draft) -> Sample:
        if draft.error or not draft.finish:
            raise draft.error or FaultError("sampler", "the sampler was closed")
        return Sample(tuple(draft.tokens), tuple(draft.logprobs), draft.finish, self.version)

    def _wake_streams(self) -> None:
        self._stepped.set()
        self._stepped.clear()

    def _join(self) -> None:
        self._calls |= self._arriving
        self._arriving = {}
        if not self._driver or self._driver.done():
            self._driver = asyncio.create_task(self._drive())

    async def _drive(self) -> None:
        while drafts := [draft for draft, over in self._calls.items() if not over.done()]:
            await self._run(self._worker.step, drafts)
            for draft in drafts:
                if draft.is_over and not self._calls[draft].done():
                    self._calls[draft].set_result(None)
            self._calls = {draft: over for draft, over in self._calls.items() if not over.done()}
            self._wake_streams()
        self._calls = {}
        self._thread.submit(release_math_threads)

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        release_math_threads()  # the learner's, if it has run on this thread
        with faults_as("sampler"):
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
