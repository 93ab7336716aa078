"""Writes tensors to a file that others may read as far as the umask allows."""

from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()  # for its mode: safetensors puts a file of mode 0600 in its place
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)
