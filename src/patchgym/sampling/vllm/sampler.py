"""The sampler over one or more vLLM servers, and the publication of weights to them."""

import asyncio
import logging
import secrets
import shutil
import tempfile
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from pathlib import Path

from patchgym.errors import FaultError, InputError, faults_as
from patchgym.models.locating import ADAPTER_CONFIG, ADAPTER_WEIGHTS, locate_model
from patchgym.models.settings import ModelSettings
from patchgym.protocols import Weights
from patchgym.records import Finish, Sample, SampleRequest
from patchgym.sampling.gate import Gate
from patchgym.sampling.vllm.replica import HOW_TO_START, Drawn, Replica
from patchgym.sampling.vllm.server import Server, needs_lora
from patchgym.sampling.vllm.settings import VllmSettings

logger = logging.getLogger(__name__)

_PREFIX = "patchgym-"


class VllmSampler:
    Settings = VllmSettings

    def __init__(self, settings: VllmSettings, model: ModelSettings) -> None:
        self.settings, self.model = settings, model
        self.version = 0
        self.replicas: list[Replica] = []
        self._gate = Gate()
        self._folder: Path
        self._multimodal = self._asleep = False
        self._label = ""  # what the servers call the published weights
        self._adapter: str | None = None

    async def start(self) -> None:
        from patchgym.models.loading import is_multimodal  # imports torch

        self._multimodal = is_multimodal(self.model)
        try:
            scratch = tempfile.mkdtemp(prefix=f"{_PREFIX}vllm-", dir=self.settings.handover())
        except OSError as error:
            raise InputError(
                f"sampler.folder: {error}; name a folder that can be written"
            ) from None
        self._folder = Path(scratch).absolute()
        try:
            self.replicas = [Replica(str(url)) for url in self.settings.urls]
            for index in range(0 if self.settings.urls else self.settings.replicas):
                server = Server(self.settings, self.model, index, self._folder)
                self.replicas.append(Replica(server.url, server))
            logger.info("waiting for vLLM at %s", ", ".join(r.url for r in self.replicas))
            for replica in self.replicas:
                await replica.wait_until_up()
            await self._everywhere(self._prepare)
            adapter = locate_model(self.model).adapter
            await self._publish(0, partial(_copy_adapter, adapter) if adapter else None, None)
        except BaseException:
            await self.close()
            raise

    async def sample(self, request: SampleRequest) -> Sample:
        async with self._replica_for(request) as replica:
            drawn = await replica.generate(request, self._label, self._adapter)
            return self._sample(request, drawn)

    async def sample_stream(self, request: SampleRequest) -> AsyncGenerator[Sample]:
        """The sample so far, whenever it has grown, and then whole. Closing it ends the call."""
        async with (
            self._replica_for(request) as replica,
            aclosing(replica.generate_stream(request, self._label, self._adapter)) as stream,
        ):
            async for drawn in stream:
                yield self._sample(request, drawn)

    def _sample(self, request: SampleRequest, drawn: Drawn) -> Sample:
        tokens, logprobs = drawn
        finish: Finish = "stop" if tokens[-1] in request.stop_ids else "length"
        return Sample(tokens, logprobs, finish, self.version)

    @asynccontextmanager
    async def _replica_for(self, request: SampleRequest) -> AsyncIterator[Replica]:
        length, context = len(request.prompt_ids) + request.max_tokens, self.settings.context
        if context and length > context:  # as a fault, it would quietly drop the long episodes
            raise InputError(f"a call of {length} tokens exceeds {context}; raise sampler.context")
        key = zlib.crc32(request.episode.encode()) if request.episode else request.seed
        async with self._gate.passing():
            with faults_as("sampler"):
                yield self.replicas[key % len(self.replicas)]

    async def forget(self) -> None:
        async with self._gate.held():
            await self._everywhere(Replica.reset_cache)

    async def pause(self) -> None:
        async with self._gate.held():
            self._gate.closed = "it is paused until the next weights are published"
            if self.settings.sleeps and not self._asleep:
                self._asleep = True
                # Level 2 discards the weights, which is safe only where all of them come anew.
                await self._ask_all(f"/sleep?level={1 if needs_lora(self.model) else 2}")

    async def publish(self, weights: Weights, version: int) -> None:
        if weights.is_adapter:
            await self._publish(version, weights.save_adapter, None)
        else:
            await self._publish(version, None, weights)

    async def close(self) -> None:
        self._gate.closed = "the sampler was closed"
        try:
            await self._everywhere(Replica.close)
        finally:
            self.replicas = []
            if hasattr(self, "_folder"):
                shutil.rmtree(self._folder, ignore_errors=True)

    async def _prepare(self, replica: Replica) -> None:
        """Check how a server was started, and undo what an earlier run may have left."""
        try:
            found = (await replica.on_workers("patchgym_describe"))[0]
        except FaultError as error:
            raise InputError(f"{error.cause}. {HOW_TO_START}") from None
        needed = {
            "dtype": self.model.dtype,
            "logprobs-mode": "processed_logprobs",
            "generation-config": "vllm",
            "weight-transfer-config": True,
            "enable-lora": found["enable-lora"] or needs_lora(self.model),
        }
        for flag, value in needed.items():
            if found[flag] != value:
                lacks = f"--{flag}" if value is True else f"--{flag} {value}"
                raise InputError(f"vLLM at {replica.url} runs without {lacks}. {HOW_TO_START}")
        asleep = (await replica.ask("/is_sleeping", method="GET"))["is_sleeping"]
        if asleep:
            await replica.ask("/wake_up")
        if asleep or found["changed"]:
            await replica.on_workers("patchgym_restore")

    async def _publish(
        self, version: int, save_adapter: Callable[[Path], None] | None, whole: Weights | None
    ) -> None:
        import torch

        # Never the same twice, so that nothing cached under an earlier label can be served.
        label = f"{_PREFIX}v{version}-{secrets.token_hex(4)}"
        adapter = label if save_adapter else None
        async with self._gate.publishing(version):
            with faults_as("sampler"):
                if self._asleep:
                    torch.cuda.empty_cache()
                    await self._ask_all("/wake_up?tags=weights")
                if save_adapter:
                    await self._send_adapter(save_adapter, label)
                if whole:
                    await self._send_buckets(whole)
                if self._asleep:
                    torch.cuda.empty_cache()
                    await self._ask_all("/wake_up")
                    self._asleep = False
                await self._everywhere(Replica.reset_cache)
                await self._everywhere(lambda replica: replica.unload_adapters(_PREFIX, adapter))
                await self._ask_all("/update_weight_version", {"new_version": label})
                for old in set(self._folder.glob(f"{_PREFIX}v*")) - {self._folder / label}:
                    shutil.rmtree(old)
            self.version, self._label, self._adapter = version, label, adapter

    async def _send_adapter(self, save: Callable[[Path], None], name: str) -> None:
        from patchgym.sampling.vllm.files import rename_adapter

        (folder := self._folder / name).mkdir()
        await asyncio.to_thread(save, folder)
        await asyncio.to_thread(rename_adapter, folder, self._multimodal)
        await self._everywhere(lambda replica: replica.load_adapter(name, folder))

    async def _send_buckets(self, weights: Weights) -> None:
        from patchgym.sampling.vllm.files import write_next_bucket

        await self._everywhere(lambda replica: replica.on_workers("patchgym_abandon_update"))
        await self._ask_all("/start_weight_update")
        buckets = weights.buckets(int(self.settings.bucket_mb * 2**20))
        while True:
            # A new name each time, as a network file system may remember the last file.
            path = self._folder / f"bucket-{secrets.token_hex(4)}.safetensors"
            try:
                if not await asyncio.to_thread(
                    write_next_bucket, buckets, path, self.model.dtype, self._multimodal
                ):
                    break
                await self._ask_all("/update_weights", {"update_info": {"path": str(path)}})
            finally:
                path.unlink(missing_ok=True)
        await self._ask_all("/finish_weight_update", {})

    async def _ask_all(self, path: str, body: object = None) -> None:
        await self._everywhere(lambda replica: replica.ask(path, body))

    async def _everywhere(self, work: Callable[[Replica], Awaitable[object]]) -> None:
        """Waits for every replica, also when one fails."""
        for result in await asyncio.gather(*map(work, self.replicas), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result


def _copy_adapter(source: Path, folder: Path) -> None:
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        shutil.copy(source / name, folder)
