"""A checkpoint's safetensors files, read one tensor, or a few rows of one, at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import cached_file

from patchgym.errors import InputError
from patchgym.models.failures import loading
from patchgym.models.families import expert_views, text_name
from patchgym.models.loading import fetch
from patchgym.models.locating import ModelLocation
from patchgym.models.shards import local, local_rows

INDEX = "model.safetensors.index.json"


class StoredWeights:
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
