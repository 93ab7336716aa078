"""Loads configs, tokenizers and text models with transformers, or one rank's shards of a model."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.utils import cached_file

from patchgym.errors import InputError
from patchgym.models.families import expert_views, text_name
from patchgym.models.files import loading
from patchgym.models.hardware import resolve_hardware, torch_dtype
from patchgym.models.locating import ModelLocation, locate_model
from patchgym.models.lora import merge_adapter
from patchgym.models.settings import ModelSettings
from patchgym.models.shards import local, local_rows

log = logging.getLogger(__name__)
INDEX = "model.safetensors.index.json"


def load_config(settings: ModelSettings, *, local_only: bool = False) -> Any:
    """The config of the model's text part."""
    return load_checkpoint_config(settings, local_only=local_only).get_text_config()


def load_checkpoint_config(settings: ModelSettings, *, local_only: bool = False) -> Any:
    load = partial(transformers.AutoConfig.from_pretrained, trust_remote_code=False)
    config = fetch(locate_model(settings), load, local_only=local_only)
    _refuse_hub_kernels(config, settings.name)
    return config


def _refuse_hub_kernels(config: Any, name: str) -> None:
    """transformers would fetch and import one, whatever `trust_remote_code` says."""
    if "/" in (kernel := str(config._attn_implementation)):
        raise InputError(
            f"cannot load {name}: its config.json names the kernel {kernel}, and patchgym never "
            "runs code that comes with a model. Remove attn_implementation there"
        )
    for part in filter(None, (getattr(config, key, None) for key in config.sub_configs)):
        _refuse_hub_kernels(part, name)


def is_multimodal(settings: ModelSettings) -> bool:
    """Whether the checkpoint holds the text model as one part of a larger one."""
    config = load_checkpoint_config(settings)
    return config.get_text_config() is not config


def load_tokenizer(settings: ModelSettings) -> Any:
    source = locate_model(settings)
    if source.adapter and (source.adapter / "tokenizer_config.json").is_file():
        source = ModelLocation(str(source.adapter))
    elif not Path(source.base).is_dir():
        load_checkpoint_config(settings)  # without a network it gives up in half the time

    def load(name: str, **where: Any) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, **where
        )
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # made up, for want of files
            raise InputError(f"{name} has no tokenizer; save one there with save_pretrained")
        return tokenizer

    return fetch(source, load)


def load_stop_ids(settings: ModelSettings) -> list[int]:
    """The tokens at which transformers stops this model."""
    source = locate_model(settings)
    for place in (*([ModelLocation(str(source.adapter))] if source.adapter else ()), source):
        with suppress(InputError):  # it has no generation config
            found = fetch(place, transformers.GenerationConfig.from_pretrained).eos_token_id
            return [found] if isinstance(found, int) else found or []
    return []


def copy_side_files(settings: ModelSettings, folder: Path) -> None:
    """Copy the checkpoint's settings for generation and for other kinds of input."""
    others = ("preprocessor", "video_preprocessor", "processor") if is_multimodal(settings) else ()
    for name in (f"{kind}_config.json" for kind in ("generation", *others)):
        with suppress(InputError):  # it has none
            find = partial(transformers.utils.cached_file, filename=name)
            shutil.copyfile(fetch(locate_model(settings), find), folder / name)


def load_base_model(settings: ModelSettings) -> Any:
    """The causal language model of the checkpoint's text part, frozen, without any adapter."""
    settings, source = resolve_hardware(settings), locate_model(settings)
    load_checkpoint_config(settings)  # for what it refuses
    load = partial(
        transformers.AutoModelForCausalLM.from_pretrained,
        dtype=torch_dtype(settings),
        output_loading_info=True,
        trust_remote_code=False,
        weights_only=True,
        adapter_kwargs={"local_files_only": True},  # with peft installed, it would ask the hub
    )
    model, report = fetch(source, load)
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random
        raise InputError(
            f"{source.base} lacks {len(missing)} weights of a causal language model, "
            f"such as {missing[0]}. Name a complete checkpoint"
        )
    with loading(source.base):
        return model.to(settings.device).requires_grad_(False).eval()


def empty_model(config: Any, dtype: torch.dtype) -> Any:
    """The causal language model with its parameters on the meta device, and real buffers."""

    def to_meta(module: Any, name: str, weight: Any) -> Any:
        return None if weight is None or weight.is_meta else torch.nn.Parameter(weight.to("meta"))

    with loading(config.name_or_path), register_module_parameter_registration_hook(to_meta):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, trust_remote_code=False
        )
    return model.requires_grad_(False).eval()


def load_text_model(settings: ModelSettings) -> Any:
    """The base model with its adapter merged in: a plain transformers model, frozen."""
    model = load_base_model(settings)
    if adapter := locate_model(settings).adapter:
        merge_adapter(model, adapter)
    return model


def fetch(source: ModelLocation, load: Callable[..., Any], *, local_only: bool = False) -> Any:
    """From the cache if it is there. Asking the hub first takes minutes without a network,
    and could change the model in the middle of a run."""
    attempt = partial(load, source.base, revision=source.revision)
    with loading(source.base):
        try:
            return attempt(local_files_only=True)
        except Exception:
            if local_only or Path(source.base).is_dir():
                raise
        log.info("asking the hub for files of %s", source.base)
        return attempt(local_files_only=False)


class StoredWeights:
    """A checkpoint's safetensors files, read one tensor, or a few rows of one, at a time."""

    def __init__(self, source: ModelLocation) -> None:
        self._base = source.base
        self._places: dict[str, tuple[Path, str]] = fetch(source, _places)

    def fill(self, model: nn.Module) -> None:
        """Read each rank's own rows straight into its shards of the base weights."""
        for name, weight in model.named_parameters():
            if ".lora_" in name:
                continue
            mine, rows = local(weight), local_rows(weight)
            experts = [] if name in self._places else expert_views(name, mine, rows.start)
            for part, view in experts:
                view.copy_(self._read(part, view.shape, slice(None)))
            if not experts and len(mine):
                mine.copy_(self._read(name, weight.shape, rows))

    def others(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """What the checkpoint holds beside the text model, such as a vision tower."""
        own = model.state_dict()
        for name, (path, key) in self._places.items():
            if name not in own:
                with safe_open(path, "pt") as file:
                    yield key, file.get_tensor(key)

    def _read(self, name: str, shape: tuple[int, ...], rows: slice) -> Tensor:
        if name not in self._places:
            raise InputError(f"{self._base} lacks the weight {name}. Name a complete checkpoint")
        path, key = self._places[name]
        with loading(self._base), safe_open(path, "pt") as file:
            stored = file.get_slice(key)
            if tuple(stored.get_shape()) != tuple(shape):
                raise ValueError(f"{key} is {stored.get_shape()}, its config says {list(shape)}")
            return stored[rows]


def _places(base: str, **where: Any) -> dict[str, tuple[Path, str]]:
    """Each weight's name in the text model -> its file, and its name there."""
    files = ["model.safetensors"]
    if index := cached_file(base, INDEX, _raise_exceptions_for_missing_entries=False, **where):
        files = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    places = {}
    for path in (Path(cached_file(base, file, **where)) for file in files):
        with safe_open(path, "pt") as opened:
            places.update({text_name(key): (path, key) for key in list(opened.keys())})
    return places
