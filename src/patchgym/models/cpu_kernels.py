"""Attention of one block of keys on the CPU, with the log-sum-exp that joins it to other blocks.

Tensors are [1, heads, tokens, width]. Query `i` sees the keys up to `i`. A mask must hide the
later ones too, and may hide more.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from patchgym.models.linear import HAS_ONEDNN, project

_TILE = 128  # query tokens at a time, so that their scores stay in the cache
_MAX_THREADS_FOR_TILES = 8  # a tile is too little work for more
_FEWEST_KEYS = {torch.bfloat16: 48, torch.float32: 220}  # with fewer, the fused kernel wins
_LOG2_E = math.log2(math.e)  # exp2 is three times as fast as exp

Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None, float]  # query, key, value, mask, scale


class Fused:
    """The kernel behind scaled_dot_product_attention, which keeps the log-sum-exp to itself."""

    @staticmethod
    def forward(inputs: Inputs) -> tuple[Tensor, Tensor]:
        query, key, value, mask, scale = inputs
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, is_causal=mask is None, attn_mask=mask, scale=scale
        )

    @staticmethod
    def backward(inputs: Inputs, grad: Tensor, out: Tensor, totals: Tensor) -> tuple[Tensor, ...]:
        query, key, value, mask, scale = inputs
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, query, key, value, out, totals, 0.0, mask is None, attn_mask=mask, scale=scale
        )


class Tiled:
    """The same through oneDNN's products. As in the fused kernel, scores are in float32."""

    @staticmethod
    def forward(inputs: Inputs) -> tuple[Tensor, Tensor]:
        query, key, value, mask, scale = inputs
        heads = key.shape[1]
        queries = _by_key_head(query, heads, torch.float32) * (scale * _LOG2_E)
        keys, values = key[0].float().contiguous(), value[0].contiguous()
        out, tops, sums = torch.empty_like(queries), *torch.empty(2, *queries.shape[:2], 1)
        for rows, seen, hidden, bias in _tiles(query, key, mask):
            for head in range(heads):
                scores = project(queries[head, rows], keys[head, :seen])
                if bias is not None:
                    scores[:, hidden:].add_(bias)
                top = torch.amax(scores, 1, keepdim=True, out=tops[head, rows])
                torch.sum(scores.sub_(top).exp2_(), 1, keepdim=True, out=sums[head, rows])
                out[head, rows] = project(scores.to(value.dtype), values[head, :seen].T)
        totals = (tops + sums.log2()) / _LOG2_E
        return _by_head(out.div_(sums), query), _by_head(totals, query)[..., 0]

    @staticmethod
    def backward(inputs: Inputs, grad: Tensor, out: Tensor, totals: Tensor) -> tuple[Tensor, ...]:
        """Scores are [keys, queries] here, so a product's bias subtracts each query's constant."""
        query, key, value, mask, scale = inputs
        heads, dtype = key.shape[1], key.dtype
        queries, grads = _by_key_head(query, heads, dtype), _by_key_head(grad, heads, dtype)
        exact_queries = queries.float()
        exact_keys = (key[0].float() * (scale * _LOG2_E)).contiguous()
        keys, values = key[0].contiguous(), value[0].contiguous()
        less_totals = _by_key_head(totals[..., None], heads, torch.float32)[..., 0] * -_LOG2_E
        means = (grad.float() * out).sum(-1, keepdim=True)
        less_means = -_by_key_head(means, heads, dtype)[..., 0]
        d_queries = torch.empty_like(queries)
        d_keys, d_values = torch.zeros(2, *keys.shape)
        for rows, seen, hidden, bias in _tiles(query, key, mask):
            for head in range(heads):
                mine, theirs = (head, rows), (head, slice(seen))
                scores = project(exact_keys[theirs], exact_queries[mine], less_totals[mine])
                if bias is not None:
                    scores[hidden:].add_(bias.T)
                probs = scores.exp2_().to(dtype)
                d_values[theirs].add_(project(probs, grads[mine].T))
                d_scores = project(values[theirs], grads[mine], less_means[mine]).mul_(probs)
                d_keys[theirs].add_(project(d_scores, queries[mine].T))
                d_queries[mine] = project(keys[theirs].T, d_scores.T).T
        return _by_head(d_queries, query) * scale, d_keys[None] * scale, d_values[None]


def fastest_kernel(key: Tensor) -> type[Fused] | type[Tiled]:
    """The fused kernel multiplies through MKL, which has half the speed on AMD with AVX-512."""
    if key.shape[2] < _FEWEST_KEYS.get(key.dtype, math.inf):
        return Fused
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    mkl_is_slow = is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"
    suits_tiles = mkl_is_slow and HAS_ONEDNN and torch.get_num_threads() <= _MAX_THREADS_FOR_TILES
    return Tiled if suits_tiles else Fused


def _tiles(
    query: Tensor, key: Tensor, mask: Tensor | None
) -> Iterator[tuple[slice, int, int, Tensor | None]]:
    """A tile's rows, how many keys it sees, and the bias for the keys from some first one on."""
    tokens, keys, repeats = query.shape[2], key.shape[2], query.shape[1] // key.shape[1]
    for first in range(0, tokens, _TILE):
        last = min(first + _TILE, tokens)
        seen = min(last, keys)
        if mask is not None:
            hidden, bias = 0, mask[first:last, :seen].float()
        elif first < keys:
            hidden, bias = first, torch.full((last - first, seen - first), -torch.inf).triu_(1)
        else:
            hidden, bias = keys, None
        bias = None if bias is None else bias.repeat_interleave(repeats, 0)
        yield slice(first * repeats, last * repeats), seen, hidden, bias


def _by_key_head(tensor: Tensor, heads: int, dtype: torch.dtype) -> Tensor:
    """As [key heads, tokens * queries of a key head, width]."""
    grouped = tensor[0].unflatten(0, (heads, -1)).transpose(1, 2)
    return grouped.to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(1, 2)


def _by_head(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.unflatten(1, (like.shape[2], -1)).transpose(1, 2).flatten(0, 1)[None]
