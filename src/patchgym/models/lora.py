"""LoRA adapters: where they go, how they start, and peft's format for them on disk."""

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from patchgym.errors import InputError
from patchgym.models.families import Family, text_name
from patchgym.models.files import loading, save_tensors
from patchgym.models.linear import Linear
from patchgym.models.locating import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelLocation
from patchgym.models.settings import ALL_LINEAR, LoraSettings
from patchgym.models.shards import assign, local, local_rows
from patchgym.records import derive_seed
from patchgym.settings import suggest

_PREFIX = "base_model.model."
# peft's options that leave W + BA as it is. It keeps adding others, so those are all refused.
_HARMLESS = re.compile(
    r"peft_\w+|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode|r|lora_alpha"
    r"|lora_dropout|use_rslora|(target|exclude)_modules|layers_\w+|fan_in_fan_out|bias|eva_config"
    r"|init_lora_weights|megatron_core|qalora_group_size|runtime_config|ensure_weight_tying"
)
# Others, such as PiSSA and OLoRA, also change the base model's weights.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    layers: tuple[str, ...]
    weights: Mapping[str, Tensor]
    """By `LAYER.lora_A` and `LAYER.lora_B`. Empty for an adapter that is yet to be initialised."""


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Those that can take an adapter: all but the head."""
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D, Linear) and "." in name
    }


def new_adapter(model: nn.Module, family: Family, settings: LoraSettings) -> Adapter:
    names = list(linear_layers(model))

    def matching(*targets: str) -> set[str]:
        endings = tuple(f".{target}" for target in targets)
        return {name for name in names if f".{name}".endswith(endings)}

    chosen = set() if settings.targets else matching(*family.lora_targets) or set(names)
    for target in settings.targets or ():
        found = set(names) if target == ALL_LINEAR else set()
        found |= matching(target, *family.lora_equivalents.get(target, ()))
        if not found:
            remedy = suggest(target, {name.rpartition(".")[2] for name in names})
            raise InputError(f"model.lora.targets: no linear layer is named {target!r}; {remedy}")
        chosen |= found
    if not chosen:
        raise InputError(
            "this model has no layer that LoRA can adapt; set model.lora.enabled=false"
        )
    return Adapter(settings.rank, settings.alpha, tuple(sorted(chosen)), {})


def initialise(layers: Mapping[str, Linear], adapter: Adapter, seed: int) -> None:
    """The adapter's own weights, or peft's distribution, drawn from the seed and the name alone."""
    for name, layer in layers.items():
        assert layer.lora_A is not None and layer.lora_B is not None
        if adapter.weights:
            assign(layer.lora_A, adapter.weights[f"{name}.lora_A"])
            assign(layer.lora_B, adapter.weights[f"{name}.lora_B"])
        else:
            generator = torch.Generator().manual_seed(derive_seed(seed, "lora", name))
            bound = layer.lora_A.shape[1] ** -0.5
            values = torch.empty(layer.lora_A.shape).uniform_(-bound, bound, generator=generator)
            assign(layer.lora_A, values)
            local(layer.lora_B).zero_()


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float, transposed: bool) -> Tensor:
    """A copy of the weight with the update added, rounded once."""
    left, right = (a.T, b.T) if transposed else (b, a)
    return torch.addmm(weight.float(), left.float(), right.float(), alpha=scale).to(weight.dtype)


def merge_adapter(model: nn.Module, folder: Path) -> None:
    """Add a saved adapter to the model's weights for good, sharded or not."""
    adapter = read_adapter(folder, model)
    for name in adapter.layers:
        layer = model.get_submodule(name)
        weight, transposed = layer.get_parameter("weight"), _is_transposed(layer)
        mine, rows = local(weight), local_rows(weight)
        a, b = (adapter.weights[f"{name}.lora_{side}"].to(mine.device) for side in "AB")
        a, b = (a[:, rows], b) if transposed else (a, b[rows])
        mine.copy_(merged(mine, a, b, adapter.alpha / adapter.rank, transposed))


def read_adapter(folder: Path, model: nn.Module) -> Adapter:
    """Every saved tensor must fit the model: one that is skipped would serve the base silently."""
    with loading(folder):
        config = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8-sig"))
        rank, alpha = int(config["r"]), float(config["lora_alpha"])
        weights = {
            text_name(key).removeprefix(_PREFIX).removesuffix(".weight"): tensor
            for key, tensor in load_file(folder / ADAPTER_WEIGHTS).items()
        }
    remedy = "Check its base model, or merge it with peft's merge_and_unload and name the result"
    variants = [
        option for option, value in config.items() if value and not _HARMLESS.fullmatch(option)
    ]
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        variants.insert(0, f"init_lora_weights = {start}")
    if variant := ", ".join(variants):
        raise InputError(f"{folder}: only plain LoRA is supported, not {variant}. {remedy}")
    shapes: dict[str, tuple[int, ...]] = {}
    layers = {n: layer for n, layer in linear_layers(model).items() if f"{n}.lora_A" in weights}
    for name, layer in layers.items():
        outputs, inputs = layer.get_parameter("weight").shape[:: -1 if _is_transposed(layer) else 1]
        shapes |= {f"{name}.lora_A": (rank, inputs), f"{name}.lora_B": (outputs, rank)}
    found = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    if found != shapes or not found:
        what, _ = min(found.items() ^ shapes.items(), default=("an empty adapter", ()))
        raise InputError(f"{folder}: {what} does not fit the model. {remedy}")
    if skipped := next((name for name in layers if not _is_target(name, config)), None):
        raise InputError(f"{folder}: {skipped} is not among its target_modules. {remedy}")
    if config.get("use_rslora"):
        alpha *= math.sqrt(rank)
    return Adapter(rank, alpha, tuple(sorted(layers)), weights)


def _is_target(layer: str, config: Mapping[str, Any]) -> bool:
    """peft ignores the weights of other layers. It reads a pattern itself, and that is trusted."""
    targets = config.get("target_modules")
    return not isinstance(targets, list) or any(
        layer.endswith(text_name(target).rpartition("model.")[2]) for target in targets
    )


def write_adapter(folder: Path, adapter: Adapter, model: nn.Module, source: ModelLocation) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {f"{_PREFIX}{name}.weight": value.cpu() for name, value in adapter.weights.items()}
    save_tensors(tensors, folder / ADAPTER_WEIGHTS)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.base,
        "revision": source.revision,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha % 1 == 0 else adapter.alpha,
        "target_modules": _shortest_names(adapter.layers, linear_layers(model)),
        "fan_in_fan_out": _is_transposed(model.get_submodule(adapter.layers[0])),
        "bias": "none",
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _shortest_names(chosen: Collection[str], every: Collection[str]) -> list[str]:
    """`q_proj` where every such layer is adapted, else the whole names."""
    skipped = {name.rpartition(".")[2] for name in set(every) - set(chosen)}
    lasts = {name: name.rpartition(".")[2] for name in chosen}
    return sorted({name if last in skipped else last for name, last in lasts.items()})


def _is_transposed(layer: nn.Module) -> bool:
    return layer.transposed if isinstance(layer, Linear) else isinstance(layer, Conv1D)
