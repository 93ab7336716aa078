"""What an evaluation is run with, and on which tasks."""

import logging
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from patchgym.errors import InputError
from patchgym.models.settings import ModelSettings
from patchgym.records import Hint, Split, Task
from patchgym.rollout.setup import EpisodeSettings, SamplerChoice
from patchgym.tasks.selection import Selection, only_for_sft

log = logging.getLogger(__name__)

_any_case = BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)


class BaselineSettings(EpisodeSettings):
    model: ModelSettings = ModelSettings()
    """Its name may also be the URL of an OpenAI-compatible endpoint."""
    sampler: SamplerChoice = SamplerChoice()
    """What draws the tokens."""
    served_name: str | None = None
    """The model to ask an endpoint for. By default, the only one that it lists."""
    trained_in: tuple[str, ...] = ()
    """The runs that trained the model, where its name does not lead to them."""
    samples: int = Field(default=1, ge=1, le=1024)
    """Episodes for each task."""
    attempts: int | None = Field(default=None, ge=1, le=100_000)
    """Play each sample as `fix` does: until a patch passes, or this many have been tested."""
    show_tests: bool = False
    """Give the agent even the tests that a task adds for grading, such as a mined fix's."""
    seed: int = 0
    """The episodes' seeds derive from it. The choice of tasks does not."""
    split: Annotated[Split | Literal["all"] | None, _any_case] = None
    """By default the test split, or all tasks where there is none."""
    hint: Annotated[Hint | None, _any_case] = None
    """By default, each task's own."""
    limit: int | None = Field(default=None, ge=1)
    """The most tasks. They are drawn evenly, and always the same ones."""


def chosen_tasks(tasks: Sequence[Task], settings: BaselineSettings) -> list[Task]:
    splits = [settings.split] if settings.split else ["test", "all"]
    selection = Selection.of(tasks, *splits, hint=settings.hint, show_tests=settings.show_tests)
    chosen = list(selection.evenly(settings.limit))
    if not chosen:
        validated = Selection.of(tasks, "all")
        if tasks and not validated:
            raise only_for_sft("these are unvalidated examples, and nothing can be scored on them")
        present = ", ".join(sorted({task.split for task in validated}))
        remedy = f"choose --split from {present}" if present else "there are none at all"
        raise InputError(f"no task is in the split {splits[-1]!r}; {remedy}")
    if not settings.rewards and any(task.kind == "prompt" for task in chosen):
        raise InputError("""prompts need a reward, such as --set 'rewards=[{name="accuracy"}]'""")
    if settings.attempts and any(task.kind != "repair" for task in chosen):
        raise InputError("--attempts counts patches, so it is for repair tasks; use --samples")
    split = ", ".join(sorted({task.split for task in chosen}))
    log.info("evaluating %d of %d tasks (split: %s)", len(chosen), len(tasks), split)
    return chosen
