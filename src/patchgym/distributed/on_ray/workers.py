"""Episodes on other machines. A lost worker is replaced, and its groups are played again."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import fields
from itertools import groupby
from pathlib import Path
from typing import Any

import ray

from patchgym.concurrency import map_bounded
from patchgym.config.recipe import Recipe
from patchgym.distributed.on_ray.node import NodeSamplers, unwrapped, work_in
from patchgym.errors import FaultError
from patchgym.records import Episode, Fault, Outcome
from patchgym.rewards.scoring import TrainerState
from patchgym.rollout.actors import Actor, Job, SamplerActor
from patchgym.rollout.runner import OnOutcome, Runner
from patchgym.rollout.setup import load_chat, open_runner
from patchgym.sampling.settings import SamplingSettings


class EpisodeWorker:
    def __init__(self, recipe: Recipe, folder: Path) -> None:
        work_in(folder)
        self._recipe = recipe
        self._runner: Runner | None = None
        self._stack, self._opening = AsyncExitStack(), asyncio.Lock()

    async def run(
        self, jobs: list[Job], sampler: NodeSamplers, sampling: SamplingSettings, at: TrainerState
    ) -> list[Outcome]:
        async with self._opening:
            if self._runner is None:  # not in __init__, where any error passes for a lost worker
                self._chat = load_chat(self._recipe.model, self._recipe.chat)
                self._runner = await self._stack.enter_async_context(open_runner(self._recipe))
        self._runner.trainer_state = at
        return await self._runner.run(jobs, SamplerActor(sampler, self._chat, sampling))


class SpreadRunner(Runner):
    """Sends each group to the least busy worker. Preflight and warm start stay on this machine."""

    def __init__(self, local: Runner, recipe: Recipe) -> None:
        super().__init__(*(getattr(local, each.name) for each in fields(local)))
        self._recipe = recipe
        self._workers = [self._hire() for _ in range(recipe.cluster.episode_workers)]
        self._busy = [0] * len(self._workers)

    async def run(
        self, jobs: Sequence[Job], actor: Actor, *, on_outcome: OnOutcome | None = None
    ) -> list[Outcome]:
        if not (isinstance(actor, SamplerActor) and isinstance(actor.sampler, NodeSamplers)):
            return await super().run(jobs, actor, on_outcome=on_outcome)

        async def complete(group: list[Job]) -> list[Outcome]:
            errors: list[FaultError] = []
            played = await self.retrying(lambda: self._send(group, actor), errors.append)
            faults = tuple(map(Fault.of, errors))
            outcomes = played or [_lost(job, faults[-1]) for job in group]
            earlier = faults if played else faults[:-1]
            outcomes = [o.model_copy(update={"retried": earlier + o.retried}) for o in outcomes]
            for job, outcome in zip(group, outcomes, strict=True):
                if on_outcome:
                    on_outcome(job, outcome)
            return outcomes

        groups = [list(group) for _, group in groupby(jobs, key=lambda job: job.task.id)]
        each = max(self.width // max(map(len, groups), default=1), 1)
        played = await map_bounded(complete, groups, each * len(self._workers))
        return [outcome for group in played for outcome in group]

    async def _send(self, group: list[Job], actor: SamplerActor) -> list[Outcome]:
        place = self._busy.index(min(self._busy))
        worker = self._workers[place]
        self._busy[place] += 1
        try:
            played = worker.run.remote(group, actor.sampler, actor.sampling, self.trainer_state)
            return await unwrapped(played)
        except ray.exceptions.RayError as error:
            if self._workers[place] is worker:
                ray.kill(worker)
                self._workers[place] = self._hire()
            cause = f"an episode worker was lost: {str(error).splitlines()[0]}"
            raise FaultError("transport", cause) from error
        finally:
            self._busy[place] -= 1

    def _hire(self) -> Any:
        options = {"num_cpus": 1, "scheduling_strategy": "SPREAD"}
        return ray.remote(EpisodeWorker).options(**options).remote(self._recipe, Path.cwd())


def _lost(job: Job, fault: Fault) -> Outcome:
    episode = Episode(id=job.id, task_id=job.task.id, sample=job.sample, ended="fault")
    return Outcome(episode=episode, fault=fault)
