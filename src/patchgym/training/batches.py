"""What a step trains on, and the sources of batches that need no rollout."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from patchgym.chat.history import training_calls
from patchgym.chat.template import Chat
from patchgym.concurrency import map_bounded
from patchgym.data.columns import Takes
from patchgym.learner.terms import Row
from patchgym.records import Call, Message, Task
from patchgym.rollout.groups import Group
from patchgym.rollout.runner import Runner
from patchgym.training.task_sampler import TaskSampler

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


class BatchSource(Protocol):
    async def batch_at(self, cursor: int) -> Batch:
        """From this place among the task sampler's draws."""


@dataclass(frozen=True)
class Rows:
    """The rows of a dataset."""

    tasks: TaskSampler
    size: int
    takes: Takes
    chat: Chat
    max_length: int

    async def batch_at(self, cursor: int) -> Batch:
        await asyncio.sleep(0)  # where a signal stops the run
        tasks = [self.tasks.draw(cursor + at) for at in range(self.size)]
        read = partial(example_of, takes=self.takes, chat=self.chat, max_length=self.max_length)
        return Batch(tasks, list(map(read, tasks)))


@dataclass(frozen=True)
class Demonstrations:
    """The agent's own episodes, with the model's part played from the gold patch."""

    tasks: TaskSampler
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
    if takes == "completions":
        rows = [_cut(row, max_length) for row in _sft_rows(task, chat)]
        return [row for row in rows if row.positions]
    sides = [_answer_rows(task, task.columns[side], chat) for side in ("chosen", "rejected")]
    # A cut answer may have lost the very part that made it better or worse.
    fits = all(side and max(len(row.tokens) for row in side) <= max_length for side in sides)
    return sides if fits else []


def _sft_rows(task: Task, chat: Chat) -> list[Row]:
    if "text" in task.columns:
        return [_text_row(task.columns["text"], chat)]
    if "completion" in task.columns:
        return _answer_rows(task, task.columns["completion"], chat)
    calls = training_calls(chat, task.messages, task.columns.get("tools", ()))
    return [Row.of(call) for call in calls]


def _answer_rows(task: Task, answer: list[Message], chat: Chat) -> list[Row]:
    if not task.messages and len(answer) == 1:  # a whole text, with no prompt apart
        return [_text_row(answer[0]["content"], chat)]
    calls = training_calls(chat, [*task.messages, *answer], task.columns.get("tools", ()))
    in_prompt = sum(message["role"] == "assistant" for message in task.messages)
    return [Row.of(call) for call in calls[in_prompt:]]


def _text_row(text: str, chat: Chat) -> Row:
    tokenizer = chat.tokenizer
    ids = tuple(tokenizer.encode(text, add_special_tokens=False))
    # Text that opens with a control token has been through a chat template, and means them all.
    if ids[:1] == chat.plain_ids(text)[:1]:
        start = [token for token in tokenizer.encode("") if token == tokenizer.bos_token_id]
        body = chat.plain_ids(text.removesuffix(tokenizer.eos_token))
        ids = (*start, *body, tokenizer.eos_token_id)
    return Row(ids, tuple(range(1, len(ids))))


def _cut(row: Row, length: int) -> Row:
    return Row(row.tokens[:length], tuple(place for place in row.positions if place < length))
