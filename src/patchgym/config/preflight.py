"""Before a model loads: the GPU can be used, a sandbox starts, controls hold, the prompt fits."""

import logging
from typing import cast

from patchgym.chat.template import Chat
from patchgym.concurrency import map_bounded
from patchgym.config.recipe import Recipe
from patchgym.errors import BudgetSpent, FaultError, InputError
from patchgym.models.cuda import missing_delta_net_kernels, missing_for_triton
from patchgym.models.families import family_of
from patchgym.models.loading import load_config
from patchgym.plugins import BUILT_IN, settings_of
from patchgym.protocols import Sampler
from patchgym.records import Sample, SampleRequest, Task
from patchgym.rewards.scoring import check_columns
from patchgym.rollout.actors import Job, SamplerActor
from patchgym.rollout.runner import Runner
from patchgym.tasks.controls import Control, check_task
from patchgym.tasks.selection import Selection
from patchgym.tasks.store import TaskFile

log = logging.getLogger(__name__)

_TRIED = 3  # one bad task is no reason to refuse a whole set
_TRIED_FIXES = 64  # an agent's format may suit only a few


def check_gpu(recipe: Recipe) -> None:
    """For a recipe whose hardware has been resolved, which has checked the driver."""
    if recipe.model.device == "cpu":
        return
    config = load_config(recipe.model)
    family = family_of(config, recipe.model.family)
    if family.shares_prefixes and (missing := list(missing_for_triton())):
        raise InputError(f"training on a GPU compiles kernels, and needs {' and '.join(missing)}")
    if "delta_net" in family.layer_kinds(config) and (slow := missing_delta_net_kernels()):
        log.warning(
            "the delta nets of %s will run in plain PyTorch, which is many times slower. "
            "Run: pip install %s",
            *(recipe.model.name, " ".join(slow)),
        )


async def preflight(recipe: Recipe, file: TaskFile, runner: Runner, chat: Chat) -> None:
    if recipe.is_rl:
        _warn_of_a_narrow_sampler(recipe, runner)
    for source, own in (recipe.sources or {"": recipe}).items():
        # A plain prompt was measured as it was read, and its rewards must see only real answers.
        tasks = recipe.training_tasks(file, source or None).of_kind("repair", "flag")
        if tasks:
            check_columns(own.rewards, tasks[0])
            await _check_prompt(recipe, tasks[:_TRIED], runner, chat)
        if recipe.is_rl:
            await _check_some_control(recipe, file, tasks[:_TRIED], runner)
        shows_fixes = recipe.warm_start.steps or recipe.guidance.sft_weight or not recipe.is_rl
        if shows_fixes and own.tasks.path:
            shown = recipe.warm_start_tasks(file, source or None)
            await _check_demonstrations(file, shown[:_TRIED_FIXES], runner, chat)
    if recipe.tasks.require_controls:
        await _check_all_controls(file, runner)


def _warn_of_a_narrow_sampler(recipe: Recipe, runner: Runner) -> None:
    cluster, sampler = recipe.cluster, settings_of("sampler", recipe.sampler)
    episodes = runner.width * (cluster.episode_workers or 1)
    calls = getattr(sampler, "max_calls", None)
    if calls and episodes > (calls := calls * (cluster.sampler_nodes or cluster.nodes)):
        log.warning(
            "%d episodes run at once, but only %d can sample; raise sampler.max_calls, or lower "
            "rollout.concurrency",
            *(episodes, calls),
        )


async def _check_prompt(recipe: Recipe, tasks: Selection, runner: Runner, chat: Chat) -> None:
    """Run the real agent in a real sandbox, as far as its first call."""
    actor = SamplerActor(cast(Sampler, _NoCalls()), chat, recipe.sampling)
    for task in tasks:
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


async def _check_demonstrations(
    file: TaskFile, tasks: Selection, runner: Runner, chat: Chat
) -> None:
    if tasks and not any(task.fix or task.solution for task in tasks):
        raise InputError(
            f"SFT on gold patches: the first {len(tasks)} tasks of {file.path} have none to show. "
            "Train on them with RL and no warm start"
        )
    for task in tasks:
        if await runner.demonstrate(chat, task):
            return
    raise InputError(
        f"SFT on gold patches: the agent can show no trusted fix among {len(tasks)} tasks of "
        f"{file.path}. Raise the budgets, choose another agent, or turn the warm start off"
    )


async def _check_some_control(
    recipe: Recipe, file: TaskFile, tasks: Selection, runner: Runner
) -> None:
    """A grader of the user's own may pay for something else than the fix, and is only told."""
    built_in = recipe.grader is None or recipe.grader.name in BUILT_IN["grader"]
    failed = []
    for task in tasks if built_in else filter(lambda task: task.fix, tasks[:1]):
        control = await check_task(task, runner.bench)
        if control.reason == "no_solution":
            log.warning("preflight: %s is half checked: %s", task.id, control.detail)
        if control.reason in ("valid", "no_solution"):
            return
        failed.append(control)
        log.warning("preflight: %s fails its controls: %s", task.id, control.reason)
    if failed and built_in:
        raise _invalid(file, failed, f"the first {len(failed)}")


async def _check_all_controls(file: TaskFile, runner: Runner) -> None:
    async def check(task: Task) -> Control | None:
        control = await check_task(task, runner.bench)
        return None if control.valid else control

    tasks = Selection.of(file, "all").of_kind("repair", "flag")
    log.info("running the controls of %d tasks", len(tasks))
    if failed := list(filter(None, await map_bounded(check, tasks, runner.gradings))):
        raise _invalid(file, failed, str(len(failed)))


def _invalid(tasks: TaskFile, failed: list[Control], how_many: str) -> InputError:
    return InputError(
        f"{tasks.path}: {how_many} of its tasks fail their controls, such as "
        f"{failed[0].task.id} ({failed[0].reason}: {failed[0].detail}). Keep the valid ones "
        "with `patchgym tasks check --valid-out`"
    )
