"""Where a run's sampling and episodes happen: in this process, or on a Ray cluster."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from patchgym.config.machine import gpu_memories
from patchgym.config.recipe import Recipe
from patchgym.distributed.ranks import rank_count
from patchgym.errors import InputError, import_extra
from patchgym.learner.memory import estimate_memory
from patchgym.plugins import Choice, settings_of
from patchgym.protocols import Sampler
from patchgym.rollout.runner import Runner
from patchgym.sampling.settings import EmbeddedSettings
from patchgym.sampling.vllm.settings import VllmSettings, without_learner

_USABLE_SHARE = 0.8  # of a GPU. The rest is for CUDA, NCCL and the learner's checks


@dataclass(frozen=True)
class Cluster:
    sampling_nodes: Sequence[Any] = ()
    check_ranks: Callable[[], None] | None = None
    """Raises if a rank has died. torchrun watches its own."""

    def sampler(self, recipe: Recipe) -> Choice | Sampler:
        choice = _beside_the_learner(recipe)
        if not self.sampling_nodes:
            return choice
        from patchgym.distributed.on_ray.node import NodeSamplers

        return NodeSamplers(self.sampling_nodes, choice, recipe.model)

    def spread(self, runner: Runner, recipe: Recipe) -> Runner:
        if not recipe.cluster.episode_workers:
            return runner
        from patchgym.distributed.on_ray.workers import SpreadRunner

        return SpreadRunner(runner, recipe)


def _beside_the_learner(recipe: Recipe) -> Choice:
    """The recipe's sampler, with the memory that the learner leaves it, unless the recipe says."""
    choice, settings = recipe.sampler, settings_of("sampler", recipe.sampler)
    if recipe.cluster.sampler_nodes:
        return without_learner(choice)
    if recipe.model.device == "cpu":
        return choice
    more: dict[str, Any] = {}
    if isinstance(settings, EmbeddedSettings):
        # In these modes free memory is no guide: the learner works meanwhile, or it may not vary.
        if not settings.cache_tokens and (recipe.train.max_staleness or recipe.deterministic):
            more["cache_tokens"] = 2 * recipe.budgets.context
    elif isinstance(settings, VllmSettings) and settings.sleeps and not settings.urls:
        layout = recipe.model, recipe.learner, recipe.budgets.context, ranks_of(recipe)
        reference = recipe.build_algorithm().needs_reference
        if not settings.gpu_memory and (held := estimate_memory(*layout, reference=reference)):
            share = (held.weights + held.optimizer + held.working) / 2**30 / min(gpu_memories())
            more["gpu_memory"] = round(max(0.1, _USABLE_SHARE - share), 2)
    return Choice(name=choice.name, **choice.options | more)


def ranks_of(recipe: Recipe) -> int:
    if not recipe.cluster.ray:
        return rank_count()
    if rank_count() > 1:
        raise InputError("cluster.ray: Ray starts the ranks itself; remove it, or drop torchrun")
    return recipe.cluster.nodes * recipe.cluster.ranks_per_node


@asynccontextmanager
async def open_cluster(recipe: Recipe) -> AsyncIterator[Cluster]:
    recipe.learner.mesh.shape(ranks_of(recipe))  # a wrong one is refused before anything loads
    if not recipe.cluster.ray:
        yield Cluster()
        return
    import_extra("ray", "ray")
    from patchgym.distributed.on_ray.placement import check_ranks, place

    async with place(recipe) as (training, sampling):
        yield Cluster(sampling, partial(check_ranks, training))
