"""Builds the policy, in the one order that lets no rank hold the whole model."""

import logging
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from patchgym.models import lora
from patchgym.models.families import family_of
from patchgym.models.files import loading
from patchgym.models.hardware import torch_dtype
from patchgym.models.loading import StoredWeights, empty_model, load_base_model, load_config
from patchgym.models.locating import ModelLocation, locate_model
from patchgym.models.policy import Head, Policy
from patchgym.models.settings import ModelSettings
from patchgym.models.shards import assign, local

log = logging.getLogger(__name__)

VALUE_HEAD = "value_head.safetensors"


def build_policy(settings: ModelSettings, head: Head, seed: int, mesh: Any = None) -> Policy:
    """Trained weights are float32, and frozen ones are in the settings' dtype."""
    source, config = locate_model(settings), load_config(settings)
    family = family_of(config, settings.family)
    if not family.shares_prefixes:
        log.warning(
            "This %s model trains on the generic path, which is correct but slower: "
            "each row is computed alone, with no shared prefixes.",
            config.model_type,
        )
    stored = settings if settings.lora.enabled else settings.model_copy(update={"dtype": "float32"})
    by_shards = mesh is not None and family.shares_prefixes
    if by_shards:
        lm = empty_model(config, torch_dtype(stored))
    else:  # only transformers knows how the checkpoints of other families name their weights
        lm = load_base_model(
            stored if mesh is None else stored.model_copy(update={"device": "cpu"})
        )

    adapter = None
    if settings.lora.enabled and source.adapter:
        adapter = lora.read_adapter(source.adapter, lm)
        if (adapter.rank, adapter.alpha) != (settings.lora.rank, settings.lora.alpha):
            kept = "Training continues the adapter in %s, with its own rank %d and alpha %g."
            log.warning(kept, source.adapter, adapter.rank, adapter.alpha)
    elif settings.lora.enabled:
        adapter = lora.new_adapter(lm, family, settings.lora)
    policy = Policy(lm, family, adapter, head)

    if mesh is not None:
        _shard(policy, mesh, torch_dtype(settings))
    if by_shards:
        _allocate(policy, settings.device)
        StoredWeights(source).fill(lm)
    if adapter:
        lora.initialise(policy.adapted, adapter, seed)
    elif source.adapter:
        lora.merge_adapter(lm, source.adapter)
    if policy.value_head:
        _start_value_head(policy.value_head, source)
    return policy


def _shard(policy: Policy, mesh: Any, dtype: torch.dtype) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for module in (*reversed(policy.layers), policy):
        fully_shard(module, mesh=mesh, mp_policy=precision)


def _allocate(policy: Policy, device: str) -> None:
    buffers = [
        (module, name, buffer)
        for module in policy.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    policy.to_empty(device=device)
    for module, name, buffer in buffers:  # rotary frequencies, which no checkpoint holds
        setattr(module, name, buffer.to(device))


def _start_value_head(head: torch.nn.Linear, source: ModelLocation) -> None:
    """From the folder that the model came from, or at zero."""
    path = (source.adapter or Path(source.base)) / VALUE_HEAD
    with loading(path):
        saved = load_file(path) if path.is_file() else None
        for name, weight in head.named_parameters():
            if saved is None:
                local(weight).zero_()
            else:
                assign(weight, saved[name])
