"""Scores the policy on held-out tasks, as the recipe's `[eval]` table says."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from patchgym.algorithms.base import Policy, Score
from patchgym.chat.template import Chat
from patchgym.config.recipe import Recipe
from patchgym.evaluation.scoring import jobs_of, play_jobs, score_outcomes, score_terms
from patchgym.learner.learner import Learner
from patchgym.records import Outcome, Task
from patchgym.rollout.actors import SamplerActor
from patchgym.rollout.runner import Runner
from patchgym.training.batches import example_of
from patchgym.training.display import episode_bar
from patchgym.training.teacher import teacher_kl


async def play(
    tasks: Sequence[Task], recipe: Recipe, runner: Runner, actor: SamplerActor
) -> list[tuple[Task, Outcome]]:
    changes = recipe.eval.model_dump(include={"temperature", "top_p"}, exclude_none=True)
    actor = replace(actor, sampling=actor.sampling.model_copy(update=changes))
    jobs = [
        job
        for number, task in enumerate(tasks)
        for job in jobs_of(task, f"eval-{number:05d}", range(recipe.eval.samples), recipe.seed)
    ]
    with episode_bar("held out", len(jobs)) as progress:
        outcomes = await play_jobs(runner, actor, jobs, recipe.eval.attempts, progress)
    return [(job.task, outcome) for job, outcome in zip(jobs, outcomes, strict=True)]


def score(
    played: Sequence[tuple[Task, Outcome]], recipe: Recipe, teacher: Score | None
) -> dict[str, Any]:
    outcomes = [outcome for _, outcome in played]
    calls = [call for each in outcomes if each.grade for call in each.episode.calls]
    if not (teacher and calls):
        return score_outcomes(outcomes)
    kl = teacher_kl(teacher, calls)
    if recipe.has_tasks_file or any(own.rewards for own in recipe.parts):
        return score_outcomes(outcomes) | {"teacher_kl": kl}
    return {"loss": kl}  # nothing else says what a good answer is


def measure(
    tasks: Sequence[Task], recipe: Recipe, learner: Learner, chat: Chat
) -> dict[str, float]:
    """For rows of data: the algorithm's own loss and metrics, without a gradient."""
    algorithm = recipe.build_algorithm()
    examples = [
        example_of(task, algorithm.takes, chat, recipe.max_length_of(task)) for task in tasks
    ]
    terms = algorithm.terms(examples, Policy(learner.score, partial(learner.score, reference=True)))
    return score_terms(terms, learner.score([row for term in terms for row in term.rows]))
