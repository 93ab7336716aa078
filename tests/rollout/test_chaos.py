"""Real repairs in real sandboxes, a tenth of which are killed at a random moment."""

import asyncio
import random
from collections import Counter

import pytest
from support.sample_repo import MODULE, PRICES, sample_tasks
from support.scripted import ScriptedSampler
from support.services import open_place
from support.tiny_models import tiny_tokenizer

from patchgym.agents.model import Budgets
from patchgym.chat.template import Chat
from patchgym.rollout.actors import SamplerActor
from patchgym.rollout.groups import Group, group_jobs
from patchgym.rollout.runner import RolloutSettings, Runner
from patchgym.sampling.settings import SamplingSettings
from patchgym.sandbox.pool import Sandboxes
from patchgym.tasks.workbench import Workbench


@pytest.mark.parametrize(
    ("episodes", "share", "retries"),
    [(24, 0.3, 1), pytest.param(500, 0.1, 1, marks=pytest.mark.full)],
)
async def test_no_fault_becomes_a_reward(tmp_path, episodes, share, retries):
    rng, place, chat = random.Random(0), open_place("bubblewrap"), Chat(tiny_tokenizer())
    killers, started = [], []

    async def agent(task, sandbox, model):
        await model.chat([{"role": "user", "content": task.brief}])
        await sandbox.run("ls; sleep 0.05")
        # Always right, and never twice the same, so that every episode is really graded.
        await sandbox.write(MODULE, f"{PRICES}# {rng.random()}\n".encode())

    async def kill_later(lease, lifetime):
        await asyncio.sleep(rng.random() * lifetime)
        await asyncio.to_thread(place.kill, lease)

    async with Sandboxes() as sandboxes:
        provider, loop = sandboxes.provider, asyncio.get_running_loop()
        start, release, born, lifetimes = provider.start, provider.release, {}, [0.2]

        async def start_doomed(spec, lease):
            started.append(lease)
            born[lease] = loop.time()
            if rng.random() < share:
                killers.append(asyncio.create_task(kill_later(lease, rng.choice(lifetimes) / 2)))
            return await start(spec, lease)

        async def release_timed(lease):
            lifetimes.append(loop.time() - born[lease])
            await release(lease)

        bench = Workbench(sandboxes)
        tasks = await sample_tasks(tmp_path)
        await bench.prepare(tasks[0])
        provider.start, provider.release = start_doomed, release_timed
        settings = RolloutSettings(concurrency=4, retries=retries, backoff_s=0.01)
        batch = [group_jobs(tasks[n % 4], f"g{n}", 4, 0) for n in range(episodes // 4)]
        outcomes = await Runner(bench, agent, settings, Budgets()).run(
            [job for jobs in batch for job in jobs],
            SamplerActor(ScriptedSampler(chat, ["ok"]), chat, SamplingSettings()),
        )
        await asyncio.gather(*killers)
        assert not set(started) & set(await provider.leases())

    faults = Counter(f.stage for each in outcomes for f in (*each.retried, each.fault) if f)
    left_out = sum(outcome.fault is not None for outcome in outcomes)
    print(f"{len(started)} sandboxes, {len(killers)} kills, {dict(faults)}, {left_out} left out")
    assert faults.total() >= len(killers) // 4 > 0
    assert {outcome.grade.reward for outcome in outcomes if outcome.grade} == {1}
    for group in Group.split(batch, outcomes, 0, "std"):
        survivors = sum(outcome.fault is None for outcome in group.outcomes)
        kept = sum(advantage is not None for advantage in group.advantages)
        assert kept == (survivors if survivors >= 2 else 0)
