"""Runs an agent program, and tells its own doing from the infrastructure's."""

import asyncio
import logging
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from patchgym.chat.codec import whole_characters
from patchgym.errors import BudgetSpent, InputError, PatchgymError, describe
from patchgym.protocols import AgentProgram, Model, Sandbox
from patchgym.records import Message, Reply, Task, Tool, Try

log = logging.getLogger(__name__)


async def run_agent(
    agent: AgentProgram, task: Task, sandbox: Sandbox, model: Model, time_s: float
) -> tuple[str | None, str]:
    """The agent's answer, and why it ended. Raises only for what the policy cannot have caused."""
    answer, ended = None, "finished"
    clock = asyncio.timeout(time_s)
    watched = _WatchedModel(model, clock)
    try:
        async with clock:
            answer = await agent(task.model_copy(update={"secrets": ()}), sandbox, watched)
    except BudgetSpent as spent:
        ended = spent.budget
    except PatchgymError:
        raise
    except Exception as error:
        if clock.expired():
            ended = "time"
        elif watched.answered or watched.failure:
            # A reply may have provoked this. As a fault it would be the policy's way out of a 0.
            ended = "crashed"
            log.warning("the agent crashed on %s with %s", task.id, _type_and_place(error))
        else:
            raise InputError(
                f"the agent failed on {task.id} before its first call: {describe(error)}. "
                "Set PATCHGYM_TRACEBACK=1 to see where"
            ) from error
    if watched.failure:  # even if the agent caught it
        raise watched.failure
    return (None if answer is None else whole_characters(str(answer))), ended


def _type_and_place(error: Exception) -> str:
    """The last line that ran in the agent's own file. The message could quote a secret."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [f"{at.filename}:{at.lineno}" for at in frames if at.filename == frames[0].filename]
    return " at ".join([type(error).__name__, *own[-1:]])


class _WatchedModel:
    """Stops the agent's clock while it waits, so that a busy sampler never costs it reward."""

    def __init__(self, model: Model, clock: asyncio.Timeout) -> None:
        self._model = model
        self._clock = clock
        self._calls_in_flight = 0
        self._time_left: float | None = None
        self.answered = False
        self.failure: PatchgymError | None = None

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        max_tokens: int | None = None,
    ) -> Reply:
        with self._waiting():
            reply = await self._model.chat(messages, tools=tools, max_tokens=max_tokens)
        self.answered = True
        if reply.malformed:
            self.note_unparsed(reply)
        return reply

    def note_unparsed(self, reply: Reply) -> None:
        self._model.note_unparsed(reply)

    @property
    def can_score(self) -> bool:
        return self._model.can_score

    async def score(
        self, messages: Sequence[Message], replies: Sequence[str], *, base: bool = False
    ) -> list[tuple[float, ...]]:
        with self._waiting():
            return await self._model.score(messages, replies, base=base)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._count_call(+1)
        try:
            yield
        except PatchgymError as error:
            self.failure = self.failure or error
            raise
        finally:
            self._count_call(-1)

    def room(self, messages: Sequence[Message], *, tools: Sequence[Tool] = ()) -> int:
        return self._model.room(messages, tools=tools)

    def note(self, tried: Try) -> None:
        self._model.note(tried)

    def _count_call(self, change: int) -> None:
        self._calls_in_flight += change
        now, deadline = asyncio.get_running_loop().time(), self._clock.when()
        try:
            if self._calls_in_flight and deadline is not None:
                self._time_left = deadline - now
                self._clock.reschedule(None)
            elif not self._calls_in_flight and self._time_left is not None:
                self._clock.reschedule(now + self._time_left)
        except RuntimeError:
            pass  # the clock has run out, or the agent has returned and left this call behind
