"""Direct preference optimisation. A pair is one term, so its prompt is computed once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import Field

from patchgym.algorithms.base import Algorithm, Policy
from patchgym.learner.terms import Outputs, Row, Term
from patchgym.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

# The chosen answer's rows and the rejected one's. An answer of several turns has several rows.
Pair = tuple[Sequence[Row], Sequence[Row]]


class DpoSettings(Settings):
    beta: float = Field(0.1, gt=0)
    """How strongly the policy is held to the one that it started from."""


class Dpo(Algorithm):
    Settings = DpoSettings
    table = "dpo"
    takes = "pairs"
    scores = ("likelier",)  # a model alone is its own reference
    needs_reference = True

    def terms(self, examples: Sequence[Pair], policy: Policy) -> list[Term]:
        scored = iter(policy.reference([row for pair in examples for side in pair for row in side]))
        terms: list[Term] = []
        for chosen, rejected in examples:
            rows = (*chosen, *rejected)
            lead = _lead([next(scored) for _ in rows], len(chosen)).item()
            terms.append(DpoTerm(rows, len(chosen), lead, self.settings.beta, 1 / len(examples)))
        return terms


@dataclass(frozen=True)
class DpoTerm:
    rows: tuple[Row, ...]
    chosen_rows: int
    reference_lead: float
    beta: float
    weight: float

    def loss(self, outputs: Sequence[Outputs]) -> tuple[Tensor, dict[str, Tensor]]:
        lead = _lead(outputs, self.chosen_rows)
        loss, metrics = bradley_terry(self.beta * (lead - self.reference_lead), self.weight)
        return loss, metrics | {"likelier": _wins(lead) * self.weight}


def _lead(outputs: Sequence[Outputs], chosen_rows: int) -> Tensor:
    """The chosen answer's log-prob, less the rejected one's."""
    sums = [output.logprobs.sum() for output in outputs]
    return sum(sums[1:chosen_rows], sums[0]) - sum(sums[chosen_rows:])


def bradley_terry(margin: Tensor, weight: float) -> tuple[Tensor, dict[str, Tensor]]:
    from torch.nn.functional import logsigmoid

    metrics = {"accuracy": _wins(margin) * weight, "margin": margin.detach() * weight}
    return -logsigmoid(margin) * weight, metrics


def _wins(lead: Tensor) -> Tensor:
    """A tie is half a win, so that a model which knows nothing scores as chance does."""
    return (lead.detach().sign() + 1) / 2
