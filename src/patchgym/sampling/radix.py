"""The radix tree of cached token sequences. It knows where tensors are kept, and holds none."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from patchgym.records import shared_prefix


@dataclass(eq=False)
class Node:
    """A run of tokens without a branch."""

    parent: Node | None
    tokens: tuple[int, ...]
    start: int
    """The position of its first token."""
    children: dict[int, Node] = field(default_factory=dict)
    slots: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    """Where the keys and values of its leading tokens are kept."""
    done: int = 0
    """How many of its tokens have been through the model."""
    state: int | None = None
    """Where the recurrent state after those is kept, if the model has one and it is known."""
    used: int = 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.done

    def path(self) -> list[Node]:
        """From below the root down to this node."""
        nodes, node = [], self
        while node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


@dataclass(frozen=True)
class Span:
    """The tokens `first` to `last` of a node, at `offset` in one forward pass."""

    node: Node
    first: int
    last: int
    offset: int

    def __len__(self) -> int:
        return self.last - self.first


class RadixTree:
    def __init__(self, capacity: int) -> None:
        self.root = Node(None, (), 0)
        self._gaps = {0: capacity}  # runs of free slots: start -> stop

    def nodes(self) -> Iterator[Node]:
        stack = list(self.root.children.values())
        while stack:
            yield (node := stack.pop())
            stack.extend(node.children.values())

    def insert(self, below: Node, tokens: tuple[int, ...]) -> Node:
        """The node that ends with these tokens after `below`. No node ever changes its end."""
        node, at = below, 0
        while at < len(tokens):
            child = node.children.get(tokens[at])
            if child is None:
                child = Node(node, tokens[at:], node.start + len(node.tokens))
                node.children[tokens[at]] = child
            common = shared_prefix(child.tokens, tokens[at : at + len(child.tokens)])
            node = child if common == len(child.tokens) else _split(node, child, common)
            at += common
        return node

    def allocate(self, spans: Collection[Span], tips: Collection[Node], headroom: int) -> None:
        """Give the spans their slots. What leads to `tips` is not evicted for them.

        A sequence goes on in adjacent slots where it can, as those are read fastest. So one
        that starts elsewhere leaves `headroom` to what lies before it.
        """
        needs = [(span.node, max(0, span.last - len(span.node.slots))) for span in spans]
        free = sum(self._gaps.values()) - sum(self._gaps)
        if (short := sum(count for _, count in needs) - free) > 0:
            self._evict(short, tips)
        for node, count in needs:
            while count:
                before = node.slots if len(node.slots) or not node.parent else node.parent.slots
                taken = self._take(int(before[-1]) + 1 if len(before) else 0, count, headroom)
                node.slots, count = np.concatenate([node.slots, taken]), count - len(taken)

    def shorten(self, leaf: Node, length: int) -> None:
        """Give back the slots of its later tokens."""
        for run in _runs(leaf.slots[length:])[::-1]:
            self._gaps[int(run[0])] = self._gaps.pop(int(run[-1]) + 1, int(run[-1]) + 1)
        leaf.tokens, leaf.slots, leaf.done = leaf.tokens[:length], leaf.slots[:length], length

    def _take(self, start: int, count: int, headroom: int) -> NDArray[np.int64]:
        """Up to `count` adjacent slots: from `start` if that is free, else of the widest gap."""
        if (stop := self._gaps.pop(start, None)) is None:
            start, stop = max(self._gaps.items(), key=lambda gap: gap[1] - gap[0])
            del self._gaps[start]
            if (skipped := min(headroom, (stop - start - count) // 2)) > 0:
                self._gaps[start] = start + skipped
                start += skipped
        if start + count < stop:
            self._gaps[start + count] = stop
        return np.arange(start, min(start + count, stop))

    def _evict(self, count: int, tips: Collection[Node]) -> None:
        """Drop whole leaves, least recently used first."""
        order = {node: index for index, node in enumerate(self.nodes())}  # settles ties
        leaves = [(node.used, index, node) for node, index in order.items() if not node.children]
        heapq.heapify(leaves)
        freed = [np.arange(*gap) for gap in self._gaps.items()]
        while count > 0:
            *_, node = heapq.heappop(leaves)
            if node in tips or not (parent := node.parent):
                continue
            del parent.children[node.tokens[0]]
            freed.append(node.slots)
            count -= len(node.slots)
            if not parent.children and parent.parent:
                heapq.heappush(leaves, (parent.used, order[parent], parent))
        runs = _runs(np.sort(np.concatenate(freed)))
        self._gaps = {int(run[0]): int(run[-1]) + 1 for run in runs}


def _runs(slots: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    return np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1) if len(slots) else []


def _split(parent: Node, lower: Node, length: int) -> Node:
    """Move the first tokens of `lower` into a new node above it."""
    upper = Node(parent, lower.tokens[:length], lower.start, {lower.tokens[length]: lower})
    upper.slots, upper.done, upper.used = lower.slots[:length], min(lower.done, length), lower.used
    parent.children[upper.tokens[0]] = upper
    lower.parent, lower.tokens, lower.start = upper, lower.tokens[length:], lower.start + length
    lower.slots, lower.done = lower.slots[length:], lower.done - upper.done
    if not lower.done:
        lower.state = None
    return upper
