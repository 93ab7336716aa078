"""Before a model loads: a sandbox starts, a task's controls hold, and the prompt fits."""

import logging
from typing import cast

from patchgym.chat.template import Chat
from patchgym.concurrency import map_bounded
from patchgym.errors import BudgetSpent, FaultError, InputError
from patchgym.protocols import Sampler
from patchgym.records import Sample, SampleRequest
from patchgym.rollout.actors import Job, SamplerActor
from patchgym.rollout.runner import Runner
from patchgym.tasks.controls import Control, check_task
from patchgym.tasks.store import TaskFile
from patchgym.trainers.order import positions_of, with_hint
from patchgym.trainers.recipe import Recipe
from patchgym.trainers.warm_start import demonstrate

log = logging.getLogger(__name__)

_TRIED = 3  # one bad task is no reason to refuse a whole set
_TRIED_FIXES = 64  # an agent's format may suit only a few


async def preflight(recipe: Recipe, tasks: TaskFile, runner: Runner, chat: Chat) -> None:
    # A plain prompt was measured as it was read, and its rewards must see only real answers.
    positions = [at for at in positions_of(tasks, "train") if tasks.entries[at].kind != "prompt"]
    if positions:
        await _check_prompt(recipe, tasks, positions[:_TRIED], runner, chat)
    # Controls test a repair or a flag; what another grader pays for is its own affair.
    if recipe.grader is None or recipe.grader.name in ("tests", "flag"):
        await _check_some_control(tasks, positions[:_TRIED], runner)
    if recipe.warm_start.steps:
        await _check_warm_start(recipe, tasks, positions[:_TRIED_FIXES], runner, chat)
    if recipe.tasks.require_controls:
        await _check_all_controls(tasks, runner)


async def _check_prompt(
    recipe: Recipe, tasks: TaskFile, positions: list[int], runner: Runner, chat: Chat
) -> None:
    """Run the real agent in a real sandbox, as far as its first call."""
    actor = SamplerActor(cast(Sampler, _NoCalls()), chat, recipe.sampling)
    for position in positions:
        task = with_hint(tasks[position], recipe.tasks.hint)
        [outcome] = await runner.run([Job(task, "preflight", 0, 0)], actor)
        if not outcome.fault and outcome.episode.ended != "context":
            return
    if outcome.fault:
        raise FaultError(outcome.fault.stage, f"preflight, on {task.id}: {outcome.fault.cause}")
    raise InputError(
        f"preflight: the first prompt of {task.id} does not fit in {recipe.budgets.context} "
        "tokens. Raise budgets.context, or choose an agent with a shorter prompt"
    )


class _NoCalls:
    async def sample(self, request: SampleRequest) -> Sample:
        raise BudgetSpent("calls")


async def _check_warm_start(
    recipe: Recipe, tasks: TaskFile, positions: list[int], runner: Runner, chat: Chat
) -> None:
    for position in positions:
        if await demonstrate(runner, chat, with_hint(tasks[position], recipe.tasks.hint)):
            return
    raise InputError(
        f"warm start: the agent can show no trusted fix among {len(positions)} tasks of "
        f"{tasks.path}. Raise the budgets, choose another agent, or set warm_start.steps = 0"
    )


async def _check_some_control(tasks: TaskFile, positions: list[int], runner: Runner) -> None:
    failed = []
    for position in positions:
        control = await check_task(tasks[position], runner.bench)
        if control.valid:
            return
        failed.append(control)
        log.warning("preflight: %s fails its controls: %s", control.task.id, control.reason)
    if failed:
        raise _invalid(tasks, failed, f"the first {len(failed)}")


async def _check_all_controls(tasks: TaskFile, runner: Runner) -> None:
    async def check(position: int) -> Control | None:
        control = await check_task(tasks[position], runner.bench)
        return None if control.valid else control

    positions = [place for place, entry in enumerate(tasks.entries) if entry.kind != "prompt"]
    log.info("running the controls of %d tasks", len(positions))
    controls = await map_bounded(check, positions, runner.gradings)
    if failed := [control for control in controls if control]:
        raise _invalid(tasks, failed, str(len(failed)))


def _invalid(tasks: TaskFile, failed: list[Control], how_many: str) -> InputError:
    return InputError(
        f"{tasks.path}: {how_many} of its tasks fail their controls, such as "
        f"{failed[0].task.id} ({failed[0].reason}: {failed[0].detail}). Keep the valid ones "
        "with `patchgym tasks check --valid-out`"
    )
