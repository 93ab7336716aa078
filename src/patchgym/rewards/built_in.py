"""Built-in reward functions."""

import re
from collections.abc import Sequence
from decimal import Decimal

from pydantic import Field

from patchgym import settings as base

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?\$?"  # a sign, but not the minus of a subtraction
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/[1-9]\d*)?"
)
_MARKED = re.compile(
    r"####(?P<hashes>.+)|\\boxed\{(?P<boxed>(?:[^{}]|\{[^{}]*\})*)\}"
    r"|<answer>(?P<tagged>[^<]*)</answer>|\banswer(?: is\b:?|:)(?P<said>.+)",
    re.IGNORECASE,
)
_STEP_LABEL = re.compile(r"^\W*(step\s*)?\d+[.:)]\s", re.IGNORECASE)


def accuracy(completions: Sequence[str], answer: Sequence[object]) -> list[float]:
    """1 where the final answer equals the `answer` column, as a number if that is one."""
    truths = (_final("" if truth is None else str(truth))[0] for truth in answer)
    return [float(_same(text, truth)) for text, truth in zip(completions, truths, strict=True)]


def _final(text: str) -> tuple[str, bool]:
    """The last marked answer, or else the whole text; and whether it was marked."""
    marked = False
    while marks := list(_MARKED.finditer(text)):  # as in "The answer is \boxed{3}"
        text, marked = marks[-1][marks[-1].lastgroup or 0], True
    return text.strip(), marked


def _same(text: str, truth: str) -> bool:
    given, marked = _final(text)
    if not _NUMBER.fullmatch(truth):
        return bool(given) and (_plain(given) or given) == (_plain(truth) or truth)
    # One number is the answer, so that listing many earns nothing.
    numbers = _NUMBER.findall(given.replace("\N{MINUS SIGN}", "-"))
    return bool(numbers) and _value(numbers[0 if marked else -1]) == _value(truth)


def _value(number: str) -> Decimal:
    above, _, below = number.replace(",", "").replace("$", "").partition("/")
    return Decimal(above) / Decimal(below) if below else Decimal(above)


def _plain(text: str) -> str:
    return " ".join(text.casefold().strip(" \t\n.*\"'`").split())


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
    lines = (_STEP_LABEL.sub("", line) for line in text.splitlines() if not _MARKED.match(line))
    words = (tuple(re.findall(r"\w+", line.casefold())) for line in lines)
    return {line for line in words if len(line) >= 3}
