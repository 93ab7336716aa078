"""Gated delta net layers over the cached tree: a span starts from the state that precedes it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from patchgym.sampling.radix import Node, Span

_EMPTY = 0  # the state before any token; never written


class StateCache:
    """A fixed number of convolution and recurrent states, each at the end of one node."""

    def __init__(self, model: Any, spans: int) -> None:
        self.config, self.device = model.config, model.device
        self._capacity = 2 * spans + 1  # a pass reads at most one a span, and writes one
        # Oldest first.
        self._owners: dict[int, Node | None] = dict.fromkeys(range(1, self._capacity))
        self._layers: dict[Any, tuple[Tensor, Tensor]] = {}

    def layer(self, module: Any, like: Tensor) -> tuple[Tensor, Tensor]:
        if module not in self._layers:
            conv = like.new_empty(self._capacity, module.conv_dim, module.conv_kernel_size)
            shape = self._capacity, module.num_v_heads, module.head_k_dim, module.head_v_dim
            recurrent = like.new_empty(shape, dtype=torch.float32)
            conv[_EMPTY] = recurrent[_EMPTY] = 0
            self._layers[module] = conv, recurrent
        return self._layers[module]

    def assign(self, spans: Sequence[Span]) -> None:
        """Give each span's node a state, taken from the node that has gone longest unused."""
        for span in spans:
            for node in (_source(span), span.node):
                if node.state is not None:
                    self._owners[node.state] = self._owners.pop(node.state)
        for span in spans:
            if span.node.state is None:
                state = span.node.state = next(iter(self._owners))
                before = self._owners.pop(state)
                if before and before is not span.node and before.state == state:
                    before.state = None
                self._owners[state] = span.node


def rewind_to_states(path: Sequence[Node]) -> None:
    """Have tokens computed again where the state that the next ones start from is not known.

    A state cannot be cut in two as keys and values can, so a late branch goes back to the last one.
    """
    needed = False
    for node in reversed(path):
        if (needed or node.pending) and node.state is None:
            node.done = 0
        needed = node.done == 0


def _source(span: Span) -> Node:
    return span.node if span.first or not span.node.parent else span.node.parent


class DeltaNetPlan:
    """Batches the spans of one length, each after the span that it continues."""

    def __init__(self, spans: Sequence[Span], cache: StateCache) -> None:
        cache.assign(spans)
        self._cache = cache
        waves: dict[Node, int] = {}
        alike: dict[tuple[int, int], list[Span]] = defaultdict(list)
        for span in spans:  # parents come first
            waves[span.node] = waves.get(_source(span), -1) + 1
            alike[waves[span.node], len(span)].append(span)
        tensor = partial(torch.tensor, device=cache.device)
        self._batches = [
            (
                tensor([range(span.offset, span.offset + len(span)) for span in batch]),
                tensor([_source(span).state or _EMPTY for span in batch]),
                tensor([span.node.state for span in batch]),
                DynamicCache(config=cache.config),
            )
            for _, batch in sorted(alike.items())
        ]

    def mix(self, module: Any, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        """From and to [1, tokens, hidden]."""
        conv, recurrent = self._cache.layer(module, hidden)
        output, layer = torch.empty_like(hidden), module.layer_idx
        for offsets, sources, targets, carrier in self._batches:
            carrier.update_conv_state(conv[sources], layer)
            carrier.update_recurrent_state(recurrent[sources], layer)
            output[0, offsets] = forward(hidden[0, offsets], carrier)
            conv[targets] = carrier.layers[layer].conv_states[0]
            recurrent[targets] = carrier.layers[layer].recurrent_states[0]
            carrier.layers[layer] = type(carrier.layers[layer])()  # frees its copies
        return output


def follow_plans(module: Any) -> None:
    """Have this layer run its own forward once for each batch of the pass's plan."""
    forward = module.forward

    def planned(hidden_states: Tensor, delta_net_plan: DeltaNetPlan, **_: Any) -> Tensor:
        return delta_net_plan.mix(module, forward, hidden_states)

    module.forward = planned
