"""Batches of rollouts: played for each step, or asynchronously, ahead of it."""

import asyncio
from collections import deque

from patchgym.errors import PatchgymError
from patchgym.records import Outcome
from patchgym.rollout.actors import Job
from patchgym.rollout.groups import Group, group_jobs, trusted_calls
from patchgym.rollout.runner import Runner
from patchgym.training.batches import Batch
from patchgym.training.display import episode_bar
from patchgym.training.run import Run
from patchgym.training.weight_sync import WeightSync

_MAX_PASSED_OVER = 3  # batches in a row: more likely an outage than a few broken tasks


class Rollouts:
    def __init__(self, run: Run, runner: Runner, sync: WeightSync) -> None:
        self.run, self.runner, self.sync = run, runner, sync
        self.train, self.state, self.algorithm = run.recipe.train, run.state, run.algorithm

    async def batch_at(self, cursor: int) -> Batch:
        """The next batch in which some episode has a trusted finish."""
        version = self.state.policy_version
        for _ in range(_MAX_PASSED_OVER):
            groups = await self._fill(cursor)
            if calls := trusted_calls(groups):
                useful = list(filter(self.algorithm.learns_from, groups))
                current = await self.sync.current_call(calls, version)
                guidance = await self.run.guidance.terms(groups, self.runner, self.sync.actor.chat)
                return Batch([group.task for group in groups], useful, groups, current, guidance)
            await self.sync.check(version)  # an outage must not cost these tasks their turn
            self.run.pass_over(groups)
            cursor += len(groups)
        raise PatchgymError(
            f"no episode had a trusted finish in {_MAX_PASSED_OVER} batches in a row. One of "
            f"{groups[0].task.id}: {groups[0].refusals[0]}. Remove the cause; --resume goes on "
            "with the next tasks"
        )

    async def _fill(self, cursor: int) -> list[Group]:
        """Dynamic sampling: groups with nothing to teach are replaced, in the order of drawing."""
        groups: list[Group] = []
        train, version = self.train, self.state.policy_version
        judged_by = version, self.algorithm.advantages, train.max_staleness, train.cut_off_penalty
        await self.sync.start_afresh()
        for _ in range(1 + train.refills):
            if missing := train.batch_size - sum(map(self.algorithm.learns_from, groups)):
                played = await self._play(cursor + len(groups), missing)
                groups += [Group.of(jobs, outcomes, *judged_by) for jobs, outcomes in played]
        return groups

    async def _play(self, cursor: int, count: int) -> list[tuple[list[Job], list[Outcome]]]:
        batch = [self._jobs_at(place) for place in range(cursor, cursor + count)]
        jobs = [job for group in batch for job in group]
        with episode_bar(f"step {self.state.step + 1}", len(jobs)) as progress:
            outcomes = iter(await self.runner.run(jobs, self.sync.actor, on_outcome=progress))
        return [(group, [next(outcomes) for _ in group]) for group in batch]

    def _jobs_at(self, place: int) -> list[Job]:
        task = self.run.guidance.hinted(self.run.task_sampler.draw(place))
        size = self.train.group_size
        return group_jobs(task, f"{place:06d}", size, self.run.recipe.seed, self.state.step)


class AsyncRollouts(Rollouts):
    """Groups start up to `train.max_staleness` steps early, but are trained in the order of their
    tasks. So no call is older than the bound, an episode's length cannot change when or whether it
    counts, and the cursor alone says where a resume goes on."""

    def __init__(self, run: Run, runner: Runner, sync: WeightSync, ahead: asyncio.TaskGroup):
        super().__init__(run, runner, sync)
        self._ahead = ahead
        self._started: deque[tuple[list[Job], asyncio.Task[list[Outcome]]]] = deque()

    async def _play(self, cursor: int, count: int) -> list[tuple[list[Job], list[Outcome]]]:
        """Start as many groups as the bound allows, and wait for the `count` oldest."""
        train, step = self.train, self.state.step
        # Every step takes a batch or more, so what starts now is trained within this many steps.
        steps = min(train.max_staleness, self.run.steps - step - 1)
        for place in range(cursor + len(self._started), cursor + count + steps * train.batch_size):
            jobs = self._jobs_at(place)
            playing = self._ahead.create_task(self.runner.run(jobs, self.sync.actor))
            self._started.append((jobs, playing))

        oldest = [self._started.popleft() for _ in range(count)]
        with episode_bar(f"step {step + 1}", count * train.group_size) as progress:
            for jobs, playing in oldest:
                for job, outcome in zip(jobs, await playing, strict=True):
                    progress(job, outcome)
        return [(jobs, playing.result()) for jobs, playing in oldest]

    def cancel(self) -> None:
        """Give up the groups that have started for later steps."""
        for _, playing in self._started:
            playing.cancel()
