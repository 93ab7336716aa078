"""Packs token sequences into prefix trees, so that each distinct token is computed once.

Tokens are laid out depth first. A token's subtree is then one run of the layout, and
token `k` is in the context of token `q` exactly when `k <= q < ends[k]`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from patchgym.records import Ids

Indices = NDArray[np.int64]


@dataclass(eq=False)
class Forest:
    tokens: Indices
    depths: Indices
    """Each token's position in its sequences."""
    parents: Indices
    """The token before it, or -1."""
    ends: Indices
    """Where each token's subtree ends."""
    plans: dict[str, Any] = field(default_factory=dict)
    """What a mixer derives from the layout, kept for the layers that follow."""

    @classmethod
    def grow(
        cls, sequences: Sequence[Sequence[int]], marks: Sequence[Sequence[int]], share: bool = True
    ) -> tuple[Self, list[Indices]]:
        """The forest, and where each sequence's marked tokens lie in it."""
        ids = [Ids.of(sequence) for sequence in sequences]
        order = sorted(range(len(ids)), key=ids.__getitem__)
        before = [Ids(), *(ids[index] for index in order)]
        shared = [before[n].shared_with(ids[index]) * share for n, index in enumerate(order)]
        size = sum(map(len, sequences)) - sum(shared)
        tokens, depths, parents, ends = (np.empty(size, np.int64) for _ in range(4))
        path = np.empty(max(map(len, sequences)), np.int64)  # the current sequence, by depth
        places: dict[int, Indices] = {}
        start = depth = 0
        for index, kept in zip(order, shared, strict=True):
            ends[path[kept:depth]] = start
            depth = len(sequences[index])
            stop = start + depth - kept
            if stop > start:
                path[kept:depth] = np.arange(start, stop)
                tokens[start:stop] = ids[index].cut(kept)[1].whole()
                depths[start:stop] = np.arange(kept, depth)
                parents[start:stop] = np.arange(start - 1, stop - 1)
                parents[start] = path[kept - 1] if kept else -1
            places[index] = path[np.asarray(marks[index], np.int64)]
            start = stop
        ends[path[:depth]] = size
        return cls(tokens, depths, parents, ends), [places[i] for i in range(len(sequences))]

    def __len__(self) -> int:
        return len(self.tokens)

    def segments(self) -> list[tuple[int, int, int]]:
        """Each run `start:stop` without a branch, and its subtree to `end`. Parents first."""
        starts = [0, *(np.flatnonzero(np.diff(self.ends)) + 1).tolist()]
        stops = [*starts[1:], len(self)]
        return [(a, b, int(self.ends[a])) for a, b in zip(starts, stops, strict=True)]
