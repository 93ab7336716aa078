"""Which model to run, and on what. Free of torch, so that a recipe is checked at once."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from patchgym.settings import Settings

ALL_LINEAR = "all-linear"
# peft takes this one name without a list around it.
in_a_list = BeforeValidator(lambda targets: [targets] if targets == ALL_LINEAR else targets)


class LoraSettings(Settings):
    enabled: bool = True
    """Train a LoRA adapter. If false, every weight is trained."""
    rank: int = Field(16, ge=1)
    """The adapter's rank."""
    alpha: float = Field(32, gt=0)
    """The adapter's output is scaled by alpha / rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input, in supervised training only."""
    targets: Annotated[tuple[str, ...] | None, in_a_list] = Field(None, min_length=1)
    """Names of the linear layers to adapt, or `all-linear`. By default, the family's choice."""


class ModelSettings(Settings):
    name: str = Field("Qwen/Qwen3-0.6B", min_length=1)
    """A hub id, the folder of a model, an adapter or a run, or `bundled`."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of the arithmetic. Trained weights are always kept in float32."""
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    threads: int | None = Field(None, ge=1)
    """CPU threads. By default OMP_NUM_THREADS, or else the cores that the process may use."""
    family: str | None = None
    """The model family. By default it is found from the model's config."""
    lora: LoraSettings = LoraSettings()
    """Whether and how to train an adapter."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """Recompute layers in the backward pass. `auto` recomputes those that do not fit in memory."""
