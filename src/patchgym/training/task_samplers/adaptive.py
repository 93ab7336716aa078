"""A task sampler that spends rollouts where rewards are likely to be mixed."""

import logging
import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any

from pydantic import Field

from patchgym import settings as base
from patchgym.errors import InputError
from patchgym.evaluation.summary import latest
from patchgym.records import Task, derive_seed
from patchgym.runs.folder import RunFolder
from patchgym.tasks.selection import Selection
from patchgym.training.task_samplers.base import TaskSampler

log = logging.getLogger(__name__)

_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, so a batch seldom repeats a task
_USUAL_GROUP = 8


class Adaptive(TaskSampler):
    """Most draws go to tasks whose pass rate promises a mixed group. The rest go through all tasks
    in turn, which finds new ones and revisits those that were too easy or too hard."""

    class Settings(base.Settings):
        explore: float = Field(0.3, gt=0, le=1)
        """The share of draws that go through all tasks in turn, whatever their pass rates."""
        memory: float = Field(0.1, ge=0, lt=1)
        """The weight that a task's pass rate so far keeps beside that of its latest group."""
        max_groups: int = Field(16, ge=1)
        """A task is favoured no more once it has had this many groups for each pass over all."""
        evaluation_path: str | None = None
        """An evaluation of the training split, with several samples, gives the first pass rates."""

    def __init__(
        self, settings: Settings, tasks: Selection, seed: int, state: dict[str, Any]
    ) -> None:
        super().__init__(settings, tasks, seed, state)
        self._positions = {task_id: at for at, task_id in enumerate(tasks.ids)}
        # For the draws that find no promising task. They must not use up those that explore.
        self._spare = TaskSampler(None, tasks, derive_seed(seed, "spare"), {})
        self._promising: dict[int, tuple[list[str], list[float]]] = {}  # by pass
        if settings.evaluation_path and not state:
            self._start_from(settings.evaluation_path, tasks)

    def draw(self, place: int) -> Task:
        explored = math.ceil(place * self.settings.explore)
        if math.ceil((place + 1) * self.settings.explore) > explored:
            return super().draw(explored)
        if (passes := 1 + explored // len(self.tasks)) not in self._promising:
            self._promising[passes] = self._weigh(passes * self.settings.max_groups)
        ids, totals = self._promising[passes]
        if not ids:
            return self._spare.draw(place - explored)
        quantile = (self.seed % 1000 / 1000 + (place - explored) * _GOLDEN) % 1
        return self.tasks[self._positions[ids[bisect(totals[:-1], quantile * totals[-1])]]]

    def observe(self, task: Task, rewards: Sequence[float | None]) -> None:
        self._note(task.id, [reward for reward in rewards if reward is not None])

    def _note(self, task_id: str, rewards: Sequence[float]) -> None:
        if len(rewards) < 2:
            return
        # Rewards need not be 0 or 1. An episode passes by beating its group, unless that is flat.
        bar = fmean(rewards) if min(rewards) < max(rewards) else 0
        rate = fmean(reward > bar for reward in rewards)
        before, groups = self.state.get(task_id, (rate, 0))
        self.state[task_id] = [rate + self.settings.memory * (before - rate), groups + 1]
        self._promising.clear()

    def _weigh(self, most_groups: int) -> tuple[list[str], list[float]]:
        """The tasks that are likelier mixed than flat. One that has had many turns gives way."""
        weights = {}
        for task_id, (rate, groups) in sorted(self.state.items()):
            mixed = 1 - rate**_USUAL_GROUP - (1 - rate) ** _USUAL_GROUP
            if mixed > 0.5 and groups < most_groups:
                weights[task_id] = mixed / groups
        return list(weights), list(accumulate(weights.values()))

    def _start_from(self, path: str, tasks: Selection) -> None:
        rewards: dict[str, list[float]] = defaultdict(list)
        for row in latest(RunFolder(path).episodes(outcomes=False)):
            if row["reward"] is not None:
                rewards[row["task_id"]].append(row["reward"])
        for task_id in self._positions:
            self._note(task_id, rewards[task_id])
        # The entries are the whole file's, so in a mix it is enough that one source has rates.
        if not any(each.split == "train" and rewards[each.id][1:] for each in tasks.entries):
            raise InputError(
                f"task_sampler.evaluation_path: {path} has no training task with two graded "
                "episodes. Make it with `patchgym eval TASKS --split train --samples 8`"
            )
        log.info("%s has pass rates for %d of %d tasks", path, len(self.state), len(self.tasks))
