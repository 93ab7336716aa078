"""Reserves the nodes of a run. This process is rank 0, on the first of them."""

import asyncio
import os
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, redirect_stdout
from itertools import chain
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from patchgym.config.recipe import Recipe
from patchgym.distributed.on_ray.node import Node
from patchgym.errors import InputError, PatchgymError
from patchgym.sandbox.variables import allowed
from patchgym.stopping import stop_if_signalled

_WAIT_S = 600


@asynccontextmanager
async def place(recipe: Recipe) -> AsyncIterator[tuple[list[Any], list[Any]]]:
    """Starts the other ranks. Yields the nodes that train, and those that are to sample."""
    cluster = recipe.cluster
    async with AsyncExitStack() as stack:
        stack.enter_context(_connected(recipe))
        nodes = await _reserve(recipe, stack)
        stack.push_async_callback(_close, nodes)

        address, each = ray.util.get_node_ip_address(), cluster.ranks_per_node
        with socket.create_server((address, 0)) as probe:
            meeting = {"MASTER_ADDR": address, "MASTER_PORT": str(probe.getsockname()[1])}
        meeting |= {"WORLD_SIZE": str(cluster.nodes * each), "LOCAL_WORLD_SIZE": str(each)}
        ranks = [
            meeting | {"RANK": str(rank), "LOCAL_RANK": str(rank % each)}
            for rank in range(cluster.nodes * each)
        ]
        for number, node in enumerate(nodes[: cluster.nodes]):
            await node.start_ranks.remote(ranks[max(number * each, 1) : (number + 1) * each])
        if devices := await nodes[0].visible_devices.remote():
            ranks[0]["CUDA_VISIBLE_DEVICES"] = devices
        for name, value in ranks[0].items():
            if name in os.environ:
                stack.callback(os.environ.update, {name: os.environ[name]})
            else:
                stack.callback(os.environ.pop, name)
            os.environ[name] = value
        yield nodes[: cluster.nodes], nodes[cluster.nodes :] or nodes


def check_ranks(nodes: list[Any]) -> None:
    """Until they have met, only its node can tell that a rank is dead."""
    stop_if_signalled()
    try:
        deaths = list(chain(*ray.get([node.deaths.remote() for node in nodes])))
    except ray.exceptions.RayActorError as error:
        deaths = [f"a node was lost: {str(error).splitlines()[0]}"]
    if deaths:
        raise PatchgymError(
            f"the ranks cannot meet, because {deaths[0].rstrip('.')}. "
            "Mend that on its machine, and start the run again"
        )


@contextmanager
def _connected(recipe: Recipe) -> Iterator[None]:
    variables = allowed(os.environ, recipe.cluster.env)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(recipe.cluster.ray, runtime_env={"env_vars": variables}, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise PatchgymError(
            f"cannot reach the Ray cluster {recipe.cluster.ray!r}: {error} Start one with "
            "`ray start --head`, and run patchgym on one of its machines"
        ) from error
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own would exit without a checkpoint
    with redirect_stdout(sys.stderr):  # Ray prints its news and the workers' output there
        try:
            yield
        finally:
            ray.shutdown()


async def _reserve(recipe: Recipe, stack: AsyncExitStack) -> list[Any]:
    cluster, offered = recipe.cluster, ray.cluster_resources()
    gpus = cluster.ranks_per_node if offered.get("GPU") and recipe.model.device != "cpu" else 0
    count = cluster.nodes + cluster.sampler_nodes
    needed = {"CPU": count + cluster.episode_workers, "GPU": count * gpus}
    if short := [name for name, amount in needed.items() if offered.get(name, 0) < amount]:
        raise InputError(
            f"cluster: the run needs {needed[short[0]]} {short[0]}s, and Ray has "
            f"{offered.get(short[0], 0):g}. Add machines, or lower the counts under [cluster]"
        )
    bundles: list[dict[str, float]] = [{"CPU": 1, "GPU": gpus} for _ in range(count)]
    bundles[0][f"node:{ray.util.get_node_ip_address()}"] = 0.001
    group = placement_group(bundles, strategy="SPREAD")
    stack.callback(remove_placement_group, group)
    try:
        await asyncio.wait_for(group.ready(), _WAIT_S)
    except TimeoutError:
        raise PatchgymError(
            f"Ray found no {count} free nodes of {gpus} GPUs each, this machine among them, "
            f"within {_WAIT_S} s. See `ray status`"
        ) from None
    strategies = (PlacementGroupSchedulingStrategy(group, number) for number in range(count))
    actor = ray.remote(Node)
    return [
        actor.options(num_cpus=1, num_gpus=gpus, scheduling_strategy=strategy).remote(Path.cwd())
        for strategy in strategies
    ]


async def _close(nodes: list[Any]) -> None:
    await asyncio.gather(*(node.close.remote() for node in nodes), return_exceptions=True)
