"""SFT on the trusted fixes, in the agent's own format: RL needs some successes to start from."""

import logging
import time
from functools import partial

from patchgym.agents.demonstration import demonstration
from patchgym.chat.template import Chat
from patchgym.concurrency import map_bounded
from patchgym.errors import FaultError
from patchgym.learner.sft import sft_terms
from patchgym.learner.terms import Row
from patchgym.records import Call, Task
from patchgym.rollout.runner import Runner
from patchgym.trainers.run import Run

log = logging.getLogger(__name__)


async def warm_start(run: Run, runner: Runner, chat: Chat) -> None:
    settings, state, order = run.recipe.warm_start, run.state, run.order("warm_start")
    while state.warm_steps < settings.steps:
        run.checkpoint_if_due()  # not after the last step: RL replaces the optimiser first
        began = time.monotonic()
        tasks = order.take(state.warm_steps * settings.batch_size, settings.batch_size)
        shown = await map_bounded(partial(demonstrate, runner, chat), tasks, runner.width)
        rows = [Row.of(call) for calls in shown for call in calls]
        if not rows:
            state.warm_steps += 1
            log.warning("warm start %d is skipped: the agent can show no fix", state.warm_steps)
            continue
        values = run.learner.backward(sft_terms(rows)) | run.learner.apply()
        state.warm_steps += 1
        state.policy_digest = run.learner.digest()
        seconds = time.monotonic() - began
        values |= {"seconds": seconds, "tokens_per_s": values["tokens"] / seconds}
        run.record("warm_start", state.warm_steps, settings.steps, values)

    seen = min(settings.steps * settings.batch_size, len(order))
    clusters = {task.id: task.cluster for place in range(seen) for task in order.take(place, 1)}
    state.policy_version += 1
    run.folder.event(
        "warm_started",
        steps=settings.steps,
        policy_digest=state.policy_digest,
        task_ids=sorted(clusters),
        clusters=sorted(set(clusters.values())),
    )


async def demonstrate(runner: Runner, chat: Chat, task: Task) -> list[Call]:
    async def once() -> list[Call]:
        async with runner.staged(task) as (staged, sandbox):
            return await demonstration(runner.agent, staged, sandbox, chat, runner.budgets)

    faults: list[FaultError] = []
    calls = await runner.retrying(once, faults.append)
    if calls is None:
        raise faults[-1]
    return calls
