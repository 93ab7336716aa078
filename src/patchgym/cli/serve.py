"""`serve`."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

import typer

from patchgym.cli.output import JsonFlag, SetFlag, finish

app = typer.Typer()


@app.command()
def serve(
    model: Annotated[str, typer.Option(help="A hub id, or a model, adapter or run folder.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[
        str, typer.Option(help="Any but a loopback address needs a key.")
    ] = "127.0.0.1",
    api_key: Annotated[
        str | None, typer.Option(envvar="PATCHGYM_API_KEY", help="What clients must send.")
    ] = None,
    calls: Annotated[
        Path | None, typer.Option(help="Append each call, with its token ids, to this file.")
    ] = None,
    overrides: SetFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Serve a model over the OpenAI and Anthropic protocols, until Ctrl-C."""
    from patchgym.gateway.serving import ServeSettings, serve_until_stopped
    from patchgym.overrides import apply_overrides
    from patchgym.sampling.vllm.settings import without_learner

    table = apply_overrides({"model": {"name": model}, "sampler": {"name": "embedded"}}, overrides)
    settings = ServeSettings.check(table, "--set")
    settings = settings.model_copy(update={"sampler": without_learner(settings.sampler)})

    def announce(url: str) -> None:
        finish({"url": url, "model": model}, f"Serving {model} at {url}/v1", as_json=as_json)
        sys.stdout.flush()

    asyncio.run(serve_until_stopped(settings, host, port, api_key or None, calls, announce))
