"""Where each episode's Model comes from: a sampler of ours, or somebody's endpoint."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol, cast

import httpx

from patchgym.agents.endpoint import EndpointModel
from patchgym.agents.model import Budgets, RecordingModel
from patchgym.chat.template import Chat
from patchgym.protocols import Model, Sampler
from patchgym.records import Call, Task
from patchgym.rollout.rounds import Rounds
from patchgym.sampling.settings import SamplingSettings

_ENDPOINT_TIMEOUT_S = 1800


@dataclass(frozen=True)
class Job:
    """One episode to run."""

    task: Task
    id: str
    sample: int
    seed: int

    @property
    def group(self) -> tuple[str, str]:
        """A batch can hold the same task twice, as two groups."""
        return self.task.id, self.id.removesuffix(f".{self.sample}")


class RecordedModel(Model, Protocol):
    calls: list[Call]


class Actor(Protocol):
    deterministic: bool

    def model(self, job: Job, budgets: Budgets) -> AbstractAsyncContextManager[RecordedModel]: ...


class SamplerActor:
    def __init__(
        self, sampler: Sampler, chat: Chat, sampling: SamplingSettings, deterministic: bool = False
    ) -> None:
        self.sampler = sampler
        self.chat = chat
        self.sampling = sampling
        self.deterministic = deterministic
        self._rounds = Rounds(sampler.sample)

    @asynccontextmanager
    async def model(self, job: Job, budgets: Budgets) -> AsyncIterator[RecordedModel]:
        # A model only ever samples, which is all that Rounds can do.
        sampler = cast(Sampler, self._rounds) if self.deterministic else self.sampler
        with self._rounds.seat(job.id) if self.deterministic else nullcontext():
            yield RecordingModel(
                sampler, self.chat, self.sampling, budgets, episode=job.id, seed=job.seed
            )


class EndpointActor:
    deterministic = False

    def __init__(
        self, url: str, name: str, sampling: SamplingSettings, api_key: str | None = None
    ) -> None:
        self._url = url
        self._name = name
        self._sampling = sampling
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._tls = httpx.create_ssl_context()  # slow to make, so once and not for each client

    @asynccontextmanager
    async def model(self, job: Job, budgets: Budgets) -> AsyncIterator[RecordedModel]:
        async with httpx.AsyncClient(
            base_url=self._url, headers=self._headers, timeout=_ENDPOINT_TIMEOUT_S, verify=self._tls
        ) as client:
            yield EndpointModel(client, self._name, self._sampling, budgets, seed=job.seed)
