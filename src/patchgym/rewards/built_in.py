"""Built-in reward functions."""

import re
from collections.abc import Sequence

from pydantic import Field

from patchgym import settings as base
from patchgym.rewards.answers import is_right

_FINAL = re.compile(r"####|\\boxed|<answer>|answer( is\b|:)", re.IGNORECASE)
_STEP_LABEL = re.compile(r"^\W*(step\s*)?\d+[.:)]\s", re.IGNORECASE)


def accuracy(completions: Sequence[str], answer: Sequence[object]) -> list[float]:
    """1 where the final answer equals the `answer` column."""
    pairs = zip(completions, answer, strict=True)
    return [float(is_right(str(text), cell)) for text, cell in pairs]


class LengthPenalty:
    """0 up to a length, falling evenly to -1 at twice that."""

    class Settings(base.Settings):
        free_tokens: int = Field(256, ge=1)
        """The length that costs nothing. Thinking counts."""

    def __init__(self, settings: Settings) -> None:
        self._free = settings.free_tokens

    def __call__(self, completion_ids: Sequence[Sequence[int]]) -> list[float]:
        return [max(min(1 - len(ids) / self._free, 0.0), -1.0) for ids in completion_ids]


class ReasoningSteps:
    """Up to 1 for lines of reasoning. Blank lines, bare labels and repeats are not steps."""

    class Settings(base.Settings):
        steps: int = Field(3, ge=1)
        """How many steps earn the whole bonus."""

    def __init__(self, settings: Settings) -> None:
        self._wanted = settings.steps

    def __call__(self, completions: Sequence[str], thinking: Sequence[str]) -> list[float]:
        texts = map("\n".join, zip(thinking, completions, strict=True))
        return [min(len(_steps(text)) / self._wanted, 1.0) for text in texts]


def _steps(text: str) -> set[tuple[str, ...]]:
    lines = (_STEP_LABEL.sub("", line) for line in text.splitlines() if not _FINAL.match(line))
    words = (tuple(re.findall(r"\w+", line.casefold())) for line in lines)
    return {line for line in words if len(line) >= 3}
