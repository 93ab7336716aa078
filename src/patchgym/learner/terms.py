"""What the learner is given: rows of tokens, and losses over its outputs for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

from patchgym.records import Call, Ids

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Row:
    """The output at position `p` comes from `tokens[:p]`: the log-prob of `tokens[p]`, and the
    value of the state before it. So a value of the whole row is at `len(tokens)`."""

    tokens: Sequence[int]
    positions: tuple[int, ...]

    @classmethod
    def of(cls, call: Call) -> Self:
        """The call, scored at its sampled tokens."""
        tokens = call.prompt_ids.then(call.sampled_ids)
        return cls(tokens, tuple(range(len(call.prompt_ids), len(tokens))))

    @classmethod
    def whole(cls, tokens: Sequence[int]) -> Self:
        """For a scalar head: one value, after the last token."""
        return cls(tuple(tokens), (len(tokens),))

    @property
    def context(self) -> Ids:
        """The tokens that have to go through the model."""
        return Ids.of(self.tokens).cut(max(self.positions, default=0))[0]

    @property
    def targets(self) -> list[int]:
        """The token at each position. Behind the last token there is none, and 0 stands in."""
        first = min(self.positions, default=0)
        rest = (*Ids.of(self.tokens).cut(first)[1], 0)
        return [rest[position - first] for position in self.positions]


class Outputs(NamedTuple):
    """One float32 for each position of a row. Zeros from a head that the learner lacks."""

    logprobs: Tensor
    values: Tensor
    entropy: Tensor | None = None
    """Only for a term whose `needs_entropy` is true, as its gradient costs a second projection."""


class Term(Protocol):
    """A part of a step's loss. It must pickle, and its rows stay in one micro-batch."""

    @property
    def rows(self) -> Sequence[Row]: ...

    def loss(self, outputs: Sequence[Outputs], /) -> tuple[Tensor, Mapping[str, Tensor | float]]:
        """Loss and metrics are summed over terms, so each is already divided by the denominator
        of the whole step. The outputs are on the learner's device."""
