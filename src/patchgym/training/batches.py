"""What a step trains on, and the sources of batches that need no rollout."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from patchgym.chat.template import Chat
from patchgym.concurrency import map_bounded
from patchgym.data.columns import Takes
from patchgym.learner.terms import Row
from patchgym.records import Call, Task
from patchgym.rollout.groups import Group
from patchgym.rollout.runner import Runner
from patchgym.training.examples import example_of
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
