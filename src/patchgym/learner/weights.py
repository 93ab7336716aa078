"""The learner's weights on their way out: to a sampler in buckets, or to a folder."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from torch import Tensor

from patchgym.errors import InputError
from patchgym.learner.worker import Crew, Worker
from patchgym.models import loading
from patchgym.models.building import VALUE_HEAD
from patchgym.models.families import checkpoint_tensors
from patchgym.models.files import save_tensors
from patchgym.models.locating import locate_model
from patchgym.models.lora import write_adapter

_FILE_BYTES = 2**31
_LM = "lm."


class LearnerWeights:
    """The Weights protocol. It reads the weights as they are when it is asked."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._settings, self._policy = crew.worker.settings, crew.worker.policy

    @property
    def is_adapter(self) -> bool:
        return self._policy.adapter is not None

    def save_adapter(self, folder: Path) -> None:
        assert self._policy.adapter, "full weights have no adapter"
        adapter = replace(self._policy.adapter, weights=self._exact(_LM))
        write_adapter(folder, adapter, self._policy.lm, locate_model(self._settings))

    def buckets(self, max_bytes: int) -> Iterator[dict[str, Tensor]]:
        adapted = [f"{name}.weight" for name in self._policy.adapted]
        return self._buckets(adapted or list(dict(self._policy.lm.named_parameters())), max_bytes)

    def export(self, folder: Path, merge: bool) -> None:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} is in use; export to a new or empty folder")
        folder.mkdir(parents=True, exist_ok=True)
        loading.load_tokenizer(self._settings).save_pretrained(folder)
        if head := self._exact("value_head."):
            save_tensors({name: tensor.cpu() for name, tensor in head.items()}, folder / VALUE_HEAD)
        if self.is_adapter and not merge:
            self.save_adapter(folder)
        else:
            self._save_model(folder)

    def _exact(self, prefix: str) -> dict[str, Tensor]:
        names = [name for name in self._crew.worker.trained if name.startswith(prefix)]
        tensors = self._crew.call(Worker.gather, names, False)[0]
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

    def _buckets(self, names: list[str], max_bytes: int) -> Iterator[dict[str, Tensor]]:
        tensors, width = self._policy.lm.state_dict(), self._crew.worker.dtype.itemsize
        for group in _grouped(((name, tensors[name]) for name in names), max_bytes, width):
            bucket = self._crew.call(Worker.gather, [_LM + name for name in group], True)[0]
            bucket = {name.removeprefix(_LM): tensor for name, tensor in bucket.items()}
            yield bucket
            bucket.clear()

    def _save_model(self, folder: Path) -> None:
        """In the layout of the checkpoint that it came from, one file's worth at a time."""
        lm, known = self._policy.lm, self._policy.family.shares_prefixes
        every = dict(lm.named_parameters(remove_duplicate=False))
        tied = every.keys() - dict(lm.named_parameters())
        names = [name for name in lm.state_dict() if name not in tied and ".lora_" not in name]
        tensors: Iterable[tuple[str, Tensor]] = (
            (name, tensor.cpu())
            for bucket in self._buckets(names, _FILE_BYTES // 16)
            for name, tensor in bucket.items()
        )
        config = type(lm.config).from_dict(lm.config.to_dict())
        config.architectures = [type(lm).__name__]
        if known and loading.is_multimodal(self._settings):
            stored = loading.StoredWeights(locate_model(self._settings))
            tensors = chain(checkpoint_tensors(tensors, True), stored.others(lm))
            config = loading.load_checkpoint_config(self._settings)
        elif known:
            tensors = checkpoint_tensors(tensors, False)

        files: dict[str, str] = {}
        size = 0
        for number, group in enumerate(_grouped(tensors, _FILE_BYTES), 1):
            file = f"model-{number:05}.safetensors"
            save_tensors({n: t.contiguous() for n, t in group.items()}, folder / file)
            files |= dict.fromkeys(group, file)
            size += sum(tensor.nbytes for tensor in group.values())
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / loading.INDEX).write_text(json.dumps(index, indent=2) + "\n")
        loading.copy_side_files(self._settings, folder)
        config.dtype = config.get_text_config().dtype = self._crew.worker.dtype
        config.save_pretrained(folder)  # last: a folder without it is not taken for a model


def _grouped(
    tensors: Iterable[tuple[str, Tensor]], max_bytes: int, width: int | None = None
) -> Iterator[dict[str, Tensor]]:
    """Groups of at most `max_bytes`, or of one larger tensor, at `width` bytes an element."""
    group: dict[str, Tensor] = {}
    used = 0
    for name, tensor in tensors:
        size = tensor.numel() * (width or tensor.element_size())
        if group and used + size > max_bytes:
            yield group
            group, used = {}, 0
        group[name] = tensor
        used += size
    if group:
        yield group
