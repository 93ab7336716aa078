"""Where each episode's Model comes from: a sampler of ours, or somebody's endpoint."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self, cast

import httpx

from patchgym.agents.attempts import Attempts
from patchgym.agents.endpoint import EndpointModel
from patchgym.agents.model import Budgets, Ledger, RecordingModel
from patchgym.chat.template import Chat
from patchgym.protocols import Model, Sampler
from patchgym.records import Call, Sample, SampleRequest, Task, Try
from patchgym.sampling.admission import Admission
from patchgym.sampling.settings import SamplingSettings

_ENDPOINT_TIMEOUT_S = 1800


@dataclass(frozen=True)
class Job:
    """One episode to run."""

    task: Task
    id: str
    sample: int
    seed: int
    attempts: Attempts | None = None

    @property
    def group(self) -> tuple[str, str]:
        """A batch can hold the same task twice, as two groups."""
        return self.task.id, self.id.removesuffix(f".{self.sample}")


class RecordedModel(Model, Protocol):
    calls: list[Call]
    tries: list[Try]


class Actor(Protocol):
    deterministic: bool

    def model(self, job: Job, budgets: Budgets) -> AbstractAsyncContextManager[RecordedModel]: ...


@dataclass
class SamplerActor:
    sampler: Sampler
    chat: Chat
    sampling: SamplingSettings
    deterministic: bool = False

    def __post_init__(self) -> None:
        self._rounds, self._admission = Rounds(self.sampler), Admission(self.sampler)

    @asynccontextmanager
    async def model(self, job: Job, budgets: Budgets) -> AsyncIterator[RecordedModel]:
        with (
            self._rounds.seat(job.id)
            if self.deterministic
            else self._admission.seat(job.group, budgets.calls, budgets.context)
        ) as seat:
            sampler = cast(Sampler, seat)  # a model only ever samples, which is all that it can do
            yield RecordingModel(self.sampling, budgets, job.seed, self.chat, sampler, job.id)


class NoActor:
    """For an agent that needs no model."""

    deterministic = False

    @asynccontextmanager
    async def model(self, job: Job, budgets: Budgets) -> AsyncIterator[RecordedModel]:
        yield cast(RecordedModel, Ledger(SamplingSettings(), budgets, job.seed))


class EndpointActor:
    deterministic = False

    def __init__(self, url: str, name: str, sampling: SamplingSettings, headers: dict[str, str]):
        self._name, self._sampling = name, sampling
        tls = httpx.create_ssl_context()  # slow to make, so once and not for each client
        self._client = partial(httpx.AsyncClient, base_url=url, headers=headers, verify=tls)

    @asynccontextmanager
    async def model(self, job: Job, budgets: Budgets) -> AsyncIterator[RecordedModel]:
        async with self._client(timeout=_ENDPOINT_TIMEOUT_S) as client:
            yield EndpointModel(self._sampling, budgets, job.seed, client, self._name)


class Rounds:
    """Holds calls back until every seated episode has one waiting, then sends them sorted.

    A batch's shape changes float bits, so in deterministic mode arrival order must not set it.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._seated: Counter[str] = Counter()
        self._waiting: list[tuple[SampleRequest, asyncio.Future[Sample]]] = []
        self._round: asyncio.Task[None] | None = None
        self._check_due = False

    @property
    def can_score(self) -> bool:
        return getattr(self._sampler, "can_score", False)

    @contextmanager
    def seat(self, episode: str) -> Iterator[Self]:
        self._seated[episode] += 1
        try:
            yield self
        finally:
            self._seated[episode] -= 1
            if not self._seated[episode]:
                del self._seated[episode]
            self._check_soon()

    async def sample(self, request: SampleRequest) -> Sample:
        answer: asyncio.Future[Sample] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, answer))
        self._check_soon()
        return await answer

    def _check_soon(self) -> None:
        # Not at once: episodes that were started together may not have taken their seats yet.
        if not self._check_due:
            self._check_due = True
            asyncio.get_running_loop().call_soon(self._check)

    def _check(self) -> None:
        self._check_due = False
        if len(self._waiting) < len(self._seated):  # spares reading all calls at each arrival
            return
        self._waiting = [
            (request, answer) for request, answer in self._waiting if not answer.done()
        ]
        ready = {request.episode for request, _ in self._waiting}
        if ready and ready >= self._seated.keys() and self._round is None:
            calls = sorted(self._waiting, key=lambda call: (call[0].episode, call[0].seed))
            self._waiting = []
            self._round = asyncio.create_task(self._play(calls))

    async def _play(self, calls: list[tuple[SampleRequest, asyncio.Future[Sample]]]) -> None:
        results = await asyncio.gather(
            *(self._sampler.sample(request) for request, _ in calls), return_exceptions=True
        )
        for (_, answer), result in zip(calls, results, strict=True):
            if answer.done():
                continue
            if isinstance(result, BaseException):
                answer.set_exception(result)
            else:
                answer.set_result(result)
        self._round = None
        self._check_soon()
