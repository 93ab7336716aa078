"""Scores the policy on held-out tasks, as the recipe's `[eval]` table says."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from patchgym.algorithms.base import Policy
from patchgym.chat.template import Chat
from patchgym.config.recipe import Recipe
from patchgym.evaluation.scoring import jobs_of, score_terms
from patchgym.learner.learner import Learner
from patchgym.records import Outcome, Task
from patchgym.rollout.actors import SamplerActor
from patchgym.rollout.runner import Runner
from patchgym.training.batches import example_of
from patchgym.training.display import episode_bar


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
        outcomes = await runner.run(jobs, actor, on_outcome=progress)
    return [(job.task, outcome) for job, outcome in zip(jobs, outcomes, strict=True)]


def measure(
    tasks: Sequence[Task], recipe: Recipe, learner: Learner, chat: Chat
) -> dict[str, float]:
    """For rows of data: the algorithm's own loss and metrics, without a gradient."""
    algorithm = recipe.build_algorithm()
    examples = [example_of(task, algorithm.takes, chat, recipe.data.max_length) for task in tasks]
    terms = algorithm.terms(examples, Policy(learner.score, partial(learner.score, reference=True)))
    return score_terms(terms, learner.score([row for term in terms for row in term.rows]))
