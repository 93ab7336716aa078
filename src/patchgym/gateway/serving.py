"""`serve`: a gateway with no budget, the client's own settings, and tokens as they are drawn."""

import asyncio
import secrets
import signal
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TextIO

from pydantic import BaseModel, Field, ValidationError

from patchgym import plugins
from patchgym.chat.history import History
from patchgym.chat.messages import reply_message
from patchgym.chat.template import Chat, ChatSettings, Prompt
from patchgym.errors import cleaning_up, faults_as
from patchgym.gateway.server import Gateway, bind
from patchgym.gateway.wire import OVERFLOW, Query, Refusal, Show, until_stop
from patchgym.models.settings import ModelSettings
from patchgym.plugins import Choice
from patchgym.protocols import Sampler
from patchgym.records import Reply, Sample, SampleRequest, derive_seed
from patchgym.sampling.settings import SamplingSettings
from patchgym.settings import Settings, explain

CALLS_AT_ONCE = 512  # and as many exchanges are remembered
_GREEDY_BELOW = 1e-5  # a temperature or top_p near 0 would leave no finite logit
# Settings that no sampler has, with the values at which they ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "top_k": (0, -1),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
}


class ServeSettings(Settings):
    model: ModelSettings
    sampler: Choice
    sampling: SamplingSettings = SamplingSettings()
    """For what a request leaves out."""
    chat: ChatSettings = ChatSettings()
    context: int = Field(default=32768, ge=2)
    """The most tokens in one call. The model's own limit holds too."""
    seed: int = Field(default_factory=lambda: secrets.randbits(32))
    """Calls without a seed of their own are seeded from this and their number."""


class _Options(BaseModel):
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = None


class ServingResponder:
    """Keeps no Call, but writes each to `log`."""

    def __init__(self, sampler: Sampler, chat: Chat, settings: ServeSettings, log: TextIO | None):
        self._sampler, self._chat, self._defaults = sampler, chat, settings.sampling
        self._context, self._seed, self._log = settings.context, settings.seed, log
        self._history = History(chat, CALLS_AT_ONCE, settings.context)
        self._slots = asyncio.Semaphore(CALLS_AT_ONCE)
        self._numbers = count()

    def count(self, query: Query) -> int:
        return len(self._history.prompt(query.messages, query.tools).ids)

    async def reply(self, query: Query, show: Show | None) -> Reply:
        options = _options(query)
        async with self._slots:
            prompt = self._history.prompt(query.messages, query.tools)
            if len(prompt.ids) >= self._context:
                raise Refusal("context", OVERFLOW)
            number = next(self._numbers)
            request = self._request(prompt, options, query.max_tokens, number)
            with faults_as("sampler"):
                sample = await self._sample(prompt, request, query.stops, show)
        reply, call = self._history.record(prompt, prompt.call(sample), number)
        if self._log:
            print(call.model_dump_json(), file=self._log, flush=True)
        return reply

    def _request(
        self, prompt: Prompt, options: _Options, max_tokens: int | None, number: int
    ) -> SampleRequest:
        """It names no episode, so calls are spread over the sampler's replicas."""
        temperature = options.temperature
        temperature = self._defaults.temperature if temperature is None else temperature
        top_p = self._defaults.top_p if options.top_p is None else options.top_p
        if min(temperature, top_p) < _GREEDY_BELOW:
            temperature, top_p = 0.0, 1.0
        source = (self._seed, number) if options.seed is None else (options.seed,)
        limit = min(max_tokens or self._defaults.max_tokens, self._context - len(prompt.ids))
        return SampleRequest(
            prompt.ids.whole(), limit, derive_seed(*source), self._chat.stop_ids, temperature, top_p
        )

    async def _sample(
        self, prompt: Prompt, request: SampleRequest, stops: Sequence[str], show: Show | None
    ) -> Sample:
        if not (hasattr(self._sampler, "sample_stream") and (show or stops)):
            return await self._sampler.sample(request)
        held = max(map(len, stops), default=0) - 1  # these characters may begin a stop string
        async with aclosing(self._sampler.sample_stream(request)) as samples:
            async for sample in samples:
                thinking, text = self._chat.parse_settled(prompt, sample.token_ids)
                if until_stop(text, stops)[1]:
                    return self._cut_at_stop(prompt, sample, stops)
                if show:
                    text = text[:-held] if held > 0 else text
                    message = reply_message(text, thinking, ())
                    await show(Reply(message, text, thinking, prompt_tokens=len(prompt.ids)))
        return sample

    def _cut_at_stop(self, prompt: Prompt, sample: Sample, stops: Sequence[str]) -> Sample:
        """How far the sampler has run on is a matter of timing, which must not show."""

        def has_stop(length: int) -> bool:
            _, text = self._chat.parse_settled(prompt, sample.token_ids[:length])
            return until_stop(text, stops)[1] is not None

        end = bisect_left(range(len(sample.token_ids)), True, key=has_stop)
        ids, logprobs = sample.token_ids[:end], sample.logprobs[:end]
        return replace(sample, token_ids=ids, logprobs=logprobs, finish="stop")


def _options(query: Query) -> _Options:
    for name, neutral in _UNSUPPORTED.items():
        if query.options.get(name) not in (None, *neutral):
            raise Refusal(
                "request",
                f"{name} is not supported: sampling here has temperature, top_p and seed only. "
                "Leave it out",
            )
    try:
        return _Options.model_validate(query.options)
    except ValidationError as error:
        raise Refusal("request", f"the request cannot be read: {explain(error)}") from None


async def serve_until_stopped(
    settings: ServeSettings,
    host: str,
    port: int,
    key: str | None,
    calls: Path | None,
    announce: Callable[[str], None],
) -> None:
    """Until SIGINT or SIGTERM. `announce` gets the URL once requests are answered."""
    (await bind(asyncio.Protocol, host, port, key)).close()  # fail now, not after a long load
    plugins.settings_of("sampler", settings.sampler)
    async with AsyncExitStack() as stack:
        log = stack.enter_context(calls.open("a", encoding="utf-8")) if calls else None
        from patchgym.models.hardware import apply_hardware  # imports torch
        from patchgym.models.loading import load_config, load_stop_ids, load_tokenizer

        loaded = apply_hardware(settings.model, deterministic=False)
        chat = Chat(load_tokenizer(loaded), settings.chat, load_stop_ids(loaded))
        longest = getattr(load_config(loaded), "max_position_embeddings", settings.context)
        sampler: Sampler = plugins.build("sampler", settings.sampler, loaded)
        await stack.enter_async_context(cleaning_up(sampler.close))
        await sampler.start()

        settings = settings.model_copy(update={"context": min(settings.context, longest)})
        responder = ServingResponder(sampler, chat, settings, log)
        gateway = await stack.enter_async_context(Gateway(responder, key, settings.model.name))
        port, stop = await gateway.listen(host, port), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        await stop.wait()
