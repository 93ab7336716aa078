"""One rank's share of the learner. Every rank calls the same methods in the same order."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from patchgym.learner.checkpoint import read_tensors, write_tensors
from patchgym.learner.memory import activation_budget, activation_bytes
from patchgym.learner.settings import OptimizerSettings
from patchgym.learner.terms import Outputs, Row, Term
from patchgym.models.building import build_policy
from patchgym.models.forest import Forest
from patchgym.models.hardware import torch_dtype, without_denormals
from patchgym.models.lora import merged
from patchgym.models.policy import Head, Scores
from patchgym.models.settings import ModelSettings
from patchgym.models.shards import checksum, local, whole
from patchgym.records import derive_seed

Result = TypeVar("Result")

_FILLER = Row((0, 0), (1,))  # what a rank runs when it has no work, to stay in step
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Worker:
    def __init__(self, settings: ModelSettings, head: Head, seed: int, mesh: Any = None) -> None:
        self.settings, self.mesh = settings, mesh
        self.rank: int = 0 if mesh is None else mesh.get_rank()
        self.ranks: int = 1 if mesh is None else mesh.size()
        self.device, self.dtype = torch.device(settings.device), torch_dtype(settings)
        self.policy = build_policy(settings, head, seed, mesh)
        self.trained = self.policy.trained()
        self.optimizer: Optimizer | None = None
        self.reference: dict[str, Tensor] = {}

    def begin(self, settings: OptimizerSettings | None, done: int) -> None:
        self.discard()
        self.optimizer = None  # freed before the new moments are made
        if settings:
            self.optimizer = Optimizer(self.trained, settings, done)

    def keep_reference(self, keep: bool) -> None:
        self.reference = {}
        if keep:
            self.reference = {name: w.detach().clone() for name, w in self.trained.items()}

    @torch.enable_grad()
    def backward(
        self, batches: list[list[Term]], temperature: float, scale: float, dropout_seed: int | None
    ) -> dict[str, float]:
        """Add to the gradients, and return sums."""
        sums: dict[str, Any] = defaultdict(float)
        with self._dropout(dropout_seed):
            for terms in batches:
                with self._mixed_precision():
                    rows = [row for term in terms for row in term.rows]
                    entropy = any(getattr(term, "needs_entropy", False) for term in terms)
                    scores, outputs, tokens = self._forward(rows, temperature, entropy)
                    # Through both heads, so that every rank has a gradient for every weight.
                    loss = scores.logprobs[:0].sum() + scores.values[:0].sum()
                    remaining = iter(outputs)
                    for term in terms:
                        part, metrics = term.loss([next(remaining) for _ in term.rows])
                        loss = loss + part
                        for name, value in metrics.items():
                            sums[name] += value.detach() if isinstance(value, Tensor) else value
                    (loss * (scale * self.ranks)).backward()  # FSDP2 takes the mean over ranks
                sums["loss"] += loss.detach()
                if terms:
                    sums["entropy"] += scores.entropy.detach().sum()
                    sums["tokens"] += tokens
        return {name: float(value) for name, value in sums.items()}

    @torch.no_grad()
    def score(
        self, batches: list[list[Row]], temperature: float, reference: bool
    ) -> list[tuple[Any, Any]]:
        """Arrays, in the order of the rows: they travel between ranks more cheaply than tensors."""
        with self._as_reference() if reference else nullcontext(), self._mixed_precision():
            outputs = [each for rows in batches for each in self._forward(rows, temperature)[1]]
            if self.mesh is not None:  # FSDP2 keeps the root whole for a backward pass
                root: Any = self.policy
                root.reshard()
        return [(each.logprobs.cpu().numpy(), each.values.cpu().numpy()) for each in outputs]

    def squared_gradient(self) -> float:
        assert self.optimizer
        return self.optimizer.squared_gradient()

    def step(self, rate: float, gradient_scale: float) -> None:
        assert self.optimizer
        self.optimizer.step(rate, gradient_scale)
        self.discard()

    def discard(self) -> None:
        for weight in self.trained.values():
            weight.grad = None
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # a sampler on the same device wakes next

    def state(self) -> dict[str, Tensor]:
        """Every tensor of a checkpoint."""
        moments = self.optimizer.moments() if self.optimizer else {}
        reference = {f"reference/{name}": weight for name, weight in self.reference.items()}
        weights = {name: weight.detach() for name, weight in self.trained.items()}
        return weights | moments | reference

    def checksums(self, whole_state: bool) -> dict[str, int]:
        tensors = self.state() if whole_state else self.trained
        sums = torch.stack([checksum(tensor) for tensor in tensors.values()]).tolist()
        return dict(zip(tensors, sums, strict=True))

    def save(self, folder: Path) -> None:
        write_tensors(self.state(), folder, sharded=self.mesh is not None)

    def load(self, folder: Path) -> None:
        read_tensors(self.state(), folder)

    @torch.no_grad()
    def gather(self, names: Sequence[str], for_inference: bool) -> dict[str, Tensor]:
        """Whole tensors, on rank 0. For inference they are rounded, with the adapter merged in."""
        gathered = {}
        for name in names:
            path, _, leaf = name.rpartition(".")
            module: Any = self.policy.get_submodule(path)
            rounded = for_inference and isinstance(getattr(module, leaf), torch.nn.Parameter)
            tensor = whole(getattr(module, leaf), self.dtype if rounded else None)
            if for_inference and leaf == "weight" and getattr(module, "lora_A", None) is not None:
                a, b = whole(module.lora_A), whole(module.lora_B)
                tensor = merged(tensor, a, b, module.scale, module.transposed)
            if self.rank == 0:
                gathered[name] = tensor
        return gathered

    def _forward(
        self, rows: list[Row], temperature: float, entropy: bool = False
    ) -> tuple[Scores, list[Outputs], int]:
        scored = [row for row in rows if row.positions] or [_FILLER]
        forest, sources = Forest.grow(
            [row.context for row in scored],
            [[position - 1 for position in row.positions] for row in scored],
            share=self.policy.family.shares_prefixes,
        )
        targets = [target for row in scored for target in row.targets]
        # Samples that begin alike score the same token at the same place: do that once.
        picks = torch.from_numpy(np.stack([np.concatenate(sources), targets]))
        keys, copies = (picks[0] << 32 | picks[1]).to(self.device).unique(return_inverse=True)
        self.policy.recomputed = self._layers_to_recompute(len(forest))
        unique = self.policy(forest, keys >> 32, keys & 0xFFFFFFFF, temperature, entropy)
        counts = [len(row.positions) for row in rows]
        scores = Scores(*(each.index_select(0, copies[: sum(counts)]) for each in unique))
        columns = [scores.logprobs, scores.values, *[scores.entropy] * entropy]
        outputs = map(Outputs, *(each.split(counts or 1) for each in columns))
        return scores, list(outputs)[: len(rows)], len(forest)

    def _layers_to_recompute(self, tokens: int) -> int:
        layers, chosen = len(self.policy.layers), self.settings.gradient_checkpointing
        if chosen != "auto":
            return layers * chosen
        if not self.policy.family.shares_prefixes:  # what its layers keep is not known
            return layers
        config, full = self.policy.lm.config, self.policy.adapter is None
        per_layer = max(activation_bytes(config, self.policy.family, self.dtype.itemsize, full))
        return max(0, layers - activation_budget(self.device) // (tokens * per_layer))

    def _mixed_precision(self) -> AbstractContextManager[None]:
        if self.mesh is not None or self.dtype == torch.float32:
            return nullcontext()
        return self.policy.computing_in(self.dtype)

    @contextmanager
    def _dropout(self, seed: int | None) -> Iterator[None]:
        """Its masks come from the seed, so a checkpoint has no generator to keep."""
        if seed is None:
            yield
            return
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(derive_seed(seed, self.rank))
            for layer in self.policy.adapted.values():
                layer.dropout = self.settings.lora.dropout
            try:
                yield
            finally:
                for layer in self.policy.adapted.values():
                    layer.dropout = 0.0

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        def exchange() -> None:
            for name, weight in self.trained.items():
                ours, theirs = local(weight), local(self.reference[name])
                held = ours.clone()
                ours.copy_(theirs)
                theirs.copy_(held)

        exchange()
        try:
            yield
        finally:
            exchange()


class PerRank(list[Any]):
    """An argument of which each rank gets only its own entry."""


def share_of(rank: int, args: tuple[Any, ...]) -> list[Any]:
    return [arg[rank] if isinstance(arg, PerRank) else arg for arg in args]


class Crew:
    """How the learner reaches its workers: here, the one in this process."""

    size = 1
    worker: Worker
    """This process's own."""

    def start(self, model: ModelSettings, head: Head, seed: int, shape: tuple[int, int]) -> None:
        self.worker = Worker(model, head, seed)

    def call(self, method: Callable[..., Result], *args: Any) -> list[Result]:
        """Run a method of Worker on every rank, and return the results by rank."""
        return [self._run(method, *share_of(0, args))]

    def _run(self, method: Callable[..., Result], *args: Any) -> Result:
        device = self.worker.device  # the current one is per thread, and callers change threads
        with torch.cuda.device(device) if device.type == "cuda" else without_denormals():
            return method(self.worker, *args)


class Optimizer:
    """AdamW over the trained weights, sharded or not."""

    def __init__(
        self, weights: Mapping[str, Tensor], settings: OptimizerSettings, done: int
    ) -> None:
        self.weights = weights
        matrices = [weight for weight in weights.values() if weight.ndim > 1]
        others = [weight for weight in weights.values() if weight.ndim <= 1]
        groups: list[Any] = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
        self.adam = torch.optim.AdamW(
            groups,
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        # Made now, not at the first step: a checkpoint is read into them in place.
        for weight in weights.values():
            self.adam.state[weight] = {moment: torch.zeros_like(weight) for moment in _MOMENTS}
            self.adam.state[weight]["step"] = torch.tensor(float(done), device=weight.device)

    def moments(self) -> dict[str, Tensor]:
        return {
            f"{moment}/{name}": self.adam.state[weight][moment]
            for name, weight in self.weights.items()
            for moment in _MOMENTS
        }

    def squared_gradient(self) -> float:
        """Of this rank's shards."""
        gradients = [local(w.grad) for w in self.weights.values() if w.grad is not None]
        norms = [torch.linalg.vector_norm(gradient) for gradient in gradients]
        return torch.stack(norms).double().square().sum().item() if norms else 0.0

    def step(self, rate: float, gradient_scale: float) -> None:
        for weight in self.weights.values():
            if weight.grad is None:  # so that all weights have taken the same number of steps
                weight.grad = torch.zeros_like(weight)
            elif gradient_scale != 1:
                local(weight.grad).mul_(gradient_scale)
        for group in self.adam.param_groups:
            group["lr"] = rate
        self.adam.step()
