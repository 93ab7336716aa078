"""Where a run's sampling and episodes happen: in this process, or on a Ray cluster."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from patchgym.config.recipe import Recipe
from patchgym.distributed.ranks import rank_count
from patchgym.errors import InputError, import_extra
from patchgym.plugins import Choice
from patchgym.protocols import Sampler
from patchgym.rollout.runner import Runner


@dataclass(frozen=True)
class Cluster:
    sampling_nodes: Sequence[Any] = ()
    check_ranks: Callable[[], None] | None = None
    """Raises if a rank has died. torchrun watches its own."""

    def sampler(self, recipe: Recipe) -> Choice | Sampler:
        if not self.sampling_nodes:
            return recipe.sampler
        from patchgym.distributed.on_ray.node import NodeSamplers

        return NodeSamplers(self.sampling_nodes, recipe.sampler, recipe.model)

    def spread(self, runner: Runner, recipe: Recipe) -> Runner:
        if not recipe.cluster.episode_workers:
            return runner
        from patchgym.distributed.on_ray.workers import SpreadRunner

        return SpreadRunner(runner, recipe)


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
