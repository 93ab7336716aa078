"""Writes weights as vLLM reads them: under the names of the checkpoint that it has loaded."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file

from patchgym.models.families import checkpoint_name, checkpoint_tensors
from patchgym.models.files import save_tensors
from patchgym.models.locating import ADAPTER_WEIGHTS


def rename_adapter(folder: Path, multimodal: bool) -> None:
    if multimodal:
        path = folder / ADAPTER_WEIGHTS
        tensors = {checkpoint_name(name, True): t.clone() for name, t in load_file(path).items()}
        save_tensors(tensors, path)


def write_next_bucket(
    buckets: Iterator[dict[str, torch.Tensor]], path: Path, dtype: str, multimodal: bool
) -> bool:
    """False once there are no more."""
    bucket = next(buckets, None)
    if bucket is None:
        return False
    tensors = {}
    for name, tensor in checkpoint_tensors(bucket.items(), multimodal):
        # vLLM keeps some vectors, such as a delta net's decay rates, in float32.
        wanted = getattr(torch, dtype) if tensor.ndim > 1 else tensor.dtype
        tensors[name] = tensor.to("cpu", wanted, copy=True, memory_format=torch.contiguous_format)
    save_tensors(tensors, path)
    return True
