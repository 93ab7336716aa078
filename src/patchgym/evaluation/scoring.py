"""The one way to score a model, during training, in `eval` and in `evaluate`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from patchgym.evaluation.summary import score_episodes
from patchgym.learner.terms import Outputs, Term
from patchgym.records import Outcome, Task, derive_seed
from patchgym.rollout.actors import Job
from patchgym.runs.writer import headline_of


def jobs_of(task: Task, name: str, samples: Iterable[int], seed: int) -> list[Job]:
    """A task has the same seeds in every evaluation, so that luck explains less of a difference."""
    return [Job(task, f"{name}.{at}", at, derive_seed(seed, task.id, at)) for at in samples]


def score_outcomes(outcomes: Iterable[Outcome]) -> dict[str, Any]:
    return score_episodes([headline_of(outcome) for outcome in outcomes])


def score_terms(terms: Sequence[Term], outputs: Iterable[Outputs]) -> dict[str, float]:
    """Their loss and metrics. `outputs` are those of all their rows, in order."""
    rest, totals = iter(outputs), Counter[str]()
    for term in terms:
        loss, metrics = term.loss([next(rest) for _ in term.rows])
        totals.update({name: float(value) for name, value in {"loss": loss, **metrics}.items()})
    return dict(totals)
