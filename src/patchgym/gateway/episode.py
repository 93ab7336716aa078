"""One episode behind the gateway: each distinct request becomes one call of its Model."""

import asyncio
import hashlib
import json
import secrets
from dataclasses import dataclass

from patchgym.chat.messages import user
from patchgym.errors import BudgetSpent, PatchgymError, faults_as
from patchgym.gateway.wire import OVERFLOW, Query, Refusal, Show
from patchgym.protocols import Model
from patchgym.records import Reply

_MOST_REPEATS = 16


@dataclass
class _Answer:
    task: asyncio.Task[Reply]
    waiting: int = 0
    asked: int = 0


class EpisodeResponder:
    """The run's sampling settings hold, whatever a request asks for."""

    def __init__(self, model: Model) -> None:
        self.token = f"sk-{secrets.token_hex(24)}"
        self._model = model
        self._context: int | None = None
        self._answers: dict[bytes, _Answer] = {}
        self.over = asyncio.Event()
        """Set once no further call can succeed, or count."""
        self.fault: PatchgymError | None = None
        self.spent: BudgetSpent | None = None
        """An overflow of the context is forgotten if the agent recovers from it."""
        self.answered = False

    async def reply(self, query: Query, show: Show | None) -> Reply:
        """The call ends with the last one who waits for it. Nothing is shown early: an agent
        could act on that and leave, and its tokens would be in no Call."""
        if self.over.is_set():
            raise _refusal(self.fault or self.spent)
        # A retry gets the first answer again, so that nothing is trained on twice.
        key = _digest(query)
        if key not in self._answers:
            self._answers[key] = _Answer(asyncio.create_task(self._call(query)))
        answer = self._answers[key]
        answer.asked += 1
        if answer.asked > _MOST_REPEATS:
            raise self._note(BudgetSpent("calls"))
        answer.waiting += 1
        try:
            return await asyncio.shield(answer.task)
        finally:
            answer.waiting -= 1
            if not answer.waiting and not _succeeded(answer.task):
                del self._answers[key]
                answer.task.cancel()

    def count(self, query: Query) -> int:
        """The tokens of a prompt. Until a reply shows the context's size, less an empty one's."""
        context = self._context or self._room(Query([user("")], [], None))
        return max(context - self._room(query), 0)

    def _room(self, query: Query) -> int:
        return self._model.room(query.messages, tools=query.tools)

    async def _call(self, query: Query) -> Reply:
        # Apart from the call, where an InputError would mean that the run is set up wrongly.
        room = self._room(query)
        if room <= 0:  # the call would find the same, after tokenising megabytes once more
            raise self._note(BudgetSpent("context"))
        try:
            with faults_as("sampler"):
                reply = await self._model.chat(
                    query.messages, tools=query.tools, max_tokens=query.max_tokens
                )
        except (PatchgymError, BudgetSpent) as error:
            raise self._note(error) from None
        self.answered = True
        self._context = self._context or room + reply.prompt_tokens
        if not self.over.is_set():
            self.spent = None
        return reply

    def _note(self, problem: PatchgymError | BudgetSpent) -> Refusal:
        if isinstance(problem, PatchgymError):
            self.fault = self.fault or problem
        elif not self.over.is_set():
            self.spent = problem
        if not _is_overflow(problem):
            self.over.set()
        return _refusal(problem)


def _refusal(problem: PatchgymError | BudgetSpent | None) -> Refusal:
    if isinstance(problem, PatchgymError):
        return Refusal("fault", str(problem))
    if _is_overflow(problem):
        return Refusal("context", OVERFLOW)
    return Refusal("budget", f"the episode's budget of {problem} is spent")


def _is_overflow(problem: object) -> bool:
    return isinstance(problem, BudgetSpent) and problem.budget == "context"


def _succeeded(task: asyncio.Task[Reply]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None


def _digest(query: Query) -> bytes:
    asked = [query.messages, query.tools, query.max_tokens]
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).digest()
