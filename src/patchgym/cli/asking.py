"""`--model`, for the commands that have a model write bugs or bug reports."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from patchgym.errors import BudgetSpent, InputError
from patchgym.overrides import apply_overrides
from patchgym.settings import plain_key

if TYPE_CHECKING:
    from patchgym.evaluation.settings import BaselineSettings
    from patchgym.tasks.asking import Ask

ModelFlag = Annotated[
    str | None, typer.Option(help="A hub id, a model or run folder, or an OpenAI-compatible URL.")
]
_KEYS = ("model", "served_name", "sampler", "sampling", "chat", "budgets")


def model_settings(
    model: str | None, overrides: Iterable[str] | None
) -> tuple["BaselineSettings | None", list[str]]:
    """The model's settings, as `eval` has them, and the `--set`s that are about other things."""
    own: list[str] = []
    others: list[str] = []
    for override in overrides or ():
        key = plain_key(override.partition("=")[0].partition(".")[0].strip())
        (own if key in _KEYS else others).append(override)
    if model is None:
        if own:
            raise InputError(f"--set {own[0]} is about a model; name one with --model")
        return None, others
    from patchgym.evaluation.settings import BaselineSettings
    from patchgym.evaluation.subjects import check_model

    table = apply_overrides(apply_overrides({}, own), {"model.name": model})
    settings = BaselineSettings.check(table, "--model")
    check_model(settings)
    return settings, others


@asynccontextmanager
async def open_model(
    settings: "BaselineSettings | None",
) -> AsyncIterator[tuple["Ask | None", dict[str, Any]]]:
    """What asks the model, and the facts about it that may not change in a resume."""
    if settings is None:
        yield None, {"the model": None}
        return
    from patchgym.chat.messages import user
    from patchgym.evaluation.subjects import open_subject
    from patchgym.records import Task
    from patchgym.rollout.actors import Job

    async with open_subject(settings) as (actor, identity):

        async def ask(prompt: str, /, *, seed: int) -> str:
            job = Job(Task(id="ask", kind="prompt"), f"ask.{seed}", 0, seed)
            try:
                async with actor.model(job, settings.budgets) as model:
                    reply = await model.chat([user(prompt)])
            except BudgetSpent:
                return ""
            return reply.text if reply.finish == "stop" else ""

        drawing = settings.model_dump(mode="json", include={"sampling", "chat", "budgets"})
        yield ask, {"the model": identity, **drawing}
