"""How much the embedded sampler takes on, on its device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from patchgym.models.families import LayerKind
from patchgym.models.hardware import free_gpu_bytes
from patchgym.sampling.settings import CPU_CACHE_TOKENS, EmbeddedSettings

_SHARE = 0.75  # the rest is for a forward pass, its logits, and the learner's checks
_MOST_TOKENS = 1 << 22


class Limits(NamedTuple):
    cache_tokens: int
    max_calls: int
    chunk_tokens: int
    speculative_tokens: int


def limits_for(settings: EmbeddedSettings, model: Any, kinds: Sequence[LayerKind]) -> Limits:
    tokens = settings.cache_tokens or CPU_CACHE_TOKENS
    # The size shapes the batches, so in deterministic mode it must not vary.
    fixed = settings.cache_tokens or torch.are_deterministic_algorithms_enabled()
    if model.device.type == "cuda" and not fixed:
        config, size = model.config, model.dtype.itemsize
        room = int(_SHARE * free_gpu_bytes(model.device))
        if delta_nets := kinds.count("delta_net"):
            room -= (2 * settings.max_calls + 1) * delta_nets * _state_bytes(config, size)
        token = (config.hidden_size + kinds.count("attention") * 2 * _key_width(config)) * size
        tokens = min(max(room // token, settings.chunk_tokens), _MOST_TOKENS)
    return Limits(tokens, settings.max_calls, settings.chunk_tokens, settings.speculative_tokens)


def _key_width(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return (getattr(config, "num_key_value_heads", None) or heads) * width


def _state_bytes(config: Any, size: int) -> int:
    values = config.linear_num_value_heads * config.linear_value_head_dim
    mixed = values + 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return 4 * values * config.linear_key_head_dim + size * mixed * config.linear_conv_kernel_dim
