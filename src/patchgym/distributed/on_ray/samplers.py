"""The samplers of several nodes, as one."""

import asyncio
import zlib
from collections.abc import Sequence
from typing import Any

import ray

from patchgym.errors import PatchgymError
from patchgym.models.settings import ModelSettings
from patchgym.plugins import Choice
from patchgym.protocols import Weights
from patchgym.records import Sample, SampleRequest
from patchgym.runs.scratch import scratch_folder


class NodeSamplers:
    """It pickles, so episode workers reach the nodes without passing through the coordinator."""

    def __init__(self, nodes: Sequence[Any], choice: Choice, model: ModelSettings) -> None:
        self._nodes, self._choice, self._model = nodes, choice, model

    async def start(self) -> None:
        await self._everywhere("start_sampler", self._choice, self._model)

    async def sample(self, request: SampleRequest) -> Sample:
        # Not the lowest bits, by which a node chooses among its own replicas.
        key = zlib.crc32(request.episode.encode()) if request.episode else request.seed
        node = self._nodes[(key >> 16) % len(self._nodes)]
        return await _answer(node.call.remote("sample", request))

    async def forget(self) -> None:
        await self._everywhere("call", "forget")

    async def pause(self) -> None:
        await self._everywhere("call", "pause")

    async def publish(self, weights: Weights, version: int) -> None:
        """All nodes run the same sampler, so all want the same pieces in the same order."""
        buckets = None
        wants = await self._everywhere("begin_publication", weights.is_adapter, version)
        while want := wants[0]:
            kind, max_bytes = want
            piece: dict[str, Any]
            if kind == "adapter":
                piece = _adapter_files(weights)
            else:
                buckets = buckets or weights.buckets(max_bytes)
                piece = {name: tensor.cpu() for name, tensor in next(buckets, {}).items()}
            wants = await self._everywhere("deliver", ray.put(piece))

    async def close(self) -> None:
        """The nodes close their samplers when the cluster does."""

    async def _everywhere(self, method: str, *arguments: Any) -> list[Any]:
        calls = (getattr(node, method).remote(*arguments) for node in self._nodes)
        return await asyncio.gather(*map(_answer, calls))


def _adapter_files(weights: Weights) -> dict[str, bytes]:
    with scratch_folder() as scratch:
        weights.save_adapter(scratch)
        return {path.name: path.read_bytes() for path in scratch.iterdir()}


async def unwrapped(call: Any) -> Any:
    """A remote call's result, or the very error that it raised."""
    try:
        return await call
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


async def _answer(call: Any) -> Any:
    try:
        return await unwrapped(call)
    except ray.exceptions.RayActorError as error:
        raise PatchgymError(
            f"a sampler's node was lost: {str(error).splitlines()[0]} Go on with --resume"
        ) from error
