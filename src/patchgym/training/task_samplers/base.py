"""What a task sampler is, and the default one."""

import random
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from patchgym import settings as base
from patchgym.records import Task, derive_seed


class Draws(Protocol):
    """A task sampler, or a mixture of them."""

    def draw(self, place: int) -> Task: ...

    def observe(self, task: Task, rewards: Sequence[float | None]) -> None: ...


class TaskSampler:
    """Shuffles the tasks afresh for each epoch. A subclass can draw by what it has observed."""

    Settings: ClassVar[type[base.Settings]] = base.Settings

    def __init__(
        self, settings: Any, tasks: Sequence[Task], seed: int, state: dict[str, Any]
    ) -> None:
        self.settings, self.tasks, self.seed = settings, tasks, seed
        self.state = state
        """JSON, which is saved with each checkpoint. Change it in place, and only in `observe`."""
        self._epoch, self._shuffled = -1, list[int]()

    def draw(self, place: int) -> Task:
        """For a resume to be exact, it depends on nothing but `place`, `seed` and `state`."""
        count = len(self.tasks)
        epoch, index = divmod(place, count)
        if epoch != self._epoch:
            shuffler = random.Random(derive_seed(self.seed, epoch))
            self._epoch, self._shuffled = epoch, shuffler.sample(range(count), count)
        return self.tasks[self._shuffled[index]]

    def observe(self, task: Task, rewards: Sequence[float | None]) -> None:
        """Told of each group of rollouts when its step ends. None is a fault."""
