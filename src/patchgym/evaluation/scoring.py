"""The one way to score a model, during training, in `eval` and in `evaluate`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from patchgym.agents.attempts import UNTESTED, Attempts
from patchgym.concurrency import map_bounded
from patchgym.evaluation.summary import score_episodes
from patchgym.learner.terms import Outputs, Term
from patchgym.records import Call, Outcome, Task, Try, derive_seed
from patchgym.rollout.actors import Actor, Job
from patchgym.rollout.runner import OnOutcome, Runner
from patchgym.runs.writer import headline_of

_MOST_IDLE = 4  # episodes in a row that bring nothing new to test


def jobs_of(task: Task, name: str, samples: Iterable[int], seed: int) -> list[Job]:
    """A task has the same seeds in every evaluation, so that luck explains less of a difference."""
    return [Job(task, f"{name}.{at}", at, derive_seed(seed, task.id, at)) for at in samples]


async def play_jobs(
    runner: Runner, actor: Actor, jobs: Sequence[Job], attempts: int | None, on_outcome: OnOutcome
) -> list[Outcome]:
    """One episode for each job or, with `attempts`, as many as those last for."""
    if attempts is None:
        return await runner.run(jobs, actor, on_outcome=on_outcome)

    async def play(job: Job) -> Outcome:
        outcome = await play_attempts(runner, actor, job, Attempts(attempts))
        on_outcome(job, outcome)
        return outcome

    return await map_bounded(play, jobs, runner.width)


async def play_attempts(runner: Runner, actor: Actor, job: Job, attempts: Attempts) -> Outcome:
    """Episode after episode, until one resolves the task or the attempts are spent, as one."""
    played: list[Outcome] = []
    idle = 0
    while attempts.left > 0 and idle < _MOST_IDLE:
        seed, left = derive_seed(job.seed, len(played)) if played else job.seed, attempts.left
        [outcome] = await runner.run([replace(job, seed=seed, attempts=attempts)], actor)
        played.append(outcome)
        attempts.end()
        idle = 0 if attempts.left < left else idle + 1
        if outcome.grade is None or outcome.grade.resolved or (idle and not outcome.episode.calls):
            break
    calls: list[Call] = []
    tries: list[Try] = []
    seconds: dict[str, float] = defaultdict(float)
    for outcome in played:
        start = len(calls)
        for call in outcome.episode.calls:
            moved = None if call.continues is None else start + call.continues
            calls.append(call.model_copy(update={"continues": moved}))
        for tried in outcome.episode.tries or _as_tries(outcome):
            moved = None if tried.call is None else start + tried.call
            tries.append(tried.model_copy(update={"call": moved}))
        for phase, spent in outcome.seconds.items():
            seconds[phase] += spent
    told = [each for each in played if each.grade is None or each.grade.reason not in UNTESTED]
    final = (told or played)[-1]
    episode = final.episode.model_copy(update={"calls": tuple(calls), "tries": tuple(tries)})
    return final.model_copy(
        update={
            "episode": episode,
            "retried": tuple(fault for each in played for fault in each.retried),
            "seconds": dict(seconds),
            "attempts": len(attempts.tested),
        }
    )


def _as_tries(outcome: Outcome) -> list[Try]:
    """An agent that tests nothing itself has one try an episode, which the grader tests."""
    grade, calls = outcome.grade, outcome.episode.calls
    if not (grade and outcome.submission and calls):
        return []
    tried = Try(
        call=len(calls) - 1,
        patch=outcome.submission.patch,
        passed=None if grade.reason in UNTESTED else grade.resolved,
        report=grade.detail or grade.reason,
    )
    return [tried]


def score_outcomes(outcomes: Iterable[Outcome]) -> dict[str, Any]:
    return score_episodes([headline_of(outcome) for outcome in outcomes])


def score_terms(terms: Sequence[Term], outputs: Iterable[Outputs]) -> dict[str, float]:
    """Their loss and metrics. `outputs` are those of all their rows, in order."""
    rest, totals = iter(outputs), Counter[str]()
    for term in terms:
        loss, metrics = term.loss([next(rest) for _ in term.rows])
        totals.update({name: float(value) for name, value in {"loss": loss, **metrics}.items()})
    return dict(totals)
