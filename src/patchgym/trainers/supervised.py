"""The loop of SFT, DPO and reward models: a batch, an update, and now and then a score."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

from patchgym.chat.template import Chat
from patchgym.learner.learner import Learner
from patchgym.learner.preference import dpo_terms, reward_terms
from patchgym.learner.sft import sft_terms
from patchgym.learner.terms import Term
from patchgym.records import Task
from patchgym.trainers.examples import rows_of
from patchgym.trainers.recipe import Recipe
from patchgym.trainers.run import Run


class SupervisedTrainer:
    def __init__(self, run: Run, chat: Chat) -> None:
        self.run, self.chat = run, chat
        self.recipe, self.learner = run.recipe, run.learner

    def begin(self) -> None:
        self.learner.begin(self.recipe.optimizer, self.run.steps, dropout=True)
        if self.recipe.needs_reference:
            self.learner.freeze_reference()

    async def train(self) -> None:
        run, order, size = self.run, self.run.order("train"), self.recipe.train.batch_size
        self.evaluate()
        while run.state.step < run.steps:
            await asyncio.sleep(0)  # where a signal stops the run
            began = time.monotonic()
            tasks = order.take(run.state.cursor, size)
            terms = terms_of(tasks, self.recipe, self.learner, self.chat)
            values = self.learner.backward(terms) | self.learner.apply()
            seconds = time.monotonic() - began
            run.state.cursor += size
            run.finish_step(
                values | {"seconds": seconds, "tokens_per_s": values["tokens"] / seconds},
                task_ids=[task.id for task in tasks],
            )
            self.evaluate()
            run.checkpoint_if_due()

    def evaluate(self) -> None:
        stage, tasks = self.run.due_for_evaluation()
        if tasks:
            terms = terms_of(tasks, self.recipe, self.learner, self.chat)
            self.run.record_score(stage, measure(terms, self.learner))


def terms_of(tasks: Sequence[Task], recipe: Recipe, learner: Learner, chat: Chat) -> list[Term]:
    examples = [rows_of(task, recipe.algorithm, chat, recipe.data.max_length) for task in tasks]
    if recipe.algorithm == "sft":
        return sft_terms([row for [rows] in examples for row in rows])
    pairs = [(chosen, rejected) for chosen, rejected in examples]
    if recipe.algorithm == "reward":
        return reward_terms(pairs)
    return dpo_terms(pairs, recipe.dpo.beta, partial(learner.score, reference=True))


def measure(terms: Sequence[Term], learner: Learner) -> dict[str, float]:
    """The terms' loss and metrics, without a gradient."""
    outputs = iter(learner.score([row for term in terms for row in term.rows]))
    totals = Counter[str]()
    for term in terms:
        loss, metrics = term.loss([next(outputs) for _ in term.rows])
        totals.update({name: float(value) for name, value in {"loss": loss, **metrics}.items()})
    return dict(totals)
