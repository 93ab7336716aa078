"""What training takes on one device, worked out from the model's config alone."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from patchgym.errors import InputError
from patchgym.learner.settings import LearnerSettings
from patchgym.models import lora
from patchgym.models.families import Family, family_of
from patchgym.models.hardware import free_gpu_bytes, torch_dtype
from patchgym.models.loading import empty_model, load_config
from patchgym.models.logprobs import chunk_rows
from patchgym.models.policy import Policy
from patchgym.models.settings import ModelSettings


@dataclass(frozen=True)
class MemoryEstimate:
    """The learner's tensors on one device, in bytes. The sampler and the runtime come on top."""

    weights: int
    gradients: int
    optimizer: int
    """Adam's two moments, and the reference policy if there is one."""
    activations: int
    """Of one micro-batch, with the log-prob head."""
    working: int
    """Weights that are gathered or rounded for the arithmetic, and their gradients."""

    @property
    def total(self) -> int:
        return sum(vars(self).values())

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in vars(self).items())
        return f"{self.total / 1e9:.1f} GB per device ({parts})"


def estimate_memory(
    model: ModelSettings,
    learner: LearnerSettings,
    context: int,
    ranks: int = 1,
    *,
    reference: bool = False,
) -> MemoryEstimate | None:
    """For calls of up to `context` tokens. None where the config is not on this machine.

    With `gradient_checkpointing = "auto"` this is the least that the learner needs: it keeps
    more activations only where there is room.
    """
    try:
        config = load_config(model, local_only=True)
    except InputError:
        return None
    on_cpu = model.device == "cpu" or (model.device == "auto" and not torch.cuda.is_available())
    # A recipe for GPUs is often checked on a machine that has none.
    chosen = model.model_copy(update={"device": "cpu"})
    dtype = torch.bfloat16 if model.dtype == "auto" and not on_cpu else torch_dtype(chosen)
    size, family = dtype.itemsize, family_of(config, model.family)
    lm = empty_model(config, dtype)
    adapter = lora.new_adapter(lm, family, model.lora) if model.lora.enabled else None
    policy = Policy(lm, family, adapter, "tokens")

    trained = sum(weight.numel() for weight in policy.trained().values())
    frozen = _count(policy) - trained
    _, shards = learner.mesh.shape(ranks)
    layer = max(map(_count, policy.layers), default=0)
    root = _count(policy) - sum(map(_count, policy.layers))
    unembedding = lm.get_output_embeddings().weight.numel()

    tokens = max(context, learner.token_limit(on_cpu, context))
    per_layer = activation_bytes(config, family, size, adapter is None)
    kept, passing = sum(per_layer), max(per_layer) // 2  # gradients on their way through a layer
    if model.gradient_checkpointing is not False:
        kept, passing = len(per_layer) * config.hidden_size * size, passing + max(per_layer)
    logits = tokens * config.vocab_size
    chunk = chunk_rows(config.vocab_size, on_cpu) * config.vocab_size
    head = (8 if size == 4 else 10) * min(logits, chunk) if family.shares_prefixes else 16 * logits
    activations = tokens * kept + max(head, tokens * passing)

    # Sharded, the root and two layers are whole at a time.
    working = size * (root + 2 * layer) if ranks > 1 else size * trained * (size < 4)
    gradients = size * unembedding
    if ranks > 1:  # each is reduced in float32; the root's last, when the activations are gone
        gradients = max(gradients + (size + 4) * layer, (size + 4) * root - activations)
    return MemoryEstimate(
        weights=(frozen * size + trained * 4) // shards,
        gradients=trained * 4 // shards,
        optimizer=trained * (12 if reference else 8) // shards,
        activations=activations,
        working=working + (0 if adapter else gradients),
    )


def activation_bytes(config: Any, family: Family, size: int, full: bool) -> list[int]:
    """What each layer keeps of one token for the backward pass, at `size` bytes a number."""
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or hidden // heads
    queries, keys = heads * width, (getattr(config, "num_key_value_heads", None) or heads) * width
    norm = 4 + size * full  # a norm keeps its input in float32
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    mlp = inner * (2 if family.shares_prefixes and not full else 4)
    if experts := getattr(config, "num_experts_per_tok", None):
        mlp = experts * (getattr(config, "moe_intermediate_size", inner) * 4 + 2 * hidden)
    common = 2 * hidden * (norm + size) + mlp * size
    attention = 2 * (queries + keys) * size + (queries + keys) * norm * (family.name != "llama")
    kinds = family.layer_kinds(config)
    if "delta_net" not in kinds:
        return [common + attention] * len(kinds)
    values = config.linear_num_value_heads * config.linear_value_head_dim
    mixed = values + 2 * config.linear_num_key_heads * config.linear_key_head_dim
    delta_net = 3 * mixed * size + values * (16 + 2 * size)
    gate = 2 * queries * size
    return [common + (delta_net if kind == "delta_net" else attention + gate) for kind in kinds]


def activation_budget(device: torch.device) -> int:
    """How many bytes of activations may be kept rather than recomputed."""
    if device.type == "cuda":
        return free_gpu_bytes(device) // 3
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # no cgroup, or no limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total // 3 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _count(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
