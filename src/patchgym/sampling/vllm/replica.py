"""One vLLM server's HTTP interface."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx

from patchgym.errors import FaultError, PatchgymError, describe
from patchgym.records import SampleRequest
from patchgym.sampling.vllm.server import Server

HOW_TO_START = "Start it as docs/sampling.md shows"

_GENERATE = "/inference/v1/generate"
_START_TIMEOUT_S = 3600  # a large model is downloaded, loaded and compiled in this time
_RESET_TRIES, _RESET_WAIT_S = 10, 0.2
_STALE = "it missed a publication, was restarted, or is in use by another run"

Drawn = tuple[tuple[int, ...], tuple[float, ...]]
"""Token ids and their log-probs."""


class Replica:
    def __init__(self, url: str, server: Server | None = None) -> None:
        self.url, self.server = url.rstrip("/").removesuffix("/v1"), server
        self._client = httpx.AsyncClient(
            base_url=self.url,
            timeout=httpx.Timeout(3600, connect=30),
            # vLLM does the queueing. It drops connections when idle and after an error: keep none.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    async def ask(self, path: str, body: object = None, *, method: str = "POST") -> Any:
        async with self._answering(method, path, body) as response:
            await response.aread()
        return response.json() if "json" in response.headers.get("content-type", "") else None

    @asynccontextmanager
    async def _answering(
        self, method: str, path: str, body: object
    ) -> AsyncIterator[httpx.Response]:
        try:
            async with self._client.stream(method, path, json=body) as response:
                if not response.is_success:
                    await response.aread()
                    raise self._refusal(path, response.status_code, response.text)
                yield response
        except httpx.HTTPError as error:
            if self.server:
                self.server.check_alive()
            raise self.fault(f"did not answer {path}: {describe(error)}") from error

    def _refusal(self, path: str, status: int | str, text: str) -> PatchgymError:
        if self.server and "EngineCore encountered" in text:
            return self.server.failure("failed")  # for good, though it has yet to exit
        return self.fault(f"answered {path} with {status}: {text[:1000]}")

    def fault(self, cause: str) -> FaultError:
        return FaultError("sampler", f"vLLM at {self.url} {cause}")

    async def wait_until_up(self) -> None:
        deadline = time.monotonic() + (_START_TIMEOUT_S if self.server else 0)
        while True:
            try:
                return await self.ask("/health", method="GET")
            except FaultError as error:
                if time.monotonic() > deadline:
                    raise PatchgymError(f"{error.cause}. {HOW_TO_START}") from None
            await asyncio.sleep(0.5)

    async def on_workers(self, method: str) -> list[Any]:
        return (await self.ask("/collective_rpc", {"method": method}))["results"]

    async def generate(self, request: SampleRequest, label: str, adapter: str | None) -> Drawn:
        """Once the server has confirmed which weights drew every token."""
        answer = await self.ask(_GENERATE, _generation(request, adapter))
        [choice] = answer["choices"]
        self._confirm(choice, label)
        if adapter not in (None, answer["model"]):
            raise self.fault(f"served {answer['model']}, not {adapter}: {_STALE}")
        return _drawn(choice)

    async def generate_stream(
        self, request: SampleRequest, label: str, adapter: str | None
    ) -> AsyncGenerator[Drawn]:
        """All that is drawn so far, again and again. vLLM names the weights only at the end."""
        body = _generation(request, adapter) | {"stream": True}
        tokens: tuple[int, ...] = ()
        logprobs: tuple[float, ...] = ()
        async with self._answering("POST", _GENERATE, body) as response:
            async for line in response.aiter_lines():
                if not line.startswith("data: {"):
                    continue
                if "error" in (event := json.loads(line.removeprefix("data: "))):
                    raise self._refusal(_GENERATE, "an error", line)
                for choice in event["choices"]:
                    if choice["finish_reason"]:
                        self._confirm(choice, label)
                    new_tokens, new_logprobs = _drawn(choice)
                    tokens, logprobs = tokens + new_tokens, logprobs + new_logprobs
                    yield tokens, logprobs
                    if choice["finish_reason"]:
                        return
        raise self.fault("ended a stream before its call was over")

    def _confirm(self, choice: dict[str, Any], label: str) -> None:
        if choice["finish_reason"] not in ("stop", "length"):
            raise self.fault(f"ended a call with {choice['finish_reason']!r}")
        served = {span["version"] for span in choice["weight_versions"] or ()}
        if served != {label}:
            raise self.fault(f"served the weights {sorted(served)}, not {label}: {_STALE}")

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self.ask("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
        for unmatched in await self.on_workers("patchgym_unmatched"):
            if unmatched:
                raise self.fault(
                    f"has no layer for {len(unmatched)} of the adapter's, such as {unmatched[0]}"
                )

    async def unload_adapters(self, prefix: str, keep: str | None) -> None:
        for model in (await self.ask("/v1/models", method="GET"))["data"]:
            if model["parent"] and model["id"].startswith(prefix) and model["id"] != keep:
                await self.ask("/v1/unload_lora_adapter", {"lora_name": model["id"]})

    async def reset_cache(self) -> None:
        """A refusal has status 200. It may pass: a cancelled call takes a moment to let go."""
        for _ in range(_RESET_TRIES):
            if (await self.ask("/reset_prefix_cache"))["success"]:
                return
            await asyncio.sleep(_RESET_WAIT_S)
        raise self.fault("would not drop its prefix cache; is another client using it?")

    async def close(self) -> None:
        try:
            await self._client.aclose()
        finally:
            if self.server:
                await self.server.stop()


def _generation(request: SampleRequest, adapter: str | None) -> dict[str, Any]:
    parameters = {
        "max_tokens": request.max_tokens,
        "seed": request.seed,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "stop_token_ids": request.stop_ids,
        "ignore_eos": True,  # only `stop_ids` stop
        "logprobs": 0,
        "detokenize": False,
    }
    return {"token_ids": request.prompt_ids, "model": adapter, "sampling_params": parameters}


def _drawn(choice: dict[str, Any]) -> Drawn:
    logprobs = tuple(entry["logprob"] for entry in choice["logprobs"]["content"])
    return tuple(choice["token_ids"]), logprobs
