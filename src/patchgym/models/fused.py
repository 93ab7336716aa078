"""Llama's blocks over frozen weights, with their backward passes written out.

Left to autograd, each adapter's update and each branch's gradient is a tensor of its own, and
then a sum. Here products add in place, the adapters on one input share their first product, and
only what is dear to compute again is kept. No compiler is needed.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from patchgym.models.linear import Linear, add_product, project

_ROTATED_BY_HALVES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
_CPU_ROWS = 1024  # of an MLP at a time, so that its wide tensors stay in the cache


def fuse(lm: Any) -> None:
    """For a model that trains nothing but adapters. Blocks of other kinds stay as they are."""
    is_swiglu = getattr(lm.config, "hidden_act", "") == "silu"
    for module in lm.modules():
        kind = type(module).__name__
        if kind.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
            module.forward = partial(_norm, module)
        elif kind.endswith("Attention") and lm.config.model_type in _ROTATED_BY_HALVES:
            module.forward = partial(_attention, module)
        elif isinstance(getattr(module, "gate_proj", None), Linear) and is_swiglu:
            module.forward = partial(_mlp, module)


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    return _apply(_Norm, hidden, norm.weight, norm.variance_epsilon)


def _attention(
    layer: Any,
    hidden_states: Tensor,  # [1, tokens, hidden]
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    projected = _linears(hidden_states[0], layer.q_proj, layer.k_proj, layer.v_proj)
    query, key, value = (each.view(1, len(each), -1, layer.head_dim) for each in projected)
    if hasattr(layer, "q_norm"):
        query, key = layer.q_norm(query), layer.k_norm(key)
    query, key = (_apply(_Rotate, each, *position_embeddings) for each in (query, key))
    by_head = (each.transpose(1, 2) for each in (query, key, value))
    attend = AttentionInterface()[layer.config._attn_implementation]
    mixed, _ = attend(layer, *by_head, None, scaling=layer.scaling, **options)
    [out] = _linears(mixed.reshape(mixed.shape[1], -1), layer.o_proj)
    return out[None], None


def _mlp(mlp: Any, hidden: Tensor) -> Tensor:
    def through(rows: Tensor) -> Tensor:
        gate, up = _linears(rows, mlp.gate_proj, mlp.up_proj)
        return _Linears.apply(gate, up, [mlp.down_proj], *_adapters([mlp.down_proj]))[0]

    rows = hidden.flatten(0, -2)
    pieces = round(len(rows) / _CPU_ROWS) if rows.is_cpu else 1
    out = torch.cat([*map(through, rows.chunk(pieces))]) if pieces > 1 else through(rows)
    return out.view_as(hidden)


def _linears(rows: Tensor, *layers: Any) -> Sequence[Tensor]:
    if not isinstance(layers[0], Linear):  # a sampler's
        return [layer(rows) for layer in layers]
    return _Linears.apply(rows, None, layers, *_adapters(layers))


def _adapters(layers: Sequence[Linear]) -> list[Any]:
    adapted = [layer for layer in layers if layer.lora_A is not None]
    return [*(layer.lora_A for layer in adapted), *(layer.lora_B for layer in adapted)]


def _apply(function: Any, *inputs: Any) -> Tensor:
    """A sampler's tensors are so small that autograd's bookkeeping would show."""
    return function.apply(*inputs) if torch.is_grad_enabled() else function.forward(None, *inputs)


class _Linears(torch.autograd.Function):
    """Several layers on one input: `rows`, or with `up`, SwiGLU's `silu(rows) * up`."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, up: Tensor | None, layers: Sequence[Linear], *adapters: Tensor
    ) -> tuple[Tensor, ...]:
        inputs = rows if up is None else F.silu(rows).mul_(up)
        outs = [project(inputs, layer.weight, layer.bias) for layer in layers]
        ctx.weights = [layer.weight for layer in layers]
        ctx.adapted = [at for at, layer in enumerate(layers) if layer.lora_A is not None]
        if count := len(ctx.adapted):
            first = layers[ctx.adapted[0]]
            ctx.scale, downs, ups = first.scale, torch.cat(adapters[:count]), adapters[count:]
            kept = F.dropout(torch.ones_like(inputs), first.dropout) if first.dropout else None
            lows = F.linear(inputs if kept is None else inputs * kept, downs).mul_(ctx.scale)
            for at, low, weight in zip(ctx.adapted, lows.chunk(count, 1), ups, strict=True):
                outs[at].addmm_(low, weight.T)
            ctx.save_for_backward(rows, up, kept, downs, lows, *ups)
        elif up is not None:
            ctx.save_for_backward(rows, up)
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors: Sequence[Any] = ctx.saved_tensors or (None, None)
        rows, up, *saved = tensors
        active = None if up is None else F.silu(rows)
        d_inputs, d_up = None, None
        d_adapters: list[Tensor] = []
        if ctx.needs_input_grad[0] or ctx.needs_input_grad[1]:
            for grad, weight in zip(grads, ctx.weights, strict=True):
                d_inputs = add_product(d_inputs, grad, weight.T)
        if count := len(ctx.adapted):
            (kept, downs, lows, *ups), grads = saved, tuple(grads[at] for at in ctx.adapted)
            d_lows = torch.cat([*map(torch.mm, grads, ups)], 1).mul_(ctx.scale)
            inputs = rows if active is None else active * up
            d_adapters += (d_lows.T @ (inputs if kept is None else inputs * kept)).chunk(count)
            d_adapters += (each.T for each in map(torch.mm, lows.T.chunk(count), grads))
            if d_inputs is not None and kept is None:
                d_inputs.addmm_(d_lows, downs)
            elif d_inputs is not None:
                d_inputs.addcmul_(d_lows @ downs, kept)
        if active is not None and d_inputs is not None:
            d_up = active.mul_(d_inputs)
            d_inputs = torch.ops.aten.silu_backward(d_inputs.mul_(up), rows)
        return d_inputs, d_up, None, *d_adapters


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        factor = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        if ctx:
            ctx.weight = weight
            ctx.save_for_backward(hidden, factor)
        return (hidden * factor).to(hidden.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, factor = ctx.saved_tensors
        scaled = (grad * factor).mul_(ctx.weight)  # in float32, as `factor` is
        along = (scaled * hidden).mean(-1, keepdim=True).mul_(factor.square())
        return scaled.addcmul_(hidden, along, value=-1).to(hidden.dtype), None, None


class _Rotate(torch.autograd.Function):
    """Rotary embeddings, on [1, tokens, heads, width]. Their gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if ctx:
            ctx.angles = cos, sin
        return _rotated(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.angles
        return _rotated(grad, cos, sin, -1), None, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, way: int) -> Tensor:
    out, half = heads * cos.unsqueeze(2), sin[:, :, None, : sin.shape[2] // 2]
    (first, second), (out_first, out_second) = heads.chunk(2, 3), out.chunk(2, 3)
    out_first.addcmul_(second, half, value=-way)
    out_second.addcmul_(first, half, value=way)
    return out
