"""A machine as one Ray actor, with its ranks and its sampler, and both ends of that sampler."""

import asyncio
import os
import queue
import signal
import subprocess
import sys
import threading
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ray

from patchgym import plugins
from patchgym.errors import FaultError, PatchgymError
from patchgym.files import scratch_folder
from patchgym.models.hardware import apply_hardware
from patchgym.models.settings import ModelSettings
from patchgym.plugins import Choice
from patchgym.protocols import Sampler, Weights
from patchgym.records import Sample, SampleRequest

# What a sampler wants next while weights are published: ("adapter", 0) or ("bucket", its bytes).
Want = tuple[str, int]

_FOLLOW = "from patchgym.distributed.ranks import follow; follow()"


def work_in(folder: Path) -> None:
    """The coordinator's own, so that a recipe's relative paths mean the same on every machine."""
    if folder.is_dir():
        os.chdir(folder)


class _Rank:
    """A process with torchrun's variables. It ends when rank 0 does."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._number, self._last_words = variables["RANK"], ""
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _FOLLOW],
            env=os.environ | variables,
            stderr=subprocess.PIPE,
            errors="replace",
        )
        self._listener = threading.Thread(target=self._pass_on, daemon=True)
        self._listener.start()

    def death(self) -> str | None:
        if (status := self.process.poll()) is None:
            return None
        self._listener.join(1)
        how = f"exited with status {status}"
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"learner rank {self._number} {how}{self._last_words}"

    def _pass_on(self) -> None:
        for line in self.process.stderr or ():
            sys.stderr.write(line)
            if line.strip():
                self._last_words = f", after: {line.strip()[:500]}"


class Node:
    def __init__(self, folder: Path) -> None:
        work_in(folder)
        self._ranks: list[_Rank] = []
        self._sampler: Sampler

    async def visible_devices(self) -> str | None:
        return os.environ.get("CUDA_VISIBLE_DEVICES")

    async def start_ranks(self, ranks: list[dict[str, str]]) -> None:
        self._ranks += map(_Rank, ranks)

    async def deaths(self) -> list[str]:
        return [death for rank in self._ranks if (death := rank.death())]

    async def start_sampler(self, choice: plugins.Choice, model: ModelSettings) -> None:
        apply_hardware(model, deterministic=False)
        self._sampler = plugins.build("sampler", choice, model)
        await self._sampler.start()

    async def call(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._sampler, method)(*arguments)

    async def begin_publication(self, is_adapter: bool, version: int) -> Want | None:
        self._weights = _Pulled(is_adapter)
        self._publishing = asyncio.create_task(self._sampler.publish(self._weights, version))
        self._publishing.add_done_callback(lambda _: self._weights.wants.put(None))
        return await self._next_want()

    async def deliver(self, piece: Any) -> Want | None:
        """The answer acknowledges this piece: it asks for the next, or is None when all is done."""
        self._weights.pieces.put(piece)
        return await self._next_want()

    async def _next_want(self) -> Want | None:
        want = await asyncio.to_thread(self._weights.wants.get)
        if want is None:
            await self._publishing
        return want

    async def close(self) -> None:
        for rank in self._ranks:
            rank.process.kill()
        if hasattr(self, "_weights"):
            self._weights.pieces.put(FaultError("sampler", "the publication was given up"))
        if hasattr(self, "_sampler"):
            await self._sampler.close()


class _Pulled:
    """The learner's weights as a sampler's thread reads them, one piece at a time."""

    def __init__(self, is_adapter: bool) -> None:
        self.is_adapter = is_adapter
        self.wants: queue.Queue[Want | None] = queue.Queue()
        self.pieces: queue.Queue[Any] = queue.Queue()

    def save_adapter(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in self._pull(("adapter", 0)).items():
            (folder / name).write_bytes(data)

    def buckets(self, max_bytes: int) -> Iterator[dict[str, Any]]:
        while bucket := self._pull(("bucket", max_bytes)):
            yield bucket
            bucket.clear()

    def _pull(self, want: Want) -> Any:
        self.wants.put(want)
        if isinstance(piece := self.pieces.get(), Exception):
            raise piece
        return piece


class NodeSamplers:
    """Those of all nodes, as one. It pickles, so episode workers can reach the nodes directly."""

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
