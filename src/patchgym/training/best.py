"""The best step of a run by its validation score, and whether it is worth going on."""

from patchgym.config.recipe import EvalSettings
from patchgym.evaluation.diagnosis import Scores, merits_since_start


def kept_step(settings: EvalSettings, scores: Scores) -> int | None:
    """The step whose weights are the run's model, unless that is simply the last."""
    stages = _from_the_best(scores) if settings.keep_best else []
    if not stages:
        return None
    return int(stages[0].removeprefix("step ")) if stages[0].startswith("step ") else 0


def is_out_of_patience(settings: EvalSettings, scores: Scores) -> bool:
    return settings.patience is not None and len(_from_the_best(scores)) > settings.patience


def _from_the_best(scores: Scores) -> list[str]:
    """Of equally good stages, the first is the best."""
    merits = merits_since_start(scores)
    stages = list(merits)
    return stages and stages[stages.index(max(stages, key=merits.__getitem__)) :]
