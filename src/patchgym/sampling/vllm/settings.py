"""Which vLLM servers to start, or where to find running ones."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, HttpUrl, model_validator

from patchgym.errors import InputError
from patchgym.plugins import Choice
from patchgym.sampling.vllm.installing import find_vllm
from patchgym.settings import Settings

_SHARED_MEMORY = Path("/dev/shm")
_OF_OWN_SERVERS = (
    "python", "tensor_parallel", "replicas", "devices", "gpu_memory", "context", "arguments",
)  # fmt: skip


class VllmSettings(Settings):
    urls: tuple[HttpUrl, ...] = ()
    """Running servers, one URL for each replica. If empty, the run starts its own."""
    python: str | None = None
    """The interpreter that has vLLM. By default that of `install-vllm`, or the trainer's."""
    tensor_parallel: int = Field(1, ge=1)
    """Devices for each replica."""
    replicas: int = Field(1, ge=1)
    """Servers to start. An episode stays with one of them."""
    devices: tuple[Annotated[int, Field(ge=0)], ...] = ()
    """The CUDA devices of the servers, among the visible ones. By default, the first."""
    colocated: bool | None = None
    """Whether servers sleep while the learner works. Yes, unless `urls` or `devices` is set.
    `eval` and `serve` have no learner, so there it is off."""
    gpu_memory: float | None = Field(None, gt=0, le=1)
    """The servers' share of each device's memory. By default 0.9, or if colocated, 0.8 less what
    the learner keeps there."""
    context: int | None = Field(None, ge=2)
    """The longest call, in tokens. By default, the model's own limit."""
    arguments: tuple[str, ...] = ()
    """More command-line arguments for the servers."""
    folder: Path | None = None
    """Where weights are handed over, at the same path for the servers. By default shared memory
    if it has 4 GiB free and the run starts the servers, else TMPDIR."""
    bucket_mb: float = Field(128, gt=0)
    """Full weights are sent in pieces of this size, or of one tensor if that is larger."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in _OF_OWN_SERVERS if self.urls else ():
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} is for servers that the run starts; remove it or urls")
        needed = self.tensor_parallel * self.replicas
        if self.devices and not len(self.devices) == len(set(self.devices)) == needed:
            raise ValueError(
                f"devices must name tensor_parallel x replicas = {needed} different devices"
            )
        return self

    def interpreter(self) -> str:
        if found := shutil.which(os.path.expanduser(self.python or find_vllm() or sys.executable)):
            return found
        remedy = "name a Python that has vLLM"
        raise InputError(f"sampler.python: {self.python} is no program; {remedy}")

    def handover(self) -> Path | None:
        """A container's shared memory may hold less than one tensor."""
        if self.folder or self.urls or not os.access(_SHARED_MEMORY, os.W_OK):
            return self.folder
        return _SHARED_MEMORY if shutil.disk_usage(_SHARED_MEMORY).free >= 4 << 30 else None

    @property
    def sleeps(self) -> bool:
        return not (self.urls or self.devices) if self.colocated is None else self.colocated


def without_learner(sampler: Choice) -> Choice:
    """Where nothing trains, vLLM need not leave memory free, unless it is told to."""
    if sampler.name.lower() != "vllm" or "colocated" in map(str.lower, sampler.options):
        return sampler
    return Choice(name=sampler.name, **sampler.options, colocated=False)
