"""What a resume may change in a run, and what would make it another run."""

import logging
from operator import attrgetter
from typing import Any

from patchgym.config.recipe import Recipe
from patchgym.errors import InputError
from patchgym.runs.folder import RunFolder
from patchgym.runs.keys import Trait, changed_keys, differences, keys_with, within
from patchgym.runs.writer import RunWriter

log = logging.getLogger(__name__)

# A lower rate is the remedy for an overflow. A higher one is another experiment.
_MAY_FALL = ("optimizer.learning_rate", "warm_start.optimizer.learning_rate")


def as_stored(recipe: Recipe, folder: RunFolder) -> Recipe:
    """The recipe, with the run's own hardware where it names none. Refuses an unsafe change."""
    first, last = Recipe.stored_in(folder, first=True), Recipe.stored_in(folder)
    # A GPU is looked for again, as this machine may have none.
    kept = ("dtype", "threads", "device") if last.model.device == "cpu" else ("dtype", "threads")
    chosen = {
        key: getattr(last.model, key)
        for key in kept
        if getattr(recipe.model, key) in ("auto", None)
    }
    recipe = recipe.with_model(**chosen)
    fallen = [key for key in _MAY_FALL if attrgetter(key)(recipe) < attrgetter(key)(first)]
    safe = (*keys_with(Trait.RESUMES), *fallen)
    if changes := differences(_table(first), _table(recipe), ignore=safe):
        raise _changed(folder, "recipe", "; ".join(changes))
    return recipe


def refuse_lost_steps(folder: RunFolder, planned: int, taken: int) -> None:
    """`taken` is the step of the newest checkpoint."""
    ended_later = any(event["steps"] for event in folder.events("finished"))
    if not taken and ended_later and folder.model_path.exists():
        raise InputError(
            f"cannot resume {folder.path}: it has no checkpoint of a step. Name it as the model "
            f"of a new run, or delete {folder.model_path} to start this one again"
        )
    if planned < taken:
        raise InputError(
            f"cannot resume {folder.path}: it has taken {taken} steps, and the recipe ends after "
            f"{planned}. Set train.steps to {taken} or more, or raise train.epochs"
        )


def record_changes(folder: RunWriter, recipe: Recipe, step: int) -> None:
    """Put what differs from the recipe of the steps so far into the evidence, and tell of it."""
    before, now = _table(Recipe.stored_in(folder)), _table(recipe)
    if not (changes := changed_keys(before, now)):
        return
    folder.event("recipe_changed", step=step, changes=changes, recipe=now)
    log.info("after step %d: %s", step, "; ".join(differences(before, now)))
    lengthened = changes.keys() & {"train.steps", "train.epochs"}
    if step and lengthened and recipe.optimizer.schedule != "constant":
        log.warning(
            "the %s schedule is laid over the new length, so the learning rate jumps to where a "
            "run of that length would have it",
            recipe.optimizer.schedule,
        )
    if recipe.has_episodes and any(within(key, keys_with(Trait.LIMIT)) for key in changes):
        log.warning("episodes have other limits from here on, so earlier scores may not compare")


def warn_of_idle_changes(folder: RunFolder, recipe: Recipe) -> None:
    if changes := changed_keys(_table(Recipe.stored_in(folder)), _table(recipe)):
        log.warning(
            "%s: no effect, because %s is finished; raise %s to go on",
            ", ".join(changes),
            folder.path,
            "eval.patience" if recipe.eval.patience else "train.steps or train.epochs",
        )


def refuse_changes(folder: RunFolder, facts: dict[str, Any]) -> None:
    for started in folder.events("started"):
        if started["model_fingerprint"] != facts["model_fingerprint"]:
            raise _changed(folder, "model", f"the files of {facts['model']} are not the same")
        if started["tasks_digest"] != facts["tasks_digest"]:
            digests = started["tasks_digest"][:12], facts["tasks_digest"][:12]
            raise _changed(folder, "task set", "its digest was {} and is now {}".format(*digests))


def refuse_other_environments(folder: RunFolder, digests: dict[str, str]) -> None:
    for started in folder.events("started"):
        for repo, before in started["environments"].items():
            if (now := digests.get(repo)) != before:
                raise InputError(
                    f"cannot resume {folder.path}, because the environment of {repo or 'its tasks'}"
                    f" changed: its digest was {before} and is now {now}. Restore its Python, "
                    "packages or image, or set tasks.allow_changed_environments = true"
                )


def _table(recipe: Recipe) -> dict[str, Any]:
    return recipe.model_dump(mode="json")


def _changed(folder: RunFolder, what: str, difference: str) -> InputError:
    return InputError(
        f"cannot resume {folder.path}, because the {what} changed: {difference}. "
        "Undo the change, or start a new run with another --out"
    )
