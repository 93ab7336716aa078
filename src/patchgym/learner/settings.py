"""The learner's tables in a recipe. Free of torch, so that a recipe is checked at once."""

import math
from typing import Annotated, Literal

from pydantic import Field

from patchgym.errors import InputError
from patchgym.settings import Settings

Decay = Annotated[float, Field(ge=0, lt=1)]


class MeshSettings(Settings):
    replicate: int = Field(1, ge=1)
    """Copies of the model, each sharded over its own ranks."""
    shard: int | None = Field(None, ge=1)
    """Ranks over which one copy is sharded. By default, all that `replicate` leaves."""

    def shape(self, ranks: int) -> tuple[int, int]:
        shard = self.shard or max(1, ranks // self.replicate)
        if self.replicate * shard != ranks:
            raise InputError(
                f"learner.mesh: {self.replicate} x {shard} needs {self.replicate * shard} ranks, "
                f"but there are {ranks}. Change the mesh, or start that many with torchrun"
            )
        return self.replicate, shard


class LearnerSettings(Settings):
    micro_batch_tokens: int | None = Field(None, ge=1)
    """Larger trees are split. By default 8,192 on a CPU and 16,384 on a GPU, or 1.5 times the
    longest row if that is more."""
    mesh: MeshSettings = MeshSettings()
    """How the ranks are arranged, where there are several."""

    def token_limit(self, on_cpu: bool, longest: int) -> int:
        return self.micro_batch_tokens or max(8192 if on_cpu else 16384, longest * 3 // 2)


class OptimizerSettings(Settings):
    learning_rate: float = Field(1e-5, gt=0)
    """AdamW's peak learning rate."""
    warmup_steps: int = Field(0, ge=0)
    """Updates over which the rate rises to its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls towards 0 after the warm-up."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """The decay rates of Adam's two moments."""
    eps: float = Field(1e-8, gt=0)
    """Added to the root of Adam's second moment."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled weight decay, on matrices only."""
    max_grad_norm: float = Field(1.0, gt=0)
    """A longer gradient is scaled down to this norm."""

    def rate(self, done: int, steps: int) -> float:
        """The rate after `done` of `steps` updates. It is never 0, so no batch is wasted."""
        if done < self.warmup_steps:
            return self.learning_rate * (done + 1) / self.warmup_steps
        span = max(1, steps - self.warmup_steps)
        progress = min(done - self.warmup_steps, span - 1) / span
        cosine = (1 + math.cos(math.pi * progress)) / 2
        factor = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[self.schedule]
        return self.learning_rate * factor
