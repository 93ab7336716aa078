"""Supervised fine-tuning: the mean negative log-prob of the step's scored tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from patchgym.algorithms.base import Algorithm, Policy
from patchgym.learner.terms import Outputs, Row, Term

if TYPE_CHECKING:
    from torch import Tensor


class Sft(Algorithm):
    takes = "completions"
    allows_dropout = True

    def terms(self, examples: Sequence[Sequence[Row]], policy: Policy) -> list[Term]:
        return sft_terms([row for rows in examples for row in rows])


@dataclass(frozen=True)
class SftTerm:
    rows: tuple[Row]
    step_tokens: int
    weight: float = 1.0

    def loss(self, outputs: Sequence[Outputs]) -> tuple[Tensor, dict[str, float]]:
        return -outputs[0].logprobs.sum() / self.step_tokens * self.weight, {}


def sft_terms(rows: Sequence[Row], weight: float = 1.0) -> list[Term]:
    tokens = sum(len(row.positions) for row in rows)
    return [SftTerm((row,), tokens, weight) for row in rows if row.positions]
