"""What is evaluated: a model that we load, or an endpoint that somebody serves."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx

from patchgym import plugins
from patchgym.errors import InputError, PatchgymError, describe
from patchgym.evaluation.lineage import model_fingerprint
from patchgym.evaluation.settings import BaselineSettings
from patchgym.models.locating import locate_model
from patchgym.rollout.actors import Actor, EndpointActor, NoActor
from patchgym.rollout.setup import needs_model, open_actor
from patchgym.runs.folder import RunFolder
from patchgym.sampling.vllm.settings import without_learner

NO_MODEL = "none"
API_KEY = "PATCHGYM_API_KEY"  # not OPENAI_API_KEY, which must not go to just any URL


def check_model(settings: BaselineSettings) -> None:
    """Refuse what is wrong at a glance, before anything slow."""
    for path in settings.trained_in:
        RunFolder(path)
    if not needs_model(settings.agent):
        if settings.model_fields_set & {"model", "served_name", "sampler"}:
            raise InputError(f"the agent {settings.agent.name} uses no model; leave --model out")
    elif "name" not in settings.model.model_fields_set:
        raise InputError(f"the agent {settings.agent.name} needs a model; name one with --model")
    elif endpoint_of(settings.model.name) is None:
        if settings.served_name:
            raise InputError("served_name is for endpoints; remove it, or give a URL as the model")
        plugins.settings_of("sampler", settings.sampler)
        locate_model(settings.model)


@asynccontextmanager
async def open_subject(settings: BaselineSettings) -> AsyncIterator[tuple[Actor, dict[str, str]]]:
    """Its actor, and what a resume tells it from any other by."""
    if not needs_model(settings.agent):
        yield NoActor(), {"served_name": NO_MODEL}
        return
    if url := endpoint_of(settings.model.name):
        key = os.environ.get(API_KEY)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        name = settings.served_name or await _only_model(url, headers)
        yield EndpointActor(url, name, settings.sampling, headers), {"served_name": name}
        return
    from patchgym.models.hardware import apply_hardware  # imports torch

    model = apply_hardware(settings.model, deterministic=False)
    async with open_actor(model, without_learner(settings.sampler), settings) as actor:
        yield actor, {"fingerprint": model_fingerprint(model), "dtype": model.dtype}


def endpoint_of(name: str) -> str | None:
    if not name.lower().startswith(("http://", "https://")):
        return None
    try:
        url = httpx.URL(name)
    except httpx.InvalidURL as error:
        raise InputError(f"the model's URL is wrong: {error}") from None
    if url.userinfo or url.query or not url.host:
        raise InputError(
            "write the endpoint as http://HOST:PORT/v1. The URL is stored with the results, "
            f"so put any key in {API_KEY}"
        )
    return str(url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"))


async def _only_model(url: str, headers: dict[str, str]) -> str:
    try:
        async with httpx.AsyncClient(base_url=url, headers=headers, timeout=60) as client:
            response = await client.get("models")
    except httpx.HTTPError as error:
        raise PatchgymError(f"cannot reach {url}: {describe(error)}. Is it running?") from error
    if response.status_code in (401, 403):
        raise InputError(f"{url} answered {response.status_code}; put its key in {API_KEY}")
    try:
        names = [str(model["id"]) for model in response.json()["data"]]
    except (ValueError, KeyError, TypeError):
        names = []
    if len(names) != 1:
        listed = f"lists {', '.join(names[:10])}" if names else "lists no model"
        raise InputError(f"{url} {listed}; choose with --set served_name=NAME")
    return names[0]
