"""Help on tasks that always fail: a stronger hint, and SFT on the gold patch. Only in training."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import get_args

from patchgym.algorithms.sft import sft_terms
from patchgym.chat.template import Chat
from patchgym.concurrency import map_bounded
from patchgym.config.recipe import GuidanceSettings
from patchgym.learner.terms import Row, Term
from patchgym.records import Hint, Task
from patchgym.rollout.groups import Group
from patchgym.rollout.runner import Runner

_LEVELS: tuple[Hint, ...] = get_args(Hint)
_LEARNED = 0.5  # the pass rate at which a level is withdrawn


@dataclass(frozen=True)
class Guidance:
    settings: GuidanceSettings
    hints: dict[str, int]
    """By task, how many levels its hint is raised. It is saved with each checkpoint."""

    def hinted(self, task: Task) -> Task:
        if not (raised := self.hints.get(task.id)):
            return task
        level = min(_LEVELS.index(task.hint) + raised, len(_LEVELS) - 1)
        return task.model_copy(update={"hint": _LEVELS[level]})

    def observe(self, group: Group) -> None:
        task, rate = group.task, group.pass_rate
        if not (self.settings.hints and task.location) or rate is None:
            return
        change = (rate == 0 and task.hint != _LEVELS[-1]) - (rate >= _LEARNED)
        if (raised := self.hints.pop(task.id, 0) + change) > 0:
            self.hints[task.id] = min(raised, len(_LEVELS) - 1)

    async def terms(self, groups: Sequence[Group], runner: Runner, chat: Chat) -> list[Term]:
        """The SFT loss on the groups that failed whole, weighted by their share of the step."""
        if not self.settings.sft_weight:
            return []
        tasks = [group.task for group in groups if group.pass_rate == 0]
        tasks = [task for task in tasks if task.fix or task.solution]
        played = await map_bounded(partial(runner.demonstrate, chat), tasks, runner.width)
        shown = list(filter(None, played))
        rows = [Row.of(call) for calls in shown for call in calls]
        return sft_terms(rows, self.settings.sft_weight * len(shown) / len(groups))
