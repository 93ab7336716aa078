"""The model as an episode sees it: held to its budgets, with every call recorded."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import starmap

from pydantic import Field

from patchgym.chat.codec import whole_characters
from patchgym.chat.history import History
from patchgym.chat.messages import assistant
from patchgym.chat.template import Chat, Prompt
from patchgym.errors import BudgetSpent, faults_as
from patchgym.protocols import Sampler
from patchgym.records import Call, Message, Reply, SampleRequest, Tool, Try, derive_seed
from patchgym.sampling.settings import SamplingSettings
from patchgym.settings import Settings

_REPORT_CHARS = 2000


class Budgets(Settings):
    calls: int = Field(default=48, ge=1)
    """The most model calls in an episode."""
    tokens: int = Field(default=32768, ge=1)
    """The most tokens sampled in an episode, over all its calls."""
    context: int = Field(default=32768, ge=2)
    """The most tokens in one call, prompt and reply together."""
    time_s: float = Field(default=1800.0, gt=0)
    """The most seconds that the agent may take."""


@dataclass
class Ledger:
    """An episode's calls, and what they leave of its budgets."""

    sampling: SamplingSettings
    budgets: Budgets
    seed: int

    def __post_init__(self) -> None:
        self.calls: list[Call] = []
        self.tries: list[Try] = []
        self._started = 0
        self._running: list[int] = []  # the token limits of calls in flight

    @property
    def can_score(self) -> bool:
        return False

    async def score(
        self, messages: Sequence[Message], replies: Sequence[str], *, base: bool = False
    ) -> list[tuple[float, ...]]:
        return [() for _ in replies]

    def note_unparsed(self, reply: Reply) -> None:
        for number, call in reversed(list(enumerate(self.calls))):
            if call.turn[-1] == reply.message:
                self.calls[number] = call.model_copy(update={"unparsed": True})
                return

    def note(self, tried: Try) -> None:
        call = len(self.calls) - 1 if self.calls else None
        report = whole_characters(tried.report[:_REPORT_CHARS])
        self.tries.append(tried.model_copy(update={"call": call, "report": report}))

    @contextmanager
    def _call(self, room: int, max_tokens: int | None) -> Iterator[tuple[int, int, int]]:
        """Reserve a call, and give its number, its seed and how many tokens it may sample."""
        spent = sum(call.token_counts[1] for call in self.calls) + sum(self._running)
        if len(self.calls) + len(self._running) >= self.budgets.calls:
            raise BudgetSpent("calls")
        if spent >= self.budgets.tokens:
            raise BudgetSpent("tokens")
        if room <= 0:
            raise BudgetSpent("context")
        limit = min(self.sampling.max_tokens, self.budgets.tokens - spent, room)
        limit = limit if max_tokens is None else max(1, min(limit, max_tokens))
        number, self._started = self._started, self._started + 1
        self._running.append(limit)
        try:
            yield number, derive_seed(self.seed, number), limit
        finally:
            self._running.remove(limit)


@dataclass
class ChatModel(Ledger, ABC):
    """Renders a prompt, has a subclass draw the ids, and records the Call."""

    template: Chat

    def __post_init__(self) -> None:
        super().__post_init__()
        self._history = History(self.template, self.budgets.calls, self.budgets.context)

    def room(self, messages: Sequence[Message], *, tools: Sequence[Tool] = ()) -> int:
        return self.budgets.context - len(self._history.prompt(messages, tools).ids)

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        max_tokens: int | None = None,
    ) -> Reply:
        prompt = self._history.prompt(messages, tools)
        room = self.budgets.context - len(prompt.ids)
        with self._call(room, max_tokens) as (number, seed, limit):
            call = await self._draw(prompt, seed, limit)
        reply, call = self._history.record(prompt, call, number)
        self.calls.append(call)
        return reply

    @abstractmethod
    async def _draw(self, prompt: Prompt, seed: int, limit: int) -> Call:
        """A Call of at most `limit` tokens."""


@dataclass
class RecordingModel(ChatModel):
    """The policy. Each Call keeps the ids and log-probs that the sampler had."""

    sampler: Sampler
    episode: str

    @property
    def can_score(self) -> bool:
        return getattr(self.sampler, "can_score", False)

    async def score(
        self, messages: Sequence[Message], replies: Sequence[str], *, base: bool = False
    ) -> list[tuple[float, ...]]:
        prompt = self._history.prompt(messages)

        async def score(number: int, reply: str) -> tuple[float, ...]:
            ids = self.template.completion(prompt, assistant(reply))
            if not self.can_score or len(prompt.ids) + len(ids) >= self.budgets.context:
                return ()
            whole = prompt.ids.then(ids).whole()
            request = SampleRequest(
                whole, 1, number, episode=self.episode, scored=len(ids), base=base
            )
            with faults_as("sampler"):
                return (await self.sampler.sample(request)).logprobs

        return await asyncio.gather(*starmap(score, enumerate(replies)))

    async def _draw(self, prompt: Prompt, seed: int, limit: int) -> Call:
        request = SampleRequest(
            prompt_ids=prompt.ids.whole(),
            max_tokens=limit,
            seed=seed,
            stop_ids=self.template.stop_ids,
            temperature=self.sampling.temperature,
            top_p=self.sampling.top_p,
            episode=self.episode,
        )
        with faults_as("sampler"):
            sample = await self.sampler.sample(request)
        return prompt.call(sample)
