"""What a recipe's `sampler.name = "auto"` stands for on this machine."""

from typing import Any

from patchgym.plugins import Choice
from patchgym.sampling.settings import EmbeddedSettings
from patchgym.sampling.vllm.installing import find_vllm
from patchgym.settings import plain_key


def chosen_sampler(auto: Choice, device: str, context: int, needs_embedded: bool) -> Choice:
    """vLLM on a GPU where it is installed. The keys that are given belong to one of the two."""
    options: dict[str, Any] = {plain_key(key): value for key, value in auto.options.items()}
    if options:
        is_vllm = not options.keys() & EmbeddedSettings.model_fields
    else:
        is_vllm = not needs_embedded and find_vllm() is not None and _is_gpu(device)
    if is_vllm and "urls" not in options:
        options.setdefault("context", context)
    return type(auto)(name="vllm" if is_vllm else "embedded", **options)


def _is_gpu(device: str) -> bool:
    import torch

    return torch.cuda.is_available() if device == "auto" else device != "cpu"
