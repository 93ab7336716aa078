"""A gated delta net layer over a forest: each branch starts from its parent's two states.

The kernels are transformers' own entry points, which use `flash-linear-attention` and
`causal-conv1d` where those are installed, and plain PyTorch otherwise.
"""

import sys
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from patchgym.models.forest import Forest

_CHUNK = 64
# The plain kernel's backward pass is quadratic in the length of one call.
_CPU_PIECE, _CUDA_PIECE = 512, 2048


def tree_delta_net(layer: Any, hidden_states: Tensor, *, forest: Forest, **unused: Any) -> Tensor:
    """Stands in for the layer's `forward`. `hidden_states` is [1, tokens, hidden]."""
    kernels = sys.modules[type(layer).__module__]
    tokens = len(forest)
    mixed = _convolve(layer, kernels, layer.in_proj_qkv(hidden_states)[0], forest)
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    step = F.softplus(layer.in_proj_a(hidden_states).float() + layer.dt_bias)
    out = _recur(
        kernels,
        forest,
        query.reshape(1, tokens, -1, layer.head_k_dim),
        key.reshape(1, tokens, -1, layer.head_k_dim),
        value.reshape(1, tokens, -1, layer.head_v_dim),
        -layer.A_log.float().exp() * step,
        layer.in_proj_b(hidden_states).sigmoid(),
    )
    gate = layer.in_proj_z(hidden_states).reshape(-1, layer.head_v_dim)
    out = layer.norm(out.reshape(-1, layer.head_v_dim), gate)
    return layer.out_proj(out.reshape(1, tokens, -1))


def _convolve(layer: Any, kernels: Any, inputs: Tensor, forest: Forest) -> Tensor:
    """One convolution, over a sequence in which each branch follows a copy of its ancestors."""
    if "convolution" not in forest.plans:
        plan = _with_ancestors(forest, layer.conv_kernel_size - 1)
        forest.plans["convolution"] = [torch.from_numpy(part).to(inputs.device) for part in plan]
    spread, originals = forest.plans["convolution"]
    sequence = F.pad(inputs, (0, 0, 1, 0)).index_select(0, spread + 1)  # -1 reads zeros
    weight, bias = layer.conv1d.weight.squeeze(1), layer.conv1d.bias
    out = kernels.causal_conv1d_fn(sequence[None].mT, weight, bias, activation=layer.activation)
    return out[0].T.index_select(0, originals)


def _with_ancestors(forest: Forest, count: int) -> tuple[Any, Any]:
    """That sequence, as indices of tokens, and where in it the tokens themselves stand."""
    tokens = np.arange(len(forest))
    jumps = forest.parents != tokens - 1
    originals = tokens + count * np.cumsum(jumps)
    spread = np.empty(originals[-1] + 1, np.int64)
    spread[originals] = tokens
    ancestors = tokens[jumps]
    for distance in range(1, count + 1):
        ancestors = np.where(ancestors < 0, -1, forest.parents[ancestors])
        spread[originals[jumps] - distance] = ancestors
    return spread, originals


def _recur(kernels: Any, forest: Forest, *inputs: Tensor) -> Tensor:
    """The delta rule, piece by piece. Each input is [1, tokens, heads, ...]."""
    longest = _CPU_PIECE if inputs[0].is_cpu else _CUDA_PIECE
    starts = [start for a, b, _ in forest.segments() for start in range(a, b, longest)]
    lengths = np.diff([*starts, len(forest)]).tolist()
    pieces = zip(*(each.split(lengths, dim=1) for each in inputs), strict=True)
    states: dict[int, Tensor | None] = {-1: None}  # by the last token that went into them
    outputs = []
    for start, length, piece in zip(starts, lengths, pieces, strict=True):
        state = states[int(forest.parents[start])]
        # Recomputed in the backward pass, as the plain kernel keeps 20 times its output.
        out, states[start + length - 1] = checkpoint(
            _delta_rule, kernels, state, *piece, use_reentrant=False, preserve_rng_state=False
        )
        outputs.append(out)
    return torch.cat(outputs, dim=1)


def _delta_rule(kernels: Any, state: Tensor | None, *piece: Tensor) -> tuple[Tensor, Tensor]:
    query, key, value, decay, beta = piece
    if (repeats := value.shape[2] // key.shape[2]) > 1:  # older kernels leave this to the caller
        query, key = (each.repeat_interleave(repeats, dim=2) for each in (query, key))
    unpadded = {"chunk_size": min(query.shape[1], _CHUNK)} if query.is_cpu else {}
    return kernels.torch_chunk_gated_delta_rule(
        query,
        key,
        value,
        g=decay,
        beta=beta,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        **unpadded,
    )
