"""The training loop: take a batch, make loss terms, update, sync weights, evaluate, checkpoint."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from operator import itemgetter

import torch

from patchgym.algorithms.base import Algorithm, Policy, Score
from patchgym.algorithms.sft import Sft
from patchgym.chat.template import Chat
from patchgym.concurrency import task_group
from patchgym.rewards.scoring import TrainerState
from patchgym.rollout.runner import Runner, Stopwatch
from patchgym.training import held_out
from patchgym.training.batches import Batch, BatchSource, Demonstrations, Rows
from patchgym.training.rollouts import AsyncRollouts, Rollouts
from patchgym.training.run import Run
from patchgym.training.task_samplers.mixture import reported_apart
from patchgym.training.weight_sync import WeightSync


@dataclass(frozen=True)
class Stage:
    algorithm: Algorithm
    source: BatchSource
    finish_step: Callable[[Batch, dict[str, float]], None]


class Loop:
    """A run has up to two stages: a warm start, which is SFT on gold patches, and its algorithm.

    Rows of data need no `runner`, and a run that samples nothing needs no `sync`.
    """

    def __init__(
        self,
        run: Run,
        chat: Chat,
        runner: Runner | None,
        sync: WeightSync | None,
        teacher: Score | None = None,
    ) -> None:
        self.run, self.chat, self.runner, self.sync, self.teacher = run, chat, runner, sync, teacher
        self.recipe, self.state, self.learner = run.recipe, run.state, run.learner
        self.clock = Stopwatch()
        threads = self.learner.model.threads or 1  # OpenMP keeps a count for each thread
        self._thread = ThreadPoolExecutor(1, "patchgym-learner", torch.set_num_threads, (threads,))

    async def train(self) -> None:
        """However it ends, it cancels the rollouts in flight, then lets the thread end its step."""
        run = self.run
        with self._thread:
            async with task_group() as in_flight:
                main = Stage(run.algorithm, self._source(in_flight), run.finish_step)
                await self.evaluate()
                if run.is_warming or run.is_at_its_best:
                    run.checkpoint_if_due()
                if run.is_warming:
                    await self.take_steps(self._warm_start(), lambda: run.is_warming)
                    run.checkpoint()
                await self.take_steps(main, lambda: not run.is_over)
                if isinstance(main.source, AsyncRollouts):
                    main.source.cancel()  # after an early stop, the task group would await them

    async def take_steps(self, stage: Stage, unfinished: Callable[[], bool]) -> None:
        samples = stage.algorithm.takes == "rollouts"
        await self.sync_weights(needed=samples)
        while unfinished():
            with self.clock.timing("rollout" if samples else "batch"):
                batch = await stage.source.batch_at(self.run.cursor)
            if (
                self.sync
                and (batch.examples or batch.guidance)
                and not self.recipe.train.max_staleness
            ):
                with self.clock.timing("update"):
                    await self.sync.pause()
            await self._aside(partial(self.learn, stage, batch))
            with self.clock.timing("publish"):
                await self.sync_weights(needed=samples)
            await self.evaluate()
            await self._aside(self.run.checkpoint_if_due)

    def learn(self, stage: Stage, batch: Batch) -> None:
        with self.clock.timing("update"):
            values = self.update(stage.algorithm, batch)
        seconds = self.clock.take()
        values |= {f"seconds_{phase}": spent for phase, spent in seconds.items()}
        stage.finish_step(batch, values | {"seconds": sum(seconds.values())})

    def update(self, algorithm: Algorithm, batch: Batch) -> dict[str, float]:
        temperature = self.recipe.sampling.temperature if batch.groups else 1.0
        score = partial(self.learner.score, temperature=temperature)
        reference = partial(score, reference=True)
        policy = Policy(score, reference, self.state.policy_version, self.teacher)
        terms = algorithm.terms(batch.examples, policy) if batch.examples else []

        def backward() -> dict[str, float]:
            values = self.learner.backward(terms, temperature=temperature) if terms else {}
            if batch.guidance:
                values["guidance_loss"] = self.learner.backward(batch.guidance)["loss"]
            return values

        values, gap = backward(), {}
        if self.sync and batch.current:  # before any weight changes
            gap["logprob_gap"] = self.sync.checked_gap(values.get("logprob_gap"), batch.current)
        if values:
            values |= self.learner.apply()
            for _ in range(algorithm.train.updates - 1 if batch.groups else 0):
                values = backward() | self.learner.apply()
        return values | gap

    async def sync_weights(self, needed: bool = True) -> None:
        if self.sync and needed:
            await self.sync.publish(self.state.policy_version, self.state.policy_digest)

    async def evaluate(self) -> None:
        run, (name, tasks) = self.run, self.run.due_for_evaluation()
        if self.runner:  # this comes before each step
            self.runner.trainer_state = TrainerState(self.state.step, run.steps)
        if tasks and self.runner and self.sync:
            await self.sync_weights()
            await self.sync.start_afresh()
            played = await held_out.play(tasks, self.recipe, self.runner, self.sync.actor)
            if any(outcome.fault for _, outcome in played):  # an outage must not stand as a score
                await self.sync.check(self.state.policy_version)
            for task, outcome in played:
                run.log_episode(task, outcome, "eval", self.state.step, stage=name)
            score = partial(held_out.score, recipe=self.recipe, teacher=self.teacher)
            run.record_score(name, score(played) | reported_apart(played, itemgetter(0), score))
        elif tasks:
            score = partial(
                held_out.measure, recipe=self.recipe, learner=self.learner, chat=self.chat
            )
            run.record_score(name, score(tasks) | reported_apart(tasks, lambda task: task, score))

    def _source(self, in_flight: asyncio.TaskGroup) -> BatchSource:
        run, runner, train = self.run, self.runner, self.recipe.train
        if runner is None:
            takes, max_length = run.algorithm.takes, self.recipe.max_length_of
            return Rows(run.task_sampler, train.batch_size, takes, self.chat, max_length)
        if not (self.recipe.is_rl and self.sync):
            return Demonstrations(run.task_sampler, train.batch_size, runner, self.chat)
        if train.max_staleness:
            return AsyncRollouts(run, runner, self.sync, in_flight)
        return Rollouts(run, runner, self.sync)

    def _warm_start(self) -> Stage:
        assert self.runner  # the recipe has a tasks file
        size = self.recipe.warm_start.batch_size
        source = Demonstrations(self.run.warm_sampler, size, self.runner, self.chat)
        return Stage(Sft(), source, self.run.finish_warm_step)

    async def _aside(self, work: Callable[[], None]) -> None:
        """With no rollouts in flight it blocks the event loop, so that a signal cannot split a
        step. With some, that would stall them while their clocks run."""
        if self.recipe.train.max_staleness:
            await asyncio.get_running_loop().run_in_executor(self._thread, work)
        else:
            work()
