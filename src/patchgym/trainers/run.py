"""What every training loop shares: the learner, where the run stands, and its records."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchgym.errors import InputError
from patchgym.files import replacing, writing
from patchgym.learner.learner import Learner
from patchgym.records import Task, derive_seed
from patchgym.runs.folder import RunFolder, file_digests
from patchgym.runs.sinks import Sinks
from patchgym.runs.writer import RunWriter
from patchgym.tasks.store import TaskFile
from patchgym.trainers import checkpoints
from patchgym.trainers.checkpoints import State
from patchgym.trainers.display import Display
from patchgym.trainers.order import TaskOrder, held_out, planned_steps, positions_of
from patchgym.trainers.recipe import Recipe
from patchgym.trainers.resume import record_changes

_MODEL_DRAFT = ".model"


@dataclass(frozen=True)
class TrainResult:
    steps: int
    policy_digest: str
    run_path: Path
    model_path: Path
    """A Hugging Face model, or a peft adapter."""
    scores: dict[str, dict[str, Any]]
    """Held-out results by stage: `start`, `warm_start`, `step N`."""
    faults: dict[str, int]
    hint: str | None

    @classmethod
    def of(cls, folder: RunFolder, state: State, hint: str | None) -> "TrainResult":
        places = folder.path, folder.model_path
        return cls(state.step, state.policy_digest, *places, state.scores, state.faults, hint)


class Run:
    """A run can be saved wherever it is stopped, as a loop changes `state` only between awaits,
    or on a thread that it waits for before it ends."""

    def __init__(
        self,
        recipe: Recipe,
        folder: RunWriter,
        learner: Learner,
        sinks: Sinks,
        display: Display,
        state: State,
    ) -> None:
        self.recipe = recipe
        self.folder = folder
        self.learner = learner
        self.display = display
        self.tasks = TaskFile(folder.tasks_path)
        self.state = state
        self.steps = planned_steps(recipe, self.tasks)
        self._sinks = sinks
        self._saved = state.model_copy(deep=True)

    def order(self, purpose: str) -> TaskOrder:
        seed = derive_seed(self.recipe.seed, purpose)
        return TaskOrder(
            self.tasks, positions_of(self.tasks, "train"), seed, self.recipe.tasks.hint
        )

    def start(self, saved: Path | None, **facts: Any) -> None:
        """Load the checkpoint into the learner, or record the start of a new run."""
        if saved is None:
            self.state.policy_digest = self.learner.digest()
            self.folder.event("started", **facts, policy_digest=self.state.policy_digest)
        else:
            self.learner.load(saved / "learner", keep_schedule=True)
            if self.learner.digest() != self.state.policy_digest:
                raise InputError(f"{saved} does not load to the policy that it saved; delete it")
            checkpoints.set_aside_later(self.folder, saved)
            environments = facts.get("environments", {})
            self.folder.event("resumed", step=self.state.step, environments=environments)
        record_changes(self.folder, self.recipe, self.state.step)
        self._drop_model()  # of an earlier end, which would pass for that of the steps to come
        self._saved = self.state.model_copy(deep=True)

    def record(self, phase: str, step: int, total: int, values: Mapping[str, float]) -> None:
        self.folder.metrics(step, phase, values)
        self._sinks.log(step, phase, values)
        self.display.step(phase, step, total, values)

    def finish_step(self, values: Mapping[str, float], **evidence: Any) -> None:
        state, before = self.state, self.state.policy_digest
        state.step += 1
        state.policy_digest = self.learner.digest()
        updated = state.policy_digest != before
        state.policy_version += updated
        self.folder.event(
            "step",
            step=state.step,
            policy_digest_before=before,
            policy_digest=state.policy_digest,
            policy_version=state.policy_version,
            updated=updated,
            **evidence,
        )
        self.record("train", state.step, self.steps, values)

    def due_for_evaluation(self) -> tuple[str, list[Task]]:
        """The name of this stage, and the tasks to score now: none, if no evaluation is due."""
        state, every = self.state, self.recipe.eval.every
        if state.step:
            stage = f"step {state.step}"
            due = state.step == self.steps or bool(every and state.step % every == 0)
        else:
            stage = "warm_start" if state.warm_steps else "start"
            due = state.warm_steps in (0, self.recipe.warm_start.steps)
        due = due and stage not in state.scores
        return stage, held_out(self.tasks, self.recipe) if due else []

    def record_score(self, stage: str, score: dict[str, Any]) -> None:
        self.state.scores[stage] = score
        self.folder.event("evaluated", step=self.state.step, stage=stage, **score)
        self.folder.metrics(self.state.step, "eval", score)
        self._sinks.log(self.state.step, "eval", score)
        self.display.score(stage, score)

    def checkpoint_if_due(self) -> None:
        if (self.state.step or self.state.warm_steps) % self.recipe.train.checkpoint_every == 0:
            self.checkpoint()

    def checkpoint(self) -> None:
        self._save()
        checkpoints.prune(self.folder, self.recipe.train.keep_checkpoints)

    def stop(self, reason: str) -> None:
        """Keep every finished step, unless weights or logs are in the middle of another."""
        if not self.folder.lost_a_record and self.learner.digest() == self.state.policy_digest:
            self.learner.discard()
            self._save()  # and prune none: these weights may be what stopped the run
        self.folder.event("stopped", step=self.state.step, reason=reason)

    def finish(self) -> None:
        self.checkpoint()
        final = self.folder.model_path
        with writing(final), replacing(final, _MODEL_DRAFT) as draft:
            self.learner.export(draft)
        self.folder.event(
            "finished",
            steps=self.state.step,
            policy_digest=self.state.policy_digest,
            files=file_digests(self.folder.path, final.rglob("*")),
        )

    @property
    def saved_step(self) -> int:
        """Where a resume would go on."""
        return self._saved.step

    def _drop_model(self) -> None:
        hidden = self.folder.path / _MODEL_DRAFT
        shutil.rmtree(hidden, ignore_errors=True)
        if self.folder.model_path.exists():  # out of sight first, so that no half of it is seen
            shutil.rmtree(self.folder.model_path.rename(hidden))

    def _save(self) -> None:
        if self.state != self._saved:
            checkpoints.save(self.folder, self.state, self.learner.save)
            self._saved = self.state.model_copy(deep=True)
