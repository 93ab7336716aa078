"""What a step trains on, and the sources of batches that need no rollout."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from patchgym.chat.history import training_calls
from patchgym.chat.rows import RowWriter
from patchgym.chat.template import Chat
from patchgym.concurrency import map_bounded
from patchgym.data.columns import Takes
from patchgym.learner.terms import Row, Term
from patchgym.records import Call, Message, Task
from patchgym.rollout.groups import Group
from patchgym.rollout.runner import Runner
from patchgym.training.task_samplers.base import Draws

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    tasks: Sequence[Task]
    """All that were drawn for it."""
    examples: Sequence[Any]
    """What the algorithm takes. With none, the step changes no weight."""
    groups: Sequence[Group] = field(default_factory=list)
    current: Call | None = None
    """A call that the current weights sampled, to compare sampler and trainer on."""
    guidance: Sequence[Term] = ()
    """The SFT loss on the gold patches of groups that failed whole."""


class BatchSource(Protocol):
    async def batch_at(self, cursor: int) -> Batch:
        """From this place among the task sampler's draws."""


@dataclass(frozen=True)
class Rows:
    """The rows of a dataset."""

    tasks: Draws
    size: int
    takes: Takes
    chat: Chat
    max_length: Callable[[Task], int]

    async def batch_at(self, cursor: int) -> Batch:
        await asyncio.sleep(0)  # where a signal stops the run
        tasks = [self.tasks.draw(cursor + at) for at in range(self.size)]
        examples = [example_of(t, self.takes, self.chat, self.max_length(t)) for t in tasks]
        return Batch(tasks, examples)


@dataclass(frozen=True)
class Demonstrations:
    """The agent's own episodes, with the model's part played from the gold patch."""

    tasks: Draws
    size: int
    runner: Runner
    chat: Chat

    async def batch_at(self, cursor: int) -> Batch:
        tasks = [self.tasks.draw(cursor + at) for at in range(self.size)]
        demonstrate = partial(self.runner.demonstrate, self.chat)
        shown = await map_bounded(demonstrate, tasks, self.runner.width)
        if not any(shown):
            log.warning("a step is skipped: the agent can show no fix, as of %s", tasks[0].id)
        return Batch(tasks, [list(map(Row.of, calls)) for calls in shown if calls])


def example_of(task: Task, takes: Takes, chat: Chat, max_length: int) -> list[Any]:
    """A completion's rows, or those of a pair's chosen and rejected side. Empty if unusable."""
    return fitted(sides_of(task, takes, RowWriter(chat, task.template_arguments)), max_length)


def sides_of(task: Task, takes: Takes, writer: RowWriter) -> list[list[Row]]:
    """Of any length: one side for a completion, and two for a pair."""
    columns = task.columns
    if takes == "pairs":
        return [
            _rows(task, task.messages, columns[side], writer) for side in ("chosen", "rejected")
        ]
    if "text" in columns:
        return [[_whole(writer.text(columns["text"]))]]
    if "completion" in columns:
        return [_rows(task, task.messages, columns["completion"], writer)]
    return [_rows(task, (), task.messages, writer)]


def fitted(sides: list[list[Row]], max_length: int) -> list[Any]:
    if len(sides) == 1:
        rows = [_cut(row, max_length) for row in sides[0]]
        return [row for row in rows if row.positions]
    # A cut answer may have lost the very part that made it better or worse.
    fits = all(side and max(len(row.tokens) for row in side) <= max_length for side in sides)
    return sides if fits else []


def _rows(
    task: Task, prompt: Sequence[Message], answer: Sequence[Message], writer: RowWriter
) -> list[Row]:
    if not task.messages and len(answer) == 1:  # a whole text, with no prompt apart
        return [_whole(writer.text(answer[0]["content"]))]
    if "tools" not in task.columns:
        return list(map(Row.of, writer.calls(prompt, answer)))
    # An agent's episode is trained behind the prompts that the agent would be given.
    replies = [message for message in answer if message["role"] == "assistant"]
    calls = training_calls(writer.chat, [*prompt, *answer], task.columns["tools"])
    pairs = zip(replies, calls[len(calls) - len(replies) :], strict=True)
    return [Row.of(call) for reply, call in pairs if reply.get("weight", 1)]


def _whole(ids: tuple[int, ...]) -> Row:
    return Row(ids, tuple(range(1, len(ids))))


def _cut(row: Row, length: int) -> Row:
    return Row(row.tokens[:length], tuple(place for place in row.positions if place < length))
