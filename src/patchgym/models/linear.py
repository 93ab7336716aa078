"""Linear layers: on the faster of torch's CPU libraries, and with an optional LoRA update."""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_IS_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


def _use_onednn(weight: Tensor) -> bool:
    """torch sends bfloat16 there by itself, but float32 to MKL, which is faster only on Intel."""
    return HAS_ONEDNN and not _IS_INTEL and weight.is_cpu and weight.dtype == torch.float32


def project(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`, where no gradient is needed. Each row may have its own bias."""
    if not _use_onednn(weight) or not len(rows):
        return F.linear(rows, weight, bias)
    if bias is not None and bias.ndim == 2:
        return torch.ops.mkldnn._linear_pointwise.binary(rows, bias, weight, None, "add")
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def add_product(total: Tensor | None, rows: Tensor, weight: Tensor) -> Tensor:
    """`total + rows @ weight.T`. It may overwrite `total`."""
    if total is None or _use_onednn(weight):
        return project(rows, weight, total)
    return total.addmm_(rows, weight.T)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A checkpoint recomputes up to the last saved tensor, so a frozen layer saves none.
        ctx.weight, ctx.bias_shape = weight, None if bias is None else bias.shape
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(rows)
        return project(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        return (
            project(grad, ctx.weight.T) if for_rows else None,
            grad.T @ ctx.saved_tensors[0] if for_weight else None,
            grad.sum_to_size(ctx.bias_shape) if for_bias else None,
        )


class Linear(nn.Module):
    """Takes the place of a linear layer, and keeps its parameters and their names."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.weight: Tensor = layer.get_parameter("weight")
        self.bias: Any = layer.bias
        self.transposed = not isinstance(layer, nn.Linear)  # GPT-2's Conv1D
        self.lora_A: Tensor | None = None  # [rank, inputs]
        self.lora_B: Tensor | None = None  # [outputs, rank]
        self.scale = 0.0
        self.dropout = 0.0

    def adapt(self, rank: int, scale: float) -> None:
        """Add LoRA's two matrices, without values."""
        outputs, inputs = self.weight.shape[:: -1 if self.transposed else 1]
        self.lora_A = nn.Parameter(torch.empty(rank, inputs, device=self.weight.device))
        self.lora_B = nn.Parameter(torch.empty(outputs, rank, device=self.weight.device))
        self.scale = scale

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        weight = self.weight.T if self.transposed else self.weight
        bias = self.bias
        if self.lora_A is not None and self.lora_B is not None:
            low = F.linear(F.dropout(rows, self.dropout), self.lora_A) * self.scale
            bias = F.linear(low, self.lora_B, bias)  # the large product adds it on its way out
        out = (_Project.apply if _use_onednn(weight) else F.linear)(rows, weight, bias)
        return out.unflatten(0, inputs.shape[:-1])
