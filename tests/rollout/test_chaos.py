"""Real repairs in real sandboxes, while whole sandboxes or single processes are struck down."""

import asyncio
import contextlib
import os
import random
import signal
from collections import Counter

import pytest
from support import chaos
from support.sample_repo import MODULE, PRICES, sample_tasks
from support.scripted import ScriptedSampler
from support.services import open_place
from support.tiny_models import tiny_tokenizer

from patchgym.agents.model import Budgets
from patchgym.chat.template import Chat
from patchgym.rewards.advantages import group_advantages
from patchgym.rollout.actors import SamplerActor
from patchgym.rollout.groups import Group, group_jobs
from patchgym.rollout.runner import RolloutSettings, Runner
from patchgym.sampling.settings import SamplingSettings
from patchgym.sandbox import channel
from patchgym.sandbox.pool import Sandboxes
from patchgym.tasks.workbench import Workbench


@pytest.mark.parametrize(
    ("episodes", "share", "retries"),
    [(24, 0.3, 1), pytest.param(200, 0.1, 1, marks=pytest.mark.full)],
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
        settings = RolloutSettings(
            concurrency=4, retries=retries, backoff_s=0.01, cache_grades=False
        )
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
    for n, jobs in enumerate(batch):
        group = Group.of(jobs, outcomes[4 * n : 4 * n + 4], 0, group_advantages)
        survivors = sum(outcome.fault is None for outcome in group.outcomes)
        kept = sum(advantage is not None for advantage in group.advantages)
        assert kept == (survivors if survivors >= 2 else 0)


@pytest.mark.parametrize(
    ("where", "repairs"),
    [
        ("bubblewrap", 16),
        pytest.param("docker", 40, marks=pytest.mark.full),
        pytest.param("bubblewrap", 5000, marks=pytest.mark.full),
    ],
)
async def test_no_single_process_decides_a_reward(where, repairs, tmp_path, monkeypatch):
    """One sandbox in five has a process killed or stopped, at any moment of its life."""
    monkeypatch.setattr(channel, "PATIENCE_S", 10)
    rng, place, loop = random.Random(0), open_place(where), asyncio.get_running_loop()
    tasks = await chaos.tasks_for(place, tmp_path)
    wrecks = [chaos.wrecking(tasks[0], name) for name in chaos.WRECKS] * (repairs // 500)
    struck, strikers, born, lifetimes = Counter(), set(), {}, [0.5]

    async def strike(lease, after_s):
        await asyncio.sleep(after_s)
        first = await asyncio.to_thread(chaos.first_process, place, provider, lease)
        if not first or lease not in born:
            return
        found = chaos.processes_from(first)
        # Most of the time the supervisor is alone, and to kill it is only a plain fault.
        while len(found) < 3 and lease in born and rng.random() < 0.99:
            await asyncio.sleep(0.002)
            found = chaos.processes_from(first)
        [pid] = rng.choices(found, [1, 1, *[8] * len(found)][: len(found)])
        sent = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
        name = chaos.name_of(pid)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, sent)
            struck[name, sent.name] += 1

    async def start_doomed(spec, lease):
        born[lease] = loop.time()
        if rng.random() < 0.2:
            strikers.add(asyncio.create_task(strike(lease, rng.random() * rng.choice(lifetimes))))
        return await start(spec, lease)

    async def release_timed(lease):
        lifetimes.append(min(loop.time() - born.pop(lease), 3))
        await release(lease)

    async with Sandboxes(place.settings()) as sandboxes:
        provider = sandboxes.provider
        start, release = provider.start, provider.release
        provider.start, provider.release = start_doomed, release_timed
        batch = [tasks[at % 4] for at in range(repairs)] + wrecks
        outcomes = await chaos.play(sandboxes, batch, retries=8, concurrency=8)
        await asyncio.gather(*strikers)

    faults = Counter(fault.stage for outcome in outcomes for fault in outcome.retried)
    print(f"{struck.total()} struck: {dict(struck)}; retried: {dict(faults)}")
    assert struck.total() >= repairs // 16
    assert [outcome.fault for outcome in outcomes if outcome.fault] == []
    assert [each.grade for each in outcomes[:repairs] if each.grade.reward != 1] == []
    assert [each.grade for each in outcomes[repairs:] if each.grade.reward != 0] == []
