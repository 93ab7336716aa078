"""Attention of new tokens over the cached tree, through transformers' attention interface.

Keys and values are read where they lie. On CUDA one kernel follows their slots. On a CPU each long
run of adjacent slots is one call of torch's kernel, and only the scraps between are gathered.
A GPU without the tools that Triton needs gathers everything.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from patchgym.models.cuda import missing_for_triton
from patchgym.sampling.radix import Span
from patchgym.sampling.reads import Reads, Tile

log = logging.getLogger(__name__)

IMPLEMENTATION = "patchgym_cached_tree"

CUDA_ROWS, CUDA_KEYS = 64, 32  # a block of scores: a key head's queries, by keys
_CPU_TILE = 128  # queries at most: the smaller, the less of a causal mask is wasted
_SHORTEST_RUN = 256  # fewer keys are copied faster than the kernel is called
_CALL = 8192  # a call of the kernel costs as much as scoring this many keys
_BATCH_KEYS = 1 << 16  # bounds the keys that are gathered at once

_cpu_kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


class KeyValueCache:
    """A fixed number of slots, each with one token's keys and values."""

    def __init__(self, model: Any, capacity: int) -> None:
        self.repeats = model.config.num_attention_heads // model.config.num_key_value_heads
        self.device, self.dtype = model.device, model.dtype
        self.reader = InTriton if self.device.type == "cuda" and _has_triton() else InTorch
        self._capacity = capacity
        self._layers: dict[nn.Module, Tensor] = {}

    def layer(self, module: nn.Module, like: Tensor) -> Tensor:
        if module not in self._layers:
            self._layers[module] = like.new_empty(self._capacity, *like.shape[1:])
        return self._layers[module]


class AttentionPlan:
    """What every attention layer does in one forward pass, worked out once."""

    def __init__(self, spans: Sequence[Span], cache: KeyValueCache) -> None:
        self._cache = cache
        written = np.concatenate([span.node.slots[span.first : span.last] for span in spans])
        self.slots = torch.from_numpy(written).to(cache.device)
        self._read = cache.reader(spans, cache)

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        """From [1, heads, tokens, dim] to [1, tokens, heads, dim]."""
        new = torch.stack((key[0].transpose(0, 1), value[0].transpose(0, 1)), 1)
        stored = self._cache.layer(layer, new)  # [slots, 2, key heads, dim]
        stored.index_copy_(0, self.slots, new)
        return self._read(query.transpose(1, 2), stored, scale)


class InTriton:
    def __init__(self, spans: Sequence[Span], cache: KeyValueCache) -> None:
        reads = Reads.of(spans)
        tiles = np.array(reads.tiles(spans, CUDA_ROWS // cache.repeats))[:, :2]
        # Padding repeats the last key, for no query: a mask would not hide an unwritten NaN.
        keys = np.pad(reads, [(0, 0), (0, -len(reads.slots) % CUDA_KEYS)], "edge")
        keys[2, len(reads.slots) :] = 0
        keys = keys.reshape(3, -1, CUDA_KEYS).transpose(1, 0, 2)  # [blocks, 3, keys]
        met = (keys[:, 1, 0] < tiles[:, 1:]) & (keys[:, 2].max(1) > tiles[:, :1])  # [tiles, blocks]
        counts = met.sum(1)
        tiles = np.column_stack([tiles, counts.cumsum() - counts, counts.cumsum()])
        self._tables = [
            torch.from_numpy(table.astype(np.int32, order="C")).to(cache.device)
            for table in (tiles, met.nonzero()[1], keys)
        ]

    def __call__(self, query: Tensor, stored: Tensor, scale: float) -> Tensor:
        from patchgym.sampling.cuda_kernel import attend  # imports Triton

        tiles, blocks, keys = self._tables
        return attend(query.contiguous(), stored, tiles, blocks, keys, scale, CUDA_ROWS)


class InTorch:
    """The queries of one key head are scored together, as rows of [tokens * repeats, heads]."""

    def __init__(self, spans: Sequence[Span], cache: KeyValueCache) -> None:
        repeats = self._repeats = cache.repeats
        scraps, device = Reads.of(spans), cache.device
        scraps, runs = scraps.without_runs(_SHORTEST_RUN) if device.type == "cpu" else (scraps, [])
        self._runs = [(slots, slice(q.start * repeats, q.stop * repeats)) for slots, q in runs]
        self._batches, produced = [], []
        for batch in _batches(scraps.tiles(spans, _CPU_TILE)):
            # Padding repeats a tile's last query, and its last key for no query.
            starts, stops, counts = np.array(batch).T[..., None]
            rows = starts * repeats + np.arange((stops - starts).max() * repeats)
            produced.append(np.where(rows < stops * repeats, rows, -1).ravel())
            rows = np.minimum(rows, stops * repeats - 1)
            keys = np.empty((len(batch), counts.max()), np.int64)
            for own, tile in zip(keys, batch, strict=True):
                read = np.flatnonzero((scraps.starts < tile.stop) & (scraps.stops > tile.start))
                own[: tile.keys], own[tile.keys :] = read, read[-1]
            ends = scraps.stops[keys] * (np.arange(keys.shape[1]) < counts)
            queries = rows[:, None, :, None] // repeats
            seen = (scraps.starts[keys][:, None, None] <= queries) & (queries < ends[:, None, None])
            mask = torch.where(torch.from_numpy(seen).to(device), 0.0, -torch.inf).to(cache.dtype)
            indices = (torch.from_numpy(a.ravel()).to(device) for a in (rows, scraps.slots[keys]))
            self._batches.append((*indices, mask))
        order = np.concatenate(produced).argsort()[-sum(map(len, spans)) * repeats :]
        self._order = torch.from_numpy(order).to(device)

    def __call__(self, query: Tensor, stored: Tensor, scale: float) -> Tensor:
        *_, heads, dim = stored.shape
        queries = query.reshape(-1, heads, self._repeats, dim).transpose(1, 2).flatten(0, 1)
        kernel = _cpu_kernel if self._runs else nn.functional.scaled_dot_product_attention
        parts = []
        for rows, slots, mask in self._batches:
            read = stored.index_select(0, slots).view(len(mask), -1, 2, heads, dim)
            asked = queries.index_select(0, rows).view(len(mask), -1, heads, dim).transpose(1, 2)
            keys, values = read.permute(2, 0, 3, 1, 4).unbind()  # [tiles, heads, keys, dim]
            parts.append(kernel(asked, keys, values, attn_mask=mask, scale=scale))
        if self._runs:
            out, totals = (self._in_order(each).float() for each in zip(*parts, strict=True))
            self._add_runs(queries, stored, scale, out, totals)
        else:
            out = self._in_order(parts)
        out = out.to(query.dtype).view(-1, self._repeats, heads, dim)
        return out.transpose(1, 2).reshape(query.shape)

    def _in_order(self, parts: Sequence[Tensor]) -> Tensor:
        rows = [part.transpose(1, 2).flatten(0, 1) for part in parts]
        return torch.cat(rows).index_select(0, self._order)

    def _add_runs(
        self, queries: Tensor, stored: Tensor, scale: float, out: Tensor, totals: Tensor
    ) -> None:
        """Parts are joined by `totals`, the log-sum-exp of their scores."""
        queries, out, totals = (each.transpose(0, 1)[None] for each in (queries, out, totals))
        keys, values = stored.permute(1, 2, 0, 3).split(1)
        for slots, rows in self._runs:
            inputs = queries[:, :, rows], keys[:, :, slots], values[:, :, slots]
            (part, new), old = _cpu_kernel(*inputs, scale=scale), totals[:, :, rows]
            out[:, :, rows].lerp_(part.float(), (new - old).sigmoid_().unsqueeze(-1))
            torch.logaddexp(old, new, out=old)


@functools.cache  # so that it warns once
def _has_triton() -> bool:
    if missing := " and ".join(missing_for_triton()):
        log.warning("sampling would be faster with %s", missing)
    return not missing


def _batches(tiles: list[Tile]) -> Iterator[list[Tile]]:
    """Tiles of a like size are padded into one call of the kernel."""
    batch: list[Tile] = []
    padded = Tile(0, 0, 0)
    for tile in sorted(tiles, key=lambda tile: (tile.queries, tile.keys)):
        size, apart = len(batch) + 1, len(batch) * padded.cost + tile.cost
        padded = Tile(0, tile.queries, max(padded.keys, tile.keys))
        if batch and (size * padded.cost > apart + _CALL or size * padded.keys > _BATCH_KEYS):
            yield batch
            batch, padded = [], tile
        batch.append(tile)
    yield batch


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    return options["attention_plan"].attend(module, query, key, value, options["scaling"]), None


AttentionInterface.register(IMPLEMENTATION, _attention)
