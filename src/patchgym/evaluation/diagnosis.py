"""Why a run does not learn, and the setting to change: for its own warnings, and for `gate`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from patchgym.evaluation.summary import describe_score, merit
from patchgym.records import Outcome
from patchgym.runs.folder import RunFolder

Scores = Mapping[str, Mapping[str, Any]]
"""Held-out results by stage, in their order."""

NO_HELD_OUT = (
    "no task is held out, so nothing will show whether the model gets better or worse. Make the "
    "tasks with a validation split, or set data.eval_fraction; eval.limit = 0 silences this"
)
_CAUSES = {
    "cheated": "were caught cheating. Read them with `patchgym view`",
    "cut_off": "had a reply cut off at its token limit. Raise sampling.max_tokens, and if need be "
    "budgets.tokens and budgets.context; or set chat.thinking = false",
    "unparsed": "had a reply that the agent could not parse. Teach its format with "
    "warm_start.steps, or choose another agent.name",
    "not_compiled": "left code that does not compile. Set warm_start.steps, or lower "
    "sampling.temperature",
    "out_of_budget": "ran out of budget. Raise the limits in [budgets]",
    "unchanged": "changed nothing. Set warm_start.steps, or choose another agent.name",
}

_MANY_EPISODES = 0.25
_ENOUGH_GROUPS = 8
_LOSS_NOISE = 0.05


class Diagnosis:
    """Reads what a run has logged so far. A live run then adds to `steps` and `warnings`."""

    def __init__(self, run: RunFolder) -> None:
        self._run, algorithm = run, run.algorithm()
        self._compares_episodes = "mixed_groups" in algorithm["gate"]
        self._adapts = run.recipe.get("task_sampler", {}).get("name") == "adaptive"
        self._reads_hints = str(run.recipe.get("agent", {}).get("name")).lower() != "repair"
        self._table = algorithm.get("table", "grpo")
        rows = (row["values"] for row in run.metric_rows() if row["phase"] == "train")
        self.steps: list[Mapping[str, float]] = [each for each in rows if "reply_tokens" in each]
        self.warnings = {event["name"]: event["message"] for event in run.events("warning")}

    def of_steps(self) -> dict[str, str]:
        """By name, what is wrong as of the latest step."""
        found = {"cut_off": self._cut_off(), "flat": self._flat(), "entropy": self._entropy()}
        return {name: message for name, message in found.items() if message}

    def likely_cause(self) -> str:
        """Of a failed gate. It reads the episodes, so it also serves a run without such metrics."""
        steps = self._run.events("step")
        groups = [group for step in steps for group in step.get("groups", ())]
        if not steps:
            return "the run ended before its first step. Go on with --resume"
        if not groups:
            return "no step had anything to learn. Raise optimizer.learning_rate, or check the data"
        rows = (row for row in self._run.episodes() if row["phase"] == "train")
        played = [Outcome.model_validate(row["outcome"]) for row in rows if not row.get("refused")]
        failed = [each for each in played if each.grade and not each.grade.resolved]
        causes = Counter(each.cause for each in failed if each.cause)
        for cause, count in causes.most_common(1):
            if count >= _MANY_EPISODES * len(played):
                return f"{count} of {len(played)} episodes {_CAUSES[cause]}"
        if not failed:
            return f"all {len(played)} episodes passed. {self._remedy(too_easy=True)}"
        if len(failed) == len(played):
            return f"all {len(played)} episodes failed. {self._remedy(too_easy=False)}"
        if not any(any(group["advantages"]) for group in groups):
            return "each task always passed or always failed. Raise sampling.temperature"
        return "the updates were too small to change a weight. Raise optimizer.learning_rate"

    def _remedy(self, *, too_easy: bool) -> str:
        if too_easy:
            other = "a weaker tasks.hint" if self._reads_hints else "fewer agent.tries"
            return f"The tasks are too easy: use harder ones, or {other}"
        other = "a stronger tasks.hint" if self._reads_hints else "set guidance.sft_weight"
        return f"The tasks are too hard: raise warm_start.steps, or {other}"

    def _cut_off(self) -> str | None:
        share = self.steps[-1]["cut_off_share"]
        message = f"{share:.0%} of the step's episodes {_CAUSES['cut_off']}"
        return message if share >= _MANY_EPISODES else None

    def _flat(self) -> str | None:
        recent: list[Mapping[str, float]] = []
        for step in reversed(self.steps):
            recent.append(step)
            if (groups := sum(each["groups"] for each in recent)) >= _ENOUGH_GROUPS:
                break
        flat = groups - sum(each["mixed_groups"] for each in recent)
        is_many = flat >= groups / 2 if groups >= _ENOUGH_GROUPS else flat == groups > 1
        if not (is_many and self._compares_episodes):
            return None
        passed, failed = (_groups_that(kind, recent) for kind in ("passed", "failed"))
        adapt = '. Or set task_sampler.name = "adaptive", which draws the tasks with mixed rewards'
        why = f": {passed} all passed and {failed} all failed. "
        why += self._remedy(too_easy=passed > failed)
        if passed + failed > flat:  # graded rewards vary also where no episode passes
            why = ". Raise sampling.temperature or train.group_size"
        return (
            f"{flat:.0f} of the last {groups:.0f} groups had equal rewards, and so taught nothing"
            f"{why}{'' if self._adapts else adapt}"
        )

    def _entropy(self) -> str | None:
        """Over two steps at each end, as one step's tasks sway it."""
        entropies = [step["entropy"] for step in self.steps]
        first, last = fmean(entropies[:2]), fmean(entropies[-2:])
        if last >= first / 2:
            return None
        bonus = f", or set {self._table}.entropy_bonus" if self._compares_episodes else ""
        return (
            f"entropy has fallen from {first:.2g} to {last:.2g}, so the model is ceasing to "
            f"explore. Lower optimizer.learning_rate{bonus}"
        )


def falling_score(scores: Scores) -> dict[str, str]:
    """A finding, if the latest is below the score before the first step, or well below the best."""
    merits = merits_since_start(scores)
    if len(merits) < 2:
        return {}
    first, *_, last = merits
    best = max(merits, key=merits.__getitem__)
    top, graded = merits[best][0], scores[best].get("graded")
    noise = math.sqrt(top * (1 - top) / graded) if graded else _LOSS_NOISE * abs(top)
    if merits[last] >= merits[first] and merits[last][0] >= top - noise:
        return {}
    return {
        "held_out": f"the held-out result got worse: {_from_to(scores, best, last)}. If that is "
        "more than noise, lower optimizer.learning_rate. With eval.keep_best a run ends on its best"
    }


def movement(scores: Scores) -> str:
    merits = merits_since_start(scores)
    if len(merits) < 2:
        return "not measured, so nothing says that the model is better"
    first, *_, last = merits
    way = "worse" if merits[last] < merits[first] else "improved"
    return (
        f"{'unchanged' if merits[last] == merits[first] else way}: {_from_to(scores, first, last)}."
        " Only `gate BASE_EVAL NEW_EVAL` tells that from noise"
    )


def merits_since_start(scores: Scores) -> dict[str, tuple[float, ...]]:
    """The results that compare: from the last before the first step, which is the warm start's."""
    first = "warm_start" if "warm_start" in scores else "start"
    stages = [stage for stage in scores if stage == first or stage.startswith("step ")]
    return {stage: found for stage in stages if (found := merit(scores[stage]))}


def _from_to(scores: Scores, *stages: str) -> str:
    def told(score: Mapping[str, Any]) -> str:
        return describe_score(score) if "graded" in score else f"loss {score['loss']:.4f}"

    return ", then ".join(f"{told(scores[stage])} at {stage.replace('_', ' ')}" for stage in stages)


def _groups_that(kind: str, steps: Sequence[Mapping[str, float]]) -> int:
    return round(sum(step[f"all_{kind}_share"] * step["groups"] for step in steps))
