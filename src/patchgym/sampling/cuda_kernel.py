"""The Triton kernel that attends to cached keys and values through their slots, without a copy."""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor


def attend(
    query: Tensor,  # [1, tokens, heads, dim]
    stored: Tensor,  # [slots, 2, key heads, dim]
    tiles: Tensor,  # [tiles, 4]: where its queries start and stop, and where its `blocks` do
    blocks: Tensor,  # of `keys`
    keys: Tensor,  # [blocks, 3, keys]: their slots, and where their queries start and stop
    scale: float,
    rows: int,
) -> Tensor:
    out, (*_, heads, dim) = torch.empty_like(query), stored.shape
    sizes = heads, query.shape[2] // heads, dim, max(16, triton.next_power_of_2(dim))
    # A second stage loads ahead. Wide heads have no shared memory left for it.
    stages = 2 if dim * query.element_size() <= 512 else 1
    kernel[len(tiles), heads](
        query, stored, out, tiles, blocks, keys, scale, *sizes, rows, keys.shape[2],
        num_stages=stages,
    )  # fmt: skip
    return out


@triton.jit
def kernel(
    query, stored, out, tiles, blocks, keys, scale,
    HEADS: tl.constexpr, REPEATS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One tile of queries under one key head, with a running softmax over its blocks of keys."""
    tile, head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    tokens = (tl.load(tile) + rows // REPEATS)[:, None]
    places = ((tokens * HEADS + head) * REPEATS + rows[:, None] % REPEATS) * DIM + dims
    wanted = (tokens < tl.load(tile + 1)) & (dims < DIM)
    asked = tl.load(query + places, wanted, 0.0)

    # A finite start keeps a row that has seen no key yet free of NaN. Its first key erases it.
    top, total = tl.full([ROWS], -1e30, tl.float32), tl.full([ROWS], 1.0, tl.float32)
    mixed = tl.zeros([ROWS, PADDED], tl.float32)
    for index in range(tl.load(tile + 2), tl.load(tile + 3)):
        block = keys + tl.load(blocks + index) * 3 * KEYS + tl.arange(0, KEYS)
        slots = tl.load(block).to(tl.int64)[:, None]
        starts, stops = tl.load(block + KEYS)[None, :], tl.load(block + 2 * KEYS)[None, :]
        pairs = stored + (slots * 2 * HEADS + head) * DIM + dims
        key, value = tl.load(pairs, dims < DIM, 0.0), tl.load(pairs + HEADS * DIM, dims < DIM, 0.0)
        scores = tl.dot(asked, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where((starts <= tokens) & (tokens < stops), scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        top, total = higher, total * shrink + tl.sum(weights, 1)
        mixed *= shrink[:, None]
        mixed = tl.dot(weights.to(value.dtype), value, mixed, input_precision="ieee")
    tl.store(out + places, (mixed / total[:, None]).to(out.dtype.element_ty), wanted)
