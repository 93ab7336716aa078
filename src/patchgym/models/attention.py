"""Causal attention over a forest, registered with transformers' attention interface.

Neither way builds a mask of all tokens by all tokens. On the CPU, each segment's keys meet the
queries of its subtree in one call of a kernel, and the parts are joined by their
log-sum-exp. On CUDA, FlexAttention skips the blocks in which no key is an ancestor of a query.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from patchgym.models.cpu_kernels import Inputs, fastest_kernel
from patchgym.models.forest import Forest

_SMALL = 128  # neighbouring subtrees of this many tokens in all share a call, under a mask
_FLEX_BLOCK = 128
_FLEX_VARIANTS = 64  # one process may train models of several shapes and precisions


def tree_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, width]
    key: Tensor,  # [1, key heads, tokens, width]
    value: Tensor,
    attention_mask: None,
    *,
    forest: Forest,
    scaling: float,
    **unused: Any,
) -> tuple[Tensor, None]:
    attend = by_segments if query.is_cpu else by_flex_blocks
    return attend(query, key, value, forest, scaling).transpose(1, 2), None


def by_segments(query: Tensor, key: Tensor, value: Tensor, forest: Forest, scale: float) -> Tensor:
    if "attention" not in forest.plans:
        forest.plans["attention"] = _blocks(forest, query.dtype)
    return _SegmentAttention.apply(query, key, value, forest.plans["attention"], scale)


class _Block(NamedTuple):
    """Keys `start:stop` under queries `start:end`: causal, unless there is a mask."""

    start: int
    stop: int
    end: int
    mask: Tensor | None

    def inputs(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Inputs:
        start, stop, end, mask = self
        return query[:, :, start:end], key[:, :, start:stop], value[:, :, start:stop], mask, scale


def _blocks(forest: Forest, dtype: torch.dtype) -> list[_Block]:
    blocks: list[_Block] = []
    for start, stop, end in forest.segments():
        last = blocks[-1] if blocks else None
        if last and last.stop == last.end and end - last.start <= _SMALL:
            blocks[-1] = last._replace(stop=max(end, last.end), end=max(end, last.end))
        else:
            blocks.append(_Block(start, end if end - start <= _SMALL else stop, end, None))
    for index, (start, stop, end, _) in enumerate(blocks):
        ends = torch.from_numpy(forest.ends[start:stop])
        if (ends != end).any():
            queries = torch.arange(start, end)[:, None]
            unseen = (queries < queries.T) | (queries >= ends)
            mask = torch.zeros(unseen.shape, dtype=dtype).masked_fill_(unseen, -torch.inf)
            blocks[index] = _Block(start, stop, end, mask)
    return blocks


class _SegmentAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block], scale: float
    ) -> Tensor:
        _, heads, tokens, width = query.shape
        out = torch.empty(1, tokens, heads, width).transpose(1, 2)
        totals = torch.empty(1, tokens, heads).transpose(1, 2)  # log-sum-exp of the scores so far
        for block in reversed(blocks):  # descendants first
            start, stop, end, _ = block
            inputs = block.inputs(query, key, value, scale)
            part, total = fastest_kernel(inputs[1]).forward(inputs)
            own = stop - start
            out[:, :, start:stop], totals[:, :, start:stop] = part[:, :, :own], total[:, :, :own]
            if end > stop:
                old, new = totals[:, :, stop:end], total[:, :, own:]
                out[:, :, stop:end].lerp_(
                    part[:, :, own:].float(), (new - old).sigmoid()[..., None]
                )
                old.copy_(torch.logaddexp(old, new))
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, out, totals)
        ctx.blocks, ctx.scale = blocks, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, totals = ctx.saved_tensors
        d_query = torch.zeros_like(query, dtype=torch.float32)
        d_key, d_value = torch.empty_like(key), torch.empty_like(value)
        # Given the joined output and total, the kernel returns exactly this block's share.
        for block in ctx.blocks:
            keys, queries = slice(block.start, block.stop), slice(block.start, block.end)
            inputs = block.inputs(query, key, value, ctx.scale)
            share, d_key[:, :, keys], d_value[:, :, keys] = fastest_kernel(inputs[1]).backward(
                inputs,
                *(each[:, :, queries] for each in (grad, out, totals)),
            )
            d_query[:, :, queries].add_(share)
        return d_query.to(query.dtype), d_key, d_value, None, None


def by_flex_blocks(
    query: Tensor, key: Tensor, value: Tensor, forest: Forest, scale: float
) -> Tensor:
    if "flex" not in forest.plans:
        forest.plans["flex"] = block_mask(forest, query.device)
    mask = forest.plans["flex"]
    padding = (0, 0, 0, mask.shape[-1] - len(forest))
    padded = [F.pad(each, padding).contiguous() for each in (query, key, value)]
    with torch._dynamo.config.patch(recompile_limit=_FLEX_VARIANTS):
        out = _compiled_flex()(*padded, block_mask=mask, scale=scale, enable_gqa=True)
    return out[:, :, : len(forest)]


def block_mask(forest: Forest, device: torch.device) -> BlockMask:
    """Over the forest and padding up to whole blocks, in which each token is its own tree."""
    # Two blocks at least: the compiler makes a special case of one, and of short queries.
    count = max(2, -(-len(forest) // _FLEX_BLOCK))
    padding = torch.arange(len(forest), count * _FLEX_BLOCK) + 1
    ends = torch.cat([torch.from_numpy(forest.ends), padding]).to(device)
    first = torch.arange(count, device=device)[:, None] * _FLEX_BLOCK  # [query blocks, 1]
    nearest, furthest = ends.view(count, _FLEX_BLOCK).aminmax(dim=1)  # [key blocks]
    whole = (first > first.T) & (first + _FLEX_BLOCK <= nearest)
    partial = (first >= first.T) & (first < furthest) & ~whole

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        chosen = chosen[None, None].int()
        return chosen.sum(-1).int(), chosen.argsort(dim=-1, descending=True, stable=True).int()

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    return BlockMask.from_kv_blocks(*listed(partial), *listed(whole), _FLEX_BLOCK, sees)


@cache
def _compiled_flex() -> Callable[..., Any]:
    # With fullgraph, a failure to compile is an error, not a silent T x T matrix of scores.
    return torch.compile(flex_attention, fullgraph=True)
