"""Reward functions, for any kind of task: `fn(completions, **columns) -> list[float]`."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from patchgym import plugins
from patchgym.chat.messages import assistant
from patchgym.errors import FaultError, InputError, PatchgymError, describe
from patchgym.records import Episode, Grade, Task

Columns = dict[str, list[Any]]


class _OnRequest(list[Any]):
    """A column that goes only to a function that names it, never into `**columns`."""


class RewardChoice(plugins.Choice):
    weight: float = 1.0
    """Its factor in the sum of rewards."""
    function: SkipJsonSchema[Callable[..., Any] | None] = Field(default=None, exclude=True)
    """From Python only: the function itself, which then needs no importable name."""


class Scorer:
    """The weighted sum of reward functions, each of which sees a whole group at once."""

    def __init__(self, choices: Sequence[RewardChoice]) -> None:
        self._rewards = [_Reward(choice) for choice in choices]

    def __bool__(self) -> bool:
        return bool(self._rewards)

    async def score(
        self,
        task: Task,
        completions: Sequence[str],
        episodes: Sequence[Episode] = (),
        grades: Sequence[Grade | None] = (),
    ) -> list[Grade]:
        """`grades` are the grader's, to which the rewards are added. A plain prompt has none."""
        if not self._rewards:
            raise InputError(f"{task.id} is a plain prompt and needs a reward; add [[rewards]]")
        grades = grades or [None] * len(completions)
        columns = _columns(task, completions, episodes, grades)
        parts = [await reward.score(columns) for reward in self._rewards]
        return list(map(self._grade, zip(*parts, strict=True), grades))

    def _grade(self, values: Sequence[float], grade: Grade | None) -> Grade:
        parts = list(zip(self._rewards, values, strict=True))
        total = math.fsum(reward.weight * value for reward, value in parts)
        detail = ", ".join(f"{reward.name} {value:.4g}" for reward, value in parts)
        if grade is None:  # the first function judges the answer; later ones shape it
            return Grade(
                reward=total, reason="resolved" if values[0] >= 1 else "scored", detail=detail
            )
        detail = f"{grade.detail}\n{detail}".lstrip()
        return grade.model_copy(
            update={"reward": grade.reward + total, "shaping": total, "detail": detail}
        )


def check_columns(choices: Sequence[RewardChoice], task: Task) -> None:
    """Refuse a task that lacks a column which a reward function needs. Nothing is called."""
    for choice in choices:
        function = choice.function or plugins.find("reward", choice.name)
        if not isinstance(function, type):  # to build a class may load a model
            _bind(choice.name, function, _columns(task, (), (), ()))


class _Reward:
    def __init__(self, choice: RewardChoice) -> None:
        self.name, self.weight = choice.name, choice.weight
        self._function = choice.function or plugins.build("reward", choice)
        self._takes_messages = False

    async def score(self, columns: Columns) -> list[float]:
        try:
            result = await self._call(columns)
        except PatchgymError:
            raise
        except Exception as error:
            cause = f"the reward {self.name} raised {describe(error)}"
            raise FaultError("grader", cause) from error
        try:  # None says that the function does not apply to this row
            values = [0.0 if value is None else float(value) for value in result]
        except (TypeError, ValueError):
            values = []
        count = len(columns["completions"])
        if len(values) != count or not all(map(math.isfinite, values)):
            raise InputError(
                f"the reward {self.name} returned {str(result)[:80]} for {count} completions "
                f"of {columns['prompts'][0][:60]!r}; return one finite number for each"
            )
        return values

    async def _call(self, columns: Columns) -> Any:
        """With text, until the function shows that it reads `completion[0]["content"]`."""
        if not self._takes_messages:
            try:
                return await self._apply(columns)
            except (TypeError, IndexError):
                if not await self._indexes_text(columns):
                    raise
            self._takes_messages = True
        replies = [[assistant(text)] for text in columns["completions"]]
        return await self._apply(columns | {"prompts": columns["messages"], "completions": replies})

    async def _indexes_text(self, columns: Columns) -> bool:
        filled = [text or " " for text in columns["completions"]]  # "" fails before it gets there
        try:
            await self._apply(columns | {"completions": filled})
        except Exception as error:
            return "string indices" in str(error)
        return False

    async def _apply(self, columns: Columns) -> Any:
        bound = _bind(self.name, self._function, columns)
        result = self._function(*bound.args, **bound.kwargs)
        return await result if inspect.isawaitable(result) else result


def _columns(
    task: Task,
    completions: Sequence[str],
    episodes: Sequence[Episode],
    grades: Sequence[Grade | None],
) -> Columns:
    row = {**task.columns, "prompts": task.statement, "messages": list(task.messages)}
    ids, thinking = [], []
    for episode in episodes:
        ids.append([token for call in episode.calls for token in call.sampled_ids])
        replies = (call.turn[-1] for call in episode.calls)
        thinking.append("".join(reply.get("reasoning_content", "") for reply in replies))
    repeated = {name: [value] * len(completions) for name, value in row.items()}
    records = {"episodes": _OnRequest(episodes), "grades": _OnRequest(grades)}
    sampled: Columns = {"completions": [*completions], "completion_ids": ids, "thinking": thinking}
    return {**records, **repeated, **sampled}


def _bind(name: str, function: Callable[..., Any], columns: Columns) -> inspect.BoundArguments:
    """All by name, but a first parameter of another name takes the completions."""
    signature = inspect.signature(function)
    names = [key for key, part in signature.parameters.items() if part.kind is not part.VAR_KEYWORD]
    takes_all = len(names) < len(signature.parameters)
    given = {
        key: list(values)
        for key, values in columns.items()
        if key in names or (takes_all and not isinstance(values, _OnRequest))
    }
    first = []
    by_name = ("prompts", "completion_ids", "episodes", "grades")
    if names and "completions" not in names and names[0] not in by_name:
        first = [list(columns["completions"])]
        given = {key: given[key] for key in given.keys() - {names[0], "completions"}}
    try:
        return signature.bind(*first, **given)
    except TypeError as error:
        raise InputError(
            f"the reward {name} does not fit the data ({error}). It is called as "
            f"fn(completions, **columns), and the columns are {', '.join(columns)}"
        ) from None
