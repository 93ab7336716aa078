"""A run in progress: the learner, where the run stands, and its records."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from patchgym import plugins
from patchgym.config.recipe import Recipe
from patchgym.errors import InputError, describe
from patchgym.evaluation.diagnosis import NO_HELD_OUT, Diagnosis, falling_score
from patchgym.files import noted_on, remove_whole, replacing, writing
from patchgym.learner.learner import Learner
from patchgym.models.saving import save_chat
from patchgym.records import Outcome, Task, derive_seed
from patchgym.rollout.groups import Group, reward_mismatches, rollout_metrics, trusted_calls
from patchgym.runs.folder import RunFolder, file_digests
from patchgym.runs.sinks import Sinks
from patchgym.runs.writer import RunWriter, grouping_of
from patchgym.tasks.kept import KeptTasks
from patchgym.tasks.store import TaskFile
from patchgym.training import checkpoints
from patchgym.training.batches import Batch
from patchgym.training.best import is_out_of_patience, kept_step
from patchgym.training.checkpoints import State
from patchgym.training.display import Display
from patchgym.training.guidance import Guidance
from patchgym.training.resume import record_changes
from patchgym.training.task_samplers.base import Draws, TaskSampler
from patchgym.training.task_samplers.mixture import Mixture, reported_apart

log = logging.getLogger(__name__)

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
    best_step: int | None = None
    """With `eval.keep_best`, the step whose weights the model has."""

    @classmethod
    def of(cls, recipe: Recipe, folder: RunFolder, state: State, hint: str | None) -> "TrainResult":
        places, best = (folder.path, folder.model_path), kept_step(recipe.eval, state.scores)
        return cls(state.step, state.policy_digest, *places, state.scores, state.faults, hint, best)


def build_task_sampler(recipe: Recipe, tasks: TaskFile, state: dict[str, Any]) -> Draws:
    def build(source: str | None, own: dict[str, Any]) -> TaskSampler:
        seed = derive_seed(recipe.seed, "train", *filter(None, [source]))
        training = recipe.training_tasks(tasks, source)
        return plugins.build("task_sampler", recipe.task_sampler, training, seed, own)

    if not recipe.mix:
        return build(None, state)
    samplers = {each.name: build(each.name, state.setdefault(each.name, {})) for each in recipe.mix}
    return Mixture(samplers, {each.name: each.weight for each in recipe.mix})


class Run:
    """A run can be saved wherever it is stopped, as the loop changes `state` only between awaits,
    or on a thread that it waits for before it ends."""

    def __init__(
        self,
        recipe: Recipe,
        folder: RunWriter,
        kept: KeptTasks,
        learner: Learner,
        sinks: Sinks,
        state: State,
    ) -> None:
        self.recipe, self.folder, self.learner, self.state = recipe, folder, learner, state
        self.tasks, self._keep = kept.tasks, kept.keep
        self.display = Display(recipe.hint_on(self.tasks))
        self.steps = recipe.steps_on(self.tasks)
        self.algorithm = recipe.build_algorithm()
        self.task_sampler = build_task_sampler(recipe, self.tasks, state.task_sampler)
        self.guidance = Guidance(recipe.guidance, state.hints)
        warm = recipe.warm_start_tasks(self.tasks)
        self.warm_sampler = TaskSampler(None, warm, derive_seed(recipe.seed, "warm_start"), {})
        self._sinks = sinks
        self._saved = state.model_copy(deep=True)

    @property
    def is_warming(self) -> bool:
        return self.state.warm_steps < self.recipe.warm_start.steps

    @property
    def is_over(self) -> bool:
        state = self.state
        return state.step >= self.steps or is_out_of_patience(self.recipe.eval, state.scores)

    @property
    def is_at_its_best(self) -> bool:
        return not self.is_warming and self._best_step == self.state.step

    @property
    def _best_step(self) -> int | None:
        return kept_step(self.recipe.eval, self.state.scores)

    @property
    def cursor(self) -> int:
        """How many tasks this stage has drawn."""
        warm = self.state.warm_steps * self.recipe.warm_start.batch_size
        return warm if self.is_warming else self.state.cursor

    def _begin_stage(self) -> None:
        recipe, algorithm = self.recipe, self.algorithm
        if self.is_warming:
            self.learner.begin(recipe.warm_start.optimizer, recipe.warm_start.steps)
            return
        updates = self.steps * (recipe.train.updates if recipe.is_rl else 1)
        self.learner.begin(recipe.optimizer, updates, dropout=algorithm.allows_dropout)
        if algorithm.needs_reference:
            self.learner.freeze_reference()

    def start(self, saved: Path | None, **facts: Any) -> None:
        """Load the checkpoint into the learner, or record the start of a new run."""
        self._begin_stage()  # a checkpoint then replaces what this sets up
        if saved is None:
            self.state.policy_digest = self.learner.digest()
            facts |= {key: getattr(self.algorithm, key) for key in ("head", "gate", "table")}
            self.folder.event("started", **facts, policy_digest=self.state.policy_digest)
        else:
            self.learner.load(saved / "learner", keep_schedule=True)
            if self.learner.digest() != self.state.policy_digest:
                raise InputError(f"{saved} does not load to the policy that it saved; delete it")
            checkpoints.set_aside_later(self.folder, saved)
            now = {"environments": facts.get("environments", {}), "chat": facts.get("chat")}
            self.folder.event("resumed", step=self.state.step, **now)
        record_changes(self.folder, self.recipe, self.state.step)
        # The model of an earlier end would pass for that of the steps to come.
        remove_whole([self.folder.model_path], self.folder.path / _MODEL_DRAFT)
        self._saved = self.state.model_copy(deep=True)
        self._diagnosis = Diagnosis(self.folder)
        unscored = self.recipe.eval.limit != 0 and not self.recipe.held_out_tasks(self.tasks)
        if unscored and self.recipe.has_episodes:
            self._warn({"no_held_out": NO_HELD_OUT})

    def finish_warm_step(self, batch: Batch, values: dict[str, float]) -> None:
        state, warm = self.state, self.recipe.warm_start
        self._keep(batch.tasks)
        state.warm_steps += 1
        state.policy_digest = self.learner.digest()
        if batch.examples:
            self._record("warm_start", state.warm_steps, warm.steps, values)
        if self.is_warming:
            return
        seen = min(warm.steps * warm.batch_size, len(self.warm_sampler.tasks))
        clusters = {task.id: task.cluster for task in map(self.warm_sampler.draw, range(seen))}
        state.policy_version += 1
        self.folder.event(
            "warm_started",
            steps=warm.steps,
            policy_digest=state.policy_digest,
            task_ids=sorted(clusters),
            clusters=sorted(set(clusters.values())),
        )
        self._begin_stage()  # at once, so that no checkpoint lies between the two stages

    def finish_step(self, batch: Batch, values: dict[str, float]) -> None:
        state, before = self.state, self.state.policy_digest
        self._keep(batch.tasks)
        evidence: dict[str, Any] = {"task_ids": [task.id for task in batch.tasks]}
        if batch.groups:
            values = values | self._rollout_metrics(batch.groups)
            self._log_groups(batch.groups)
            groups = [group.evidence() for group in batch.groups]
            evidence = {"advantage_scale": self.algorithm.advantage_scale, "groups": groups}
            if penalty := self.recipe.train.cut_off_penalty:
                evidence["cut_off_penalty"] = penalty
        state.cursor += len(batch.tasks)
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
        self._record("train", state.step, self.steps, values)
        if batch.groups:
            self._diagnosis.steps.append(values)
            self._warn(self._diagnosis.of_steps())

    def _rollout_metrics(self, groups: Sequence[Group]) -> dict[str, float]:
        def of(some: Sequence[Group]) -> dict[str, float]:
            overlaps, version = self.recipe.train.max_staleness > 0, self.state.policy_version
            return rollout_metrics(some, version, overlaps) if trusted_calls(some) else {}

        values = of(groups) | reported_apart(groups, attrgetter("task"), of)
        if self.recipe.guidance.hints:
            values["hinted_groups"] = sum(group.task.id in self.state.hints for group in groups)
        return values

    def pass_over(self, groups: Sequence[Group]) -> None:
        """A batch without a trusted episode makes no step, and its tasks have had their turn."""
        self._keep(group.task for group in groups)
        self._log_groups(groups)
        self.state.cursor += len(groups)
        self.folder.event(
            "passed_over", step=self.state.step + 1, tasks=[g.task.id for g in groups]
        )

    def log_episode(self, task: Task, outcome: Outcome, phase: str, step: int, **more: Any) -> None:
        more |= {"source": task.source} if task.source else {}
        more |= {"hint": task.hint} if self.recipe.guidance.hints else {}
        self.folder.episode(outcome, phase=phase, step=step, **grouping_of(task), **more)
        for fault in filter(None, (*outcome.retried, outcome.fault)):
            self.state.faults[fault.stage] = self.state.faults.get(fault.stage, 0) + 1

    def _log_groups(self, groups: Sequence[Group]) -> None:
        step = self.state.step + 1
        for group in groups:
            self.task_sampler.observe(group.task, group.rewards)
            self.guidance.observe(group)
            rows = zip(group.outcomes, group.advantages, group.refusals, strict=True)
            for outcome, advantage, refused in rows:
                judged = {"advantage": advantage, "refused": refused}
                self.log_episode(group.task, outcome, "train", step, **judged)
        for reason, count in Counter(why for g in groups for why in g.refusals if why).items():
            log.warning("step %d leaves out %d of its episodes: %s", step, count, reason)
        if mismatches := reward_mismatches(groups):
            log.warning(
                "step %d: %d episodes got different rewards for the same tokens on the same task, "
                "such as %s. Look for a flaky test, a random reward or processes that were killed",
                *(step, len(mismatches), mismatches[0]),
            )

    def _record(self, phase: str, step: int, total: int, values: Mapping[str, float]) -> None:
        tokens = values.get("tokens", 0) + values.get("tokens_sampled", 0)
        values = {**values, "tokens_per_s": tokens / values["seconds"]}
        self.folder.metrics(step, phase, values)
        self._sinks.log(step, phase, values)
        self.display.step(phase, step, total, values)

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
        tasks = list(self.recipe.held_out_tasks(self.tasks)) if due else []
        self._keep(tasks)
        return stage, tasks

    def record_score(self, stage: str, score: dict[str, Any]) -> None:
        self.state.scores[stage] = score
        self.folder.event("evaluated", step=self.state.step, stage=stage, **score)
        self.folder.metrics(self.state.step, "eval", score)
        self._sinks.log(self.state.step, "eval", score)
        self.display.score(stage, score)
        self._warn(falling_score(self.state.scores))

    def _warn(self, findings: Mapping[str, str]) -> None:
        """Of each once in a run, however often it is resumed."""
        for name, message in findings.items():
            if name not in self._diagnosis.warnings:
                self._diagnosis.warnings[name] = message
                self.folder.event("warning", step=self.state.step, name=name, message=message)
                log.warning("%s", message)

    def checkpoint_if_due(self) -> None:
        steps = self.state.step or self.state.warm_steps
        if steps % self.recipe.train.checkpoint_every == 0 or self.is_at_its_best:
            self.checkpoint()

    def checkpoint(self) -> None:
        self._save()
        checkpoints.prune(self.folder, self.recipe.train.keep_checkpoints, self._best_step)

    def stop(self, first: BaseException) -> None:
        """Keep every finished step, unless weights or logs are in the middle of another."""
        reason = "interrupted" if isinstance(first, asyncio.CancelledError) else describe(first)
        with noted_on(first, "the last checkpoint"):
            if not self.folder.lost_a_record and self.learner.digest() == self.state.policy_digest:
                self.learner.discard()
                self._save()  # and prune none: these weights may be what stopped the run
            self.folder.event("stopped", step=self.state.step, reason=reason)
        kept = self._saved.step
        log.info("stopped; %s is kept up to step %d, for --resume", self.folder.path, kept)

    def finish(self, chat: dict[str, Any]) -> None:
        self.checkpoint()
        if self.state.step < self.steps:
            log.info("stopping early: the validation score has ceased to improve")
        best: dict[str, Any] = {}
        if (step := self._best_step) not in (None, self.state.step):
            self.learner.load(checkpoints.of_step(self.folder, step or 0)[0] / "learner")
            best = {"model_step": step, "model_digest": self.learner.digest()}
        final = self.folder.model_path
        with writing(final), replacing(final, _MODEL_DRAFT) as draft:
            self.learner.export(draft)
            save_chat(draft, **chat)
        self.folder.event(
            "finished",
            steps=self.state.step,
            policy_digest=self.state.policy_digest,
            files=file_digests(self.folder.path, final.rglob("*")),
            **best,
        )

    def _save(self) -> None:
        if self.state != self._saved:
            checkpoints.save(self.folder, self.state, self.learner.save)
            self._saved = self.state.model_copy(deep=True)
