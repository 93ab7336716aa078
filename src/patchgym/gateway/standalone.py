"""The gateway outside a run, for any number of clients and for as long as it is wanted."""

import asyncio
import secrets
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

from pydantic import Field

from patchgym import plugins
from patchgym.chat.template import Chat, ChatSettings
from patchgym.errors import cleaning_up
from patchgym.gateway.server import Gateway, bind
from patchgym.gateway.serving import ServingResponder
from patchgym.models.settings import ModelSettings
from patchgym.plugins import Choice
from patchgym.protocols import Sampler
from patchgym.sampling.settings import SamplingSettings
from patchgym.settings import Settings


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
        from patchgym.models.hardware import apply_hardware, resolve_hardware  # imports torch
        from patchgym.models.loading import load_config, load_tokenizer

        loaded = resolve_hardware(settings.model)
        apply_hardware(loaded, deterministic=False)
        chat = Chat(load_tokenizer(loaded), settings.chat)
        longest = getattr(load_config(loaded), "max_position_embeddings", settings.context)
        sampler: Sampler = plugins.build("sampler", settings.sampler, loaded)
        await stack.enter_async_context(cleaning_up(sampler.close))
        await sampler.start()

        context = min(settings.context, longest)
        responder = ServingResponder(
            sampler, chat, settings.sampling, context=context, seed=settings.seed, log=log
        )
        gateway = await stack.enter_async_context(Gateway(responder, key, settings.model.name))
        port, stop = await gateway.listen(host, port), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        await stop.wait()
