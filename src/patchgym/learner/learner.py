"""The learner: takes loss terms over token rows, and knows no algorithm."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from pydantic import BaseModel

from patchgym.errors import InputError, PatchgymError
from patchgym.learner import checkpoint, packing
from patchgym.learner.settings import LearnerSettings, OptimizerSettings
from patchgym.learner.terms import Outputs, Row, Term
from patchgym.learner.weights import LearnerWeights
from patchgym.learner.worker import Crew, PerRank, Worker
from patchgym.models.hardware import resolve_hardware
from patchgym.models.policy import Head
from patchgym.models.settings import ModelSettings
from patchgym.records import Ids, derive_seed

_STATE_FILE = "learner.json"
_CPU_FILL = 1024  # tokens: a CPU is no faster on more, and memory grows
_FIRST_LOSS_SCALE = 2.0**16
_LOSS_SCALE_GROWS_EVERY = 200


class _Progress(BaseModel):
    """What a checkpoint holds beside its tensors."""

    optimizer: OptimizerSettings | None = None
    steps: int = 0
    done: int = 0
    dropout: bool = False
    has_reference: bool = False
    loss_scale: float | None = None
    """Keeps float16 gradients from underflowing."""
    shapes: str = ""
    checksum: str = ""


class Learner:
    """Use it from one thread at a time. `distributed.ranks.open_learner` spreads it over ranks."""

    def __init__(
        self,
        model: ModelSettings,
        settings: LearnerSettings,
        *,
        seed: int,
        head: Head = "tokens",
        crew: Crew | None = None,
    ) -> None:
        self.model, self.settings = resolve_hardware(model), settings
        self._seed, self._crew = seed, crew or Crew()
        shape = settings.mesh.shape(self._crew.size)
        self._shards = shape[1]  # the first ranks hold one whole copy between them
        self._crew.start(self.model, head, seed, shape)
        self.policy = self._crew.worker.policy
        self._progress = _Progress()
        self._pending: list[tuple[Sequence[Term], float]] = []

    def begin(self, optimizer: OptimizerSettings, steps: int, *, dropout: bool = False) -> None:
        """Start a fresh optimiser, and a schedule of this many updates."""
        self._pending.clear()
        self._crew.call(Worker.begin, optimizer, 0)
        fresh = {"optimizer": optimizer, "steps": steps, "done": 0, "dropout": dropout}
        self._progress = self._progress.model_copy(update=fresh)

    def freeze_reference(self) -> None:
        """The policy as it is now becomes the reference for KL and DPO."""
        self._crew.call(Worker.keep_reference, True)
        self._progress.has_reference = True

    def backward(self, terms: Sequence[Term], *, temperature: float = 1.0) -> dict[str, float]:
        """Add the terms' gradient to what has gathered since the last update."""
        shares = self._plan([term.rows for term in terms])
        batches = PerRank([[terms[i] for i in batch] for batch in share] for share in shares)
        seed = None
        if self._progress.dropout and self.model.lora.dropout:
            seed = derive_seed(self._seed, "dropout", self._progress.done, len(self._pending))
        self._pending.append((terms, temperature))
        totals = Counter[str](loss=0, entropy=0, tokens=0)
        for sums in self._crew.call(Worker.backward, batches, temperature, self._loss_scale, seed):
            totals.update(sums)
        rows = [row for term in terms for row in term.rows]
        return {
            **totals,
            "entropy": totals["entropy"] / max(1, sum(len(row.positions) for row in rows)),
            "tokens": int(totals["tokens"]),
            "tokens_unpacked": sum(max(row.positions, default=0) for row in rows),
        }

    def apply(self) -> dict[str, float]:
        """Clip the gradient, take one step and drop the gradient."""
        progress = self._progress
        assert progress.optimizer, "call begin() first"
        while not math.isfinite(norm := self._gradient_norm()):
            pending = list(self._pending)
            self.discard()
            if self._loss_scale <= 1:
                raise PatchgymError(
                    "the gradient is not finite, so the weights were left as they were. "
                    "Lower the learning rate, or use float32 or bfloat16"
                )
            progress.loss_scale = self._loss_scale / 4  # an overflow costs a retry, not the batch
            for terms, temperature in pending:
                self.backward(terms, temperature=temperature)
        rate = progress.optimizer.rate(progress.done, progress.steps)
        clip = min(1.0, progress.optimizer.max_grad_norm / (norm + 1e-6))
        self._crew.call(Worker.step, rate, clip / self._loss_scale)
        self._pending.clear()
        progress.done += 1
        if progress.loss_scale and progress.done % _LOSS_SCALE_GROWS_EVERY == 0:
            progress.loss_scale = min(2 * progress.loss_scale, _FIRST_LOSS_SCALE)
        return {"grad_norm": norm, "learning_rate": rate}

    def discard(self) -> None:
        """Drop the gradient."""
        self._pending.clear()
        self._crew.call(Worker.discard)

    def score(
        self, rows: Sequence[Row], *, temperature: float = 1.0, reference: bool = False
    ) -> list[Outputs]:
        """Each row's outputs, on the CPU, without gradients or dropout."""
        assert self._progress.has_reference or not reference, "call freeze_reference() first"
        shares = self._plan([[row] for row in rows])
        batches = PerRank([[rows[i] for i in batch] for batch in share] for share in shares)
        results = self._crew.call(Worker.score, batches, temperature, reference)
        order = (index for share in shares for batch in share for index in batch)
        scored = dict(zip(order, (arrays for result in results for arrays in result), strict=True))
        return [Outputs(*map(torch.from_numpy, scored[index])) for index in range(len(rows))]

    def digest(self, *, whole_state: bool = False) -> str:
        """Names the trained weights, or all of a checkpoint, bit for bit, however it is sharded."""
        shards = self._crew.call(Worker.checksums, whole_state)[: self._shards]
        return _hash({name: sum(shard[name] for shard in shards) % 2**64 for name in shards[0]})

    def weights(self) -> LearnerWeights:
        return LearnerWeights(self._crew)

    def export(self, folder: Path, merge: bool = False) -> None:
        """Write the tokenizer with a peft adapter, or with a whole Hugging Face model."""
        self.weights().export(Path(folder), merge)

    def save(self, folder: Path) -> None:
        """Write all that is needed to go on, apart from the frozen weights and any gradient."""
        self._crew.call(Worker.save, folder.absolute())
        proof = {"shapes": self._shapes(), "checksum": self.digest(whole_state=True)}
        (folder / _STATE_FILE).write_text(self._progress.model_copy(update=proof).model_dump_json())

    def load(self, folder: Path, *, keep_schedule: bool = False) -> None:
        """Go on from a checkpoint of any number of ranks, with its optimiser and schedule.

        With `keep_schedule`, the optimiser's settings and the length stay those given to `begin`.
        """
        try:
            progress = _Progress.model_validate_json((folder / _STATE_FILE).read_bytes())
        except (OSError, ValueError):
            raise checkpoint.damaged(folder, f"{_STATE_FILE} cannot be read") from None
        if progress.shapes != self._shapes():
            raise InputError(
                f"the checkpoint {folder} holds other weights than this learner trains. "
                "Use the model and the LoRA settings that it was written with"
            )
        if keep_schedule:
            progress.optimizer, progress.steps = self._progress.optimizer, self._progress.steps
        self._pending.clear()
        self._crew.call(Worker.begin, progress.optimizer, progress.done)
        self._crew.call(Worker.keep_reference, progress.has_reference)
        self._crew.call(Worker.load, folder.absolute())
        self._progress = progress
        if self.digest(whole_state=True) != progress.checksum:
            raise checkpoint.damaged(folder, "its tensors do not match their checksum")

    @property
    def _loss_scale(self) -> float:
        if self.model.dtype != "float16":
            return 1.0
        return self._progress.loss_scale or _FIRST_LOSS_SCALE

    def _gradient_norm(self) -> float:
        squares = self._crew.call(Worker.squared_gradient)[: self._shards]
        return math.sqrt(sum(squares)) / self._loss_scale

    def _shapes(self) -> str:
        return _hash({name: weight.shape for name, weight in self._crew.worker.trained.items()})

    def _plan(self, groups: Sequence[Sequence[Row]]) -> list[list[list[int]]]:
        self._check([row for rows in groups for row in rows])
        items = [[row.context for row in rows] for rows in groups]
        if not self.policy.family.shares_prefixes:
            alone = [packing.Batch(sum(map(len, item)), [i]) for i, item in enumerate(items)]
            return packing.deal(alone, self._crew.size)
        on_cpu = self.model.device == "cpu"
        longest = max((len(context) for item in items for context in item), default=0)
        limit = self.settings.token_limit(on_cpu, longest)
        return packing.plan(items, limit, _CPU_FILL if on_cpu else limit, self._crew.size)

    def _check(self, rows: Sequence[Row]) -> None:
        for row in rows:
            last = len(row.tokens) - (self.policy.head != "scalar")
            if row.positions and not 1 <= min(row.positions) <= max(row.positions) <= last:
                raise ValueError(f"this row can be scored only at positions 1 to {last}")
        pieces = {id(piece): piece for row in rows for piece in Ids.of(row.tokens).pieces if piece}
        vocabulary = len(self.policy.lm.get_input_embeddings().weight)
        if not all(0 <= min(piece) <= max(piece) < vocabulary for piece in pieces.values()):
            raise InputError(
                f"a token id lies outside the {vocabulary} that {self.model.name} has; "
                "use the tokenizer that belongs to this model"
            )


def _hash(table: object) -> str:
    return hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()
