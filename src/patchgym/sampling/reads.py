"""Which cached keys each query of a forward pass reads.

Queries stand in the tree's depth-first order, so those that see one key are neighbours.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from patchgym.models.forest import Indices
from patchgym.sampling.radix import Node, Span

_READ = 8  # reading a key costs about as much as scoring it for this many tokens


class Tile(NamedTuple):
    """The queries `start:stop`, which read their keys together."""

    start: int
    stop: int
    keys: int

    @property
    def queries(self) -> int:
        return self.stop - self.start

    @property
    def cost(self) -> int:
        return (self.queries + _READ) * self.keys


class Reads(NamedTuple):
    """Every key once: the queries `starts[k]:stops[k]` see the one at `slots[k]`."""

    slots: Indices
    starts: Indices
    """In rising order."""
    stops: Indices

    @classmethod
    def of(cls, spans: Sequence[Span]) -> Self:
        starts: dict[Node, int] = {}
        stops: dict[Node, int] = {}
        for span in spans:
            for node in span.node.path():
                starts.setdefault(node, span.offset)
                stops[node] = span.offset + len(span)
        counts = {node: len(node.tokens) for node in starts} | {s.node: s.last for s in spans}
        sizes = list(counts.values())
        reads = cls(
            np.concatenate([node.slots[:count] for node, count in counts.items()]),
            np.repeat(list(starts.values()), sizes),
            np.repeat(list(stops.values()), sizes),
        )
        ends = dict(zip(counts, np.cumsum(sizes).tolist(), strict=True))
        for span in spans:  # a new key is seen from its own token on
            reads.starts[ends[span.node] - len(span) : ends[span.node]] += np.arange(len(span))
        return reads

    def without_runs(self, shortest: int) -> tuple[Self, list[tuple[slice, slice]]]:
        """Takes out long runs of adjacent slots that the same queries see: (slots, queries)."""
        breaks = (np.diff(self.slots) != 1) | (np.diff(self.starts) | np.diff(self.stops) != 0)
        edges = np.array([0, *np.flatnonzero(breaks) + 1, len(self.slots)])
        kept, runs = np.ones(len(self.slots), bool), []
        for index in np.flatnonzero(np.diff(edges) > shortest):
            first, last = edges[index], edges[index + 1] - 1  # a query's own key stays
            kept[first:last] = False
            slots = slice(int(self.slots[first]), int(self.slots[last]))
            runs.append((slots, slice(int(self.starts[first]), int(self.stops[first]))))
        return type(self)(*(each[kept] for each in self)), runs

    def tiles(self, spans: Sequence[Span], widest: int) -> list[Tile]:
        """Neighbours join where reading their common keys once pays for the masked scores."""
        total = spans[-1].offset + len(spans[-1])
        begun = np.searchsorted(self.starts, np.arange(total + 1)).tolist()
        ended = np.bincount(self.stops).cumsum().tolist()
        edges = [at for span in spans for at in range(span.offset, span.offset + len(span), widest)]
        tiles: list[Tile] = []
        for start, stop in pairwise([*edges, total]):
            tiles.append(Tile(start, stop, begun[stop] - ended[start]))
            if len(tiles) > 1:
                both = Tile(first := tiles[-2].start, stop, begun[stop] - ended[first])
                if both.queries <= widest and both.cost <= tiles[-2].cost + tiles[-1].cost:
                    tiles[-2:] = [both]
        return tiles
