"""Two verdicts for CI, from verified evidence only: did it really train, and is it better."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from patchgym.errors import InputError
from patchgym.evaluation.diagnosis import Diagnosis, movement
from patchgym.evaluation.statistics import paired
from patchgym.evaluation.summary import Tally, latest, tally
from patchgym.evaluation.verify import verify
from patchgym.runs.folder import LogRecord, RunFolder
from patchgym.runs.keys import Trait, differences, keys_with

MAX_FAULTS = 0.05

Condition = Literal["success", "mixed_groups", "mixed_steps", "advantages"]


class Check(NamedTuple):
    name: str
    passed: bool
    detail: str


def gate_run(path: str | Path) -> list[Check]:
    """Whether a real update happened. All the checks must pass."""
    run = RunFolder(path)
    if run.kind != "train":
        raise InputError(f"{path} is an evaluation; compare two, as `gate BASE_EVAL NEW_EVAL`")
    found = verify(path)
    if found.problems:
        return [Check("evidence verifies", False, str(found.problems[0]))]
    checks = [Check("evidence verifies", True, f"{found.records} records")]
    steps, conditions = run.events("step"), run.algorithm()["gate"]
    groups = [group for step in steps for group in step.get("groups", ())]
    taught = steps
    if "success" in conditions:
        used = {name for group in groups for name in group["episodes"]}
        episodes = [row for row in run.episodes(outcomes=False) if row["id"] in used]
        count = sum(map(_succeeded, episodes))
        checks.append(
            Check("something succeeded", count > 0, f"{count} of {len(episodes)} episodes")
        )
    if "mixed_groups" in conditions:
        mixed = sum(_varied([group]) for group in groups)
        checks.append(_counted("rewards varied", mixed, len(groups), "groups"))
    if "mixed_steps" in conditions:
        taught = [step for step in steps if _varied(step["groups"])]
        checks.append(_counted("rewards varied", len(taught), len(steps), "steps"))
    if "advantages" in conditions:
        taught = [step for step in steps if any(any(g["advantages"]) for g in step["groups"])]
        checks.append(_counted("advantages were non-zero", len(taught), len(steps), "steps"))
    name = "RL changed the policy" if conditions else "training changed the policy"
    return [*checks, _policy_changed(name, steps, taught)]


def explain_run(path: str | Path, checks: Sequence[Check]) -> dict[str, Any]:
    """What its checks do not say: why a run failed them, and whether the model got better."""
    if not checks[0].passed:  # the evidence
        return {"likely_cause": None, "held_out": None, "warnings": []}
    diagnosis, passed = Diagnosis(run := RunFolder(path)), all(check.passed for check in checks)
    kept = next((event.get("model_step") for event in run.events("finished")[-1:]), None)
    scored = (event for event in run.events("evaluated") if kept is None or event["step"] <= kept)
    held_out = movement({event["stage"]: event for event in scored})
    return {
        "likely_cause": None if passed else diagnosis.likely_cause(),
        "held_out": held_out if kept is None else f"the model is that of step {kept}; {held_out}",
        "warnings": list(diagnosis.warnings.values()) if passed else [],
    }


def _counted(name: str, count: int, total: int, unit: str) -> Check:
    return Check(name, count > 0, f"in {count} of {total} {unit}")


def _varied(groups: Sequence[LogRecord]) -> bool:
    return len({reward for group in groups for reward in group["rewards"]} - {None}) > 1


def _succeeded(episode: LogRecord) -> bool:
    if episode["phase"] != "train" or episode.get("refused"):
        return False
    # A reward function, such as a reward model, need not have a top score.
    return episode["reason"] == "resolved" or (
        episode["reason"] == "scored" and episode["reward"] > 0
    )


def _policy_changed(name: str, steps: Sequence[LogRecord], taught: Sequence[LogRecord]) -> Check:
    if not steps:
        return Check(name, False, "the run has no step")
    first, last = steps[0]["policy_digest_before"], steps[-1]["policy_digest"]
    changes = sum(step["policy_digest"] != step["policy_digest_before"] for step in taught)
    detail = f"in {changes} of {len(steps)} steps, from {first[:12]} to {last[:12]}"
    return Check(name, changes > 0 and first != last, detail)


def gate_pair(
    base_path: str | Path, new_path: str | Path, within: int | None = None
) -> dict[str, Any]:
    """Whether the new model is `better`, `worse` or `inconclusive`; or the pair is `refused`.

    With `within`, a task counts as resolved only if that took no more attempts.
    """
    base, new = RunFolder(base_path), RunFolder(new_path)
    for run in (base, new):
        if run.kind != "eval":
            raise InputError(
                f"{run.path} is a training run, not an evaluation; make one with "
                f"`patchgym eval TASKS --model {run.path} --out DIR`"
            )
        if within and within > (run.recipe.get("attempts") or 0):
            raise InputError(
                f"--within {within}: evaluate {run.path} with at least --attempts {within}"
            )
    reasons = [reason for run in (base, new) for reason in _unfit(run)]
    reasons = reasons or list(_unlike(base, new, within))
    if reasons:
        return {"verdict": "refused", "reasons": reasons}
    before, after = (tally(run.episodes(outcomes=False), within) for run in (base, new))
    pairs = [(before[task], after[task]) for task in before if task in after]
    difference = paired(
        [now.score - then.score for then, now in pairs],
        [then.cluster for then, _ in pairs],
        [then.repo for then, _ in pairs],
    )
    repos = sorted({then.repo for then, _ in pairs} - {""})
    started, unsettled = new.events("started")[0], difference.verdict == "inconclusive"
    agents = [run.events("started")[0]["agent"] for run in (base, new)]
    others = differences(base.recipe, new.recipe, ignore=(*keys_with(Trait.COMPARES), "attempts"))
    return {
        "verdict": difference.verdict,
        **_scores(pairs),
        "effect": difference.effect,
        "interval": [difference.low, difference.high],
        "tasks_to_settle": difference.tasks_to_settle if unsettled else 0,
        "clusters": len({then.cluster for then, _ in pairs}),
        "hint": started["hint"],
        "attempts": within or new.recipe.get("attempts"),
        "agents": agents,
        "other_settings": others if agents[0] == agents[1] else [],
        "by_repo": {repo: _scores([p for p in pairs if p[0].repo == repo]) for repo in repos},
        "checked_runs": [run["path"] for run in started["runs"]],
        "unchecked_origins": started["origins"],
    }


def _scores(pairs: Sequence[tuple[Tally, Tally]]) -> Mapping[str, Any]:
    return {
        "tasks": len(pairs),
        "base": fmean(then.score for then, _ in pairs),
        "new": fmean(now.score for _, now in pairs),
    }


def _unfit(run: RunFolder) -> Iterator[str]:
    if problems := verify(run.path).problems:
        yield f"{run.path} does not verify: {problems[0]}"
        return
    events = run.events()
    if not events or events[-1]["kind"] != "finished":
        yield f"{run.path} is unfinished; complete it with `eval --resume`"
        return
    episodes = latest(run.episodes(outcomes=False))
    faults = sum(row["fault"] is not None for row in episodes)
    if faults > MAX_FAULTS * len(episodes):
        yield (
            f"{run.path} has faults in {faults} of {len(episodes)} episodes, over "
            f"{MAX_FAULTS:.0%}; `eval --resume` plays them again"
        )
    started = run.events("started")[0]
    for ancestor in started["runs"]:
        if problem := ancestor["problem"]:
            yield f"{run.path}: its model's run {ancestor['path']} did not verify: {problem}"
    if seen := started["trained_on"]:
        yield (
            f"{run.path}: the model was trained on {len(seen)} of these tasks or their functions, "
            f"such as {seen[0]}; evaluate on a held-out split"
        )


def _unlike(base: RunFolder, new: RunFolder, within: int | None) -> Iterator[str]:
    free = keys_with(Trait.COMPARES)
    if base.recipe.get("attempts") or new.recipe.get("attempts"):
        free += keys_with(Trait.CONTENDS)
    if within:  # the first attempts do not depend on how many may follow
        free += ("attempts",)
    for difference in differences(base.recipe, new.recipe, ignore=free):
        is_agent = difference.startswith(("agent.name ", "attempts "))
        remedy = "; to compare two agents, give both the same --attempts" * is_agent
        yield f"the settings differ: {difference}{remedy}"
    if len({run.events("started")[0]["tasks_digest"] for run in (base, new)}) > 1:
        yield "the tasks differ; evaluate both on one file, with one --split, --limit and --hint"
        return
    before, after = _environments(base), _environments(new)
    for name in sorted(before.keys() & after.keys()):
        if before[name] != after[name]:
            yield f"the environment {name} differs; run both evaluations from the same build"


def _environments(run: RunFolder) -> dict[str, set[str]]:
    digests: dict[str, set[str]] = {}
    for event in run.events("environment"):
        digests.setdefault(event["name"], set()).add(event["digest"])
    return digests
