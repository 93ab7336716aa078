"""How near a phase comes to the fastest matrix product that this machine can do."""

from functools import cache

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.side import Bench, now
from patchgym.models.linear import project


@cache
def matrix_peak(bench: Bench) -> float:
    """In FLOP/s: the best of ten large products, through either of torch's libraries."""
    size = bench.tokens(2048 if bench.device == "cpu" else 8192)
    square = torch.randn(size, size, device=bench.device, dtype=getattr(torch, bench.dtype))
    seconds = []
    for multiply in [F.linear, project] * 5:
        began = now()
        multiply(square, square)
        seconds.append(now() - began)
    return 2 * size**3 / min(seconds)


def share_of_peak(bench: Bench, seconds: float, tokens: int, logits: int, passes: int = 1) -> float:
    """Counts the products with the frozen weights alone. Attention and LoRA count as overhead.

    `logits` is how many of the tokens go through the head. An update makes two passes.
    """
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(bench.model))
    layers = (each for each in model.base_model.modules() if isinstance(each, torch.nn.Linear))
    body, head = sum(each.weight.numel() for each in layers), model.lm_head.weight.numel()
    return round(2 * passes * (body * tokens + head * logits) / seconds / matrix_peak(bench), 2)
