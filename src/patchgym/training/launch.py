"""Opens everything that a recipe names, in one visible order, and hands it to the loop."""

import asyncio
import logging
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import Any

from patchgym.config.preflight import check_gpu, preflight
from patchgym.config.recipe import Recipe
from patchgym.distributed.cluster import open_cluster
from patchgym.distributed.ranks import follow, is_follower, open_learner, rank_count
from patchgym.errors import FaultError, InputError, is_out_of_memory
from patchgym.evaluation.lineage import model_fingerprint
from patchgym.files import scratch_folder
from patchgym.models.hardware import apply_hardware
from patchgym.models.locating import BUNDLED
from patchgym.rollout.setup import load_chat, open_actor, open_runner
from patchgym.runs.folder import RunFolder, as_commit
from patchgym.runs.sinks import Sinks
from patchgym.runs.writer import RunWriter, check_free
from patchgym.stopping import run_to_end
from patchgym.tasks.batch import prepare_repositories
from patchgym.tasks.kept import KeptTasks
from patchgym.tasks.store import TaskFile
from patchgym.training import checkpoints
from patchgym.training import resume as resuming
from patchgym.training.best import is_out_of_patience
from patchgym.training.display import summary
from patchgym.training.inputs import check_validation, open_tasks, stored_tasks
from patchgym.training.loop import Loop
from patchgym.training.rows import describe_rows
from patchgym.training.run import Run, TrainResult, build_task_sampler
from patchgym.training.teacher import open_teacher
from patchgym.training.weight_sync import WeightSync

log = logging.getLogger(__name__)


def train_recipe(recipe: Recipe, out: str | Path, *, resume: bool = False) -> TrainResult:
    """Train into the run folder `out`. With `resume`, go on with the run there, if there is one.

    Under torchrun, rank 0 runs the loop. The other ranks work for it here, and then exit.
    """
    if is_follower():
        follow()
        raise SystemExit
    try:
        return run_to_end(_train(recipe, Path(out), resume))
    except Exception as error:
        if not isinstance(error, InputError) and (remedy := _remedy_for(error)):
            error.add_note(remedy)
        raise


async def _train(recipe: Recipe, out: Path, resume: bool) -> TrainResult:
    async with AsyncExitStack() as stack:
        if recipe.model.name != BUNDLED and Path(recipe.model.name).is_dir():
            # So that the run still names it from elsewhere.
            recipe = recipe.with_model(name=str(Path(recipe.model.name).resolve()))
        folder, saved, commit, state = None, None, None, checkpoints.State()
        if resume and RunFolder.exists(out):
            folder = stack.enter_context(RunWriter(out))
            recipe = resuming.as_stored(recipe, folder)
        else:
            check_free(out)
        cluster = await stack.enter_async_context(open_cluster(recipe))  # it chooses the devices
        model = apply_hardware(recipe.model, recipe.deterministic)
        recipe = recipe.model_copy(update={"model": model})
        check_gpu(recipe)

        chat = load_chat(recipe.model, recipe.chat, for_text=not recipe.has_episodes)
        until_stored = stack.enter_context(ExitStack())
        scratch = until_stored.enter_context(scratch_folder())
        tasks = stored_tasks(recipe, folder) or open_tasks(recipe, chat, scratch)
        if not folder:
            _refuse_other_tasks(out / "tasks.jsonl", tasks)
            build_task_sampler(recipe, tasks, {})  # it may refuse what it is to start from
        check_validation(recipe, tasks)
        hint, steps = recipe.hint_on(tasks), recipe.steps_on(tasks)
        _announce(recipe, out, steps, hint)
        if recipe.data.source:
            log.info("%s", describe_rows(recipe, chat, tasks))
        algorithm = recipe.build_algorithm()
        facts: dict[str, Any] = {
            "algorithm": recipe.algorithm,
            "model": recipe.model.name,
            "model_fingerprint": model_fingerprint(recipe.model),
            "tasks_digest": tasks.digest,
            "source_tasks": tasks.manifest.get("source_tasks", []),
            "teachers": [*tasks.manifest.get("teachers", ()), *filter(None, [algorithm.teacher])],
            "hint": hint,
            "chat": chat.as_saved(),
        }
        if folder:
            resuming.refuse_changes(folder, facts)
            if newest := checkpoints.newest(folder):
                saved, state, commit = newest[0], newest[1].state, as_commit(newest[1].commit)
            resuming.refuse_lost_steps(folder, steps, state.step)
            is_over = state.step == steps or is_out_of_patience(recipe.eval, state.scores)
            finished = is_over and checkpoints.is_final(folder, state)
            if finished and rank_count() == 1:  # others await orders
                resuming.warn_of_idle_changes(folder, recipe)
                return TrainResult.of(recipe, folder, state, hint)

        runner, actor, teacher = None, None, None
        if algorithm.teacher:
            teacher = stack.enter_context(open_teacher(algorithm.teacher, model, recipe.learner))
        if recipe.has_episodes:
            runner = cluster.spread(await stack.enter_async_context(open_runner(recipe)), recipe)
            environments = await prepare_repositories(tasks, runner.bench)
            facts |= {"agent": recipe.agent.name, "environments": environments}
            if folder and not recipe.tasks.allow_changed_environments:
                resuming.refuse_other_environments(folder, environments)
            await preflight(recipe, tasks, runner, chat)
        if recipe.is_rl or (runner and recipe.held_out_tasks(tasks)):
            actor = await stack.enter_async_context(
                open_actor(model, cluster.sampler(recipe), recipe, recipe.deterministic)
            )
        head, watch = algorithm.head, cluster.check_ranks
        learner = stack.enter_context(
            open_learner(model, recipe.learner, seed=recipe.seed, head=head, watch=watch)
        )

        # Last, so that a run which cannot start leaves no folder in the way of the next try.
        stored = recipe.model_dump(mode="json")
        folder = folder or stack.enter_context(RunWriter.create(out, stored))
        folder.rewind(commit)
        kept = KeptTasks(
            tasks, folder, new=saved is None, lasting=scratch not in tasks.path.parents
        )
        until_stored.close()
        sinks = Sinks(recipe.logging, folder, stored)
        stack.callback(sinks.close)

        run = Run(recipe, folder, kept, learner, sinks, state)
        run.start(saved, **facts)
        try:
            sync = WeightSync(actor, learner, recipe.gap_limit) if actor else None
            await Loop(run, chat, runner, sync, teacher).train()
        except (asyncio.CancelledError, Exception) as error:
            run.stop(error)
            raise
        run.finish(facts["chat"])
        if recipe.is_rl and state.step and state.policy_version == bool(state.warm_steps):
            log.warning(
                "no step of RL changed the weights. Where all rewards of a group are equal, "
                "there is nothing to learn; see what the model answers with `patchgym view %s`",
                out,
            )
        return TrainResult.of(recipe, folder, state, hint)


def _announce(recipe: Recipe, out: Path, steps: int, hint: str | None) -> None:
    log.info("%s", summary(recipe, out, steps, hint))
    if (warm_up := recipe.optimizer.warmup_steps) > steps * recipe.train.updates > 0:
        log.warning(
            "the run ends after %d steps, within its warm-up of %d, so it never reaches its "
            "learning rate; lower warmup_steps",
            steps,
            warm_up,
        )


def _remedy_for(error: Exception) -> str | None:
    """Causes are told by their words: those of ranks and samplers arrive as text."""
    if is_out_of_memory(error):
        return (
            "Memory ran out. Lower learner.micro_batch_tokens, sampler.cache_tokens, "
            "sampler.max_calls or budgets.context, or set model.gradient_checkpointing = true; "
            "--resume accepts these changes. A smaller model needs a new run"
        )
    if "not finite" in str(error):
        return (
            "The numbers have overflowed. Delete the newest checkpoint, whose weights may be the "
            "cause, and add --resume with a lower optimizer.learning_rate or a wider model.dtype"
        )
    if isinstance(error, FaultError) and error.stage == "sampler":
        return "Check that the sampler runs and can be reached, then add --resume"
    return None


def _refuse_other_tasks(place: Path, tasks: TaskFile) -> None:
    if place.exists() and TaskFile(place).digest != tasks.digest:
        raise InputError(f"the run would replace {place}, which holds other tasks; change --out")
