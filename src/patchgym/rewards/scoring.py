"""Reward functions, for any kind of task: `fn(completions, **columns) -> list[float]`."""

import asyncio
import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from patchgym import plugins
from patchgym.chat.messages import assistant, split_thinking
from patchgym.errors import FaultError, InputError, PatchgymError, describe
from patchgym.records import Episode, Grade, Task
from patchgym.rewards.conventions import Reading, Text, Vocabulary

Columns = dict[str, Any]
Decode = Callable[[Sequence[int]], str]

UNSCORED = "unscored"
_NEEDS_ITS_THREAD = re.compile(r"(main|same) thread|threaded environment|no \w+ event loop")


class RewardChoice(plugins.Choice):
    weight: float = 1.0
    """Its factor in the sum of rewards."""
    function: SkipJsonSchema[Callable[..., Any] | None] = Field(default=None, exclude=True)
    """From Python only: the function itself, which then needs no importable name."""


class TrainerState(NamedTuple):
    """What reward functions read of TRL's `trainer_state`."""

    global_step: int = 0
    max_steps: int = 1


@dataclass(frozen=True)
class _Group:
    columns: Columns
    on_request: Columns
    """These go only to a function that names them, never into `**columns`."""
    written: list[str]
    """Each completion as the model wrote it, thinking included."""


class Scorer:
    """The weighted sum of reward functions, each of which sees a whole group at once."""

    def __init__(self, choices: Sequence[RewardChoice], *, optional: bool = False) -> None:
        """If they are `optional` and there are none, every answer to a plain prompt earns 0."""
        self._optional = optional
        thread = ThreadPoolExecutor(1, "patchgym-rewards")  # one, so none need be thread-safe
        self._rewards = [_Reward(choice, thread) for choice in choices]

    def __bool__(self) -> bool:
        return bool(self._rewards)

    async def score(
        self,
        task: Task,
        completions: Sequence[str],
        episodes: Sequence[Episode] = (),
        grades: Sequence[Grade | None] = (),
        decode: Decode | None = None,
        state: TrainerState | None = None,
    ) -> list[Grade]:
        """`grades` are the grader's, to which the rewards are added. A plain prompt has none."""
        if not self._rewards and self._optional:
            return [Grade(reward=0.0, reason="scored") for _ in completions]
        if not self._rewards:
            raise InputError(f"{task.id} is a plain prompt and needs a reward; add [[rewards]]")
        grades = grades or [None] * len(completions)
        group = _group(task, completions, episodes, grades, decode, state)
        parts = [await reward.score(group) for reward in self._rewards]
        return list(map(self._grade, zip(*parts, strict=True), grades))

    def _grade(self, values: Sequence[float | None], grade: Grade | None) -> Grade:
        pairs = zip(self._rewards, values, strict=True)
        parts = [(reward, value) for reward, value in pairs if value is not None]
        total = math.fsum(reward.weight * value for reward, value in parts)
        detail = ", ".join(f"{reward.name} {value:.4g}" for reward, value in parts)
        if grade is None:  # the first function judges the answer; later ones shape it
            reason = "resolved" if (values[0] or 0) >= 1 else "scored" if parts else UNSCORED
            return Grade(reward=total, reason=reason, detail=detail)
        detail = f"{grade.detail}\n{detail}".strip()
        return grade.model_copy(
            update={"reward": grade.reward + total, "shaping": total, "detail": detail}
        )


def check_columns(choices: Sequence[RewardChoice], task: Task) -> set[str]:
    """The columns that the functions read. Refuses a task that lacks one. Nothing is called."""
    read: set[str] = set()
    for choice in choices:
        function = choice.function or plugins.find("reward", choice.name)
        if isinstance(function, type):  # to build a class may load a model
            read |= {*inspect.signature(function.__call__).parameters}
            continue
        strings = Vocabulary(function).strings
        _bind(choice.name, function, strings, _group(task, (), (), ()), {})
        read |= {*inspect.signature(function).parameters, *strings}
    return read & task.columns.keys()


class _Reward:
    def __init__(self, choice: RewardChoice, thread: ThreadPoolExecutor) -> None:
        self.name, self.weight = choice.name, choice.weight
        self._function = choice.function or plugins.build("reward", choice)
        self._code = Vocabulary(self._function)
        self._thread = None if self._code.needs_main_thread else thread
        self._takes_messages: bool | None = self._code.checks_for_messages or None  # None: unknown

    async def score(self, group: _Group) -> list[float | None]:
        try:
            result = await self._call(group)
        except PatchgymError:
            raise
        except Exception as error:
            cause = f"the reward {self.name} raised {describe(error)}"
            raise FaultError("grader", cause) from error
        try:  # None says that the function does not apply to this completion
            values = [None if value is None else float(value) for value in result]
        except (TypeError, ValueError):
            values = []
        count = len(group.written)
        if len(values) != count or not all(math.isfinite(value or 0) for value in values):
            raise InputError(
                f"the reward {self.name} returned {str(result)[:80]} for {count} completions of "
                f"{group.columns['prompts'][0][:60]!r}; return one finite number for each, or None"
            )
        return values

    async def _call(self, group: _Group) -> Any:
        """With text, until the function shows that it reads messages."""
        texts = group.written if self._code.seeks_thinking else group.columns["completions"]
        if not self._takes_messages:
            reading = Reading()
            result = await self._with_text(group, texts, reading)
            if reading.into_empty and not reading.as_messages and self._takes_messages is None:
                await self._with_text(group, [text or " " for text in texts], reading)
                self._takes_messages = self._takes_messages or False
            if not reading.as_messages:
                if isinstance(result, Exception):
                    raise result
                return result
            self._takes_messages = True
        replies = [[assistant(text)] for text in group.written]
        return await self._apply(group, prompts=group.columns["messages"], completions=replies)

    async def _with_text(self, group: _Group, texts: Sequence[str], reading: Reading) -> Any:
        """Its result, or its error."""
        prompts = [Text.of(text, reading) for text in group.columns["prompts"]]
        completions = [Text.of(text, reading) for text in texts]
        try:
            return await self._apply(group, prompts=prompts, completions=completions)
        except Exception as error:
            return error

    async def _apply(self, group: _Group, **texts: Any) -> Any:
        """Off the event loop, which it may neither block nor start a second time."""

        def call() -> Any:
            bound = _bind(self.name, self._function, self._code.strings, group, texts)
            result = self._function(*bound.args, **bound.kwargs)
            return list(result) if isinstance(result, Iterator) else result

        thread, loop = self._thread, asyncio.get_running_loop()
        try:
            result = await loop.run_in_executor(thread, call) if thread else call()
        except Exception as error:
            if not (thread and _NEEDS_ITS_THREAD.search(str(error))):
                raise
            self._thread, result = None, call()
        return await result if inspect.isawaitable(result) else result


def _group(
    task: Task,
    completions: Sequence[str],
    episodes: Sequence[Episode],
    grades: Sequence[Grade | None],
    decode: Decode | None = None,
    state: TrainerState | None = None,
) -> _Group:
    texts, written, ids, thinking = list(completions), list(completions), [], []
    for at, episode in enumerate(episodes):
        ids.append([token for call in episode.calls for token in call.sampled_ids])
        replies = [call.turn[-1] for call in episode.calls]
        thinking.append("".join(reply.get("reasoning_content", "") for reply in replies))
        if task.kind != "prompt":
            continue
        if decode:
            written[at] = decode(ids[at])
        elif thinking[at]:  # an endpoint's reply, which comes in parts
            written[at] = f"<think>\n{thinking[at]}\n</think>\n\n{texts[at]}"
        if any("tool_calls" in reply for reply in replies):  # nothing runs them: they are the reply
            texts[at] = split_thinking(written[at])[1]
    row = {**task.columns, "prompts": task.statement, "messages": list(task.messages)}
    columns = {name: [value] * len(texts) for name, value in row.items()}
    columns |= {"completions": texts, "completion_ids": ids, "thinking": thinking}
    on_request: Columns = {"episodes": list(episodes), "grades": list(grades)}
    on_request |= {"trainer_state": state or TrainerState()}
    on_request |= dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None)
    return _Group(columns, on_request, written)


def _bind(
    name: str, function: Callable[..., Any], strings: set[str], group: _Group, texts: Columns
) -> inspect.BoundArguments:
    """All by name, but a first parameter of another name takes the completions."""
    signature, columns = inspect.signature(function), group.columns | texts
    names = [key for key, part in signature.parameters.items() if part.kind is not part.VAR_KEYWORD]
    takes_all = len(names) < len(signature.parameters)
    asked = {*names, *(strings if takes_all else ())}
    given = {key: value for key, value in group.on_request.items() if key in asked}
    given |= {key: list(values) for key, values in columns.items() if takes_all or key in names}
    first = []
    by_name = ["prompts", "completion_ids", *group.on_request]
    by_name += columns if "completions" in asked else ()  # it looks them up in its `**columns`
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
