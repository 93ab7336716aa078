"""From what a runner saw to a grade."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from patchgym.languages.python.inside.ids import PASSES, match, worst
from patchgym.languages.runs import Observation
from patchgym.records import Grade, TestPlan

RewardKind = Literal["binary", "share"]


def required_statuses(plan: TestPlan, seen: Observation) -> dict[str, str]:
    members = _members((*plan.fail_to_pass, *plan.pass_to_pass), seen)
    return {name: worst(seen.statuses[test] for test in tests) for name, tests in members.items()}


def needs_reference(
    plan: TestPlan, seen: Observation, reward: RewardKind, *, skips: bool = False
) -> bool:
    """Whether the grade could depend on what the trusted fix does in the same tests."""
    hopeful = Observation(statuses=seen.statuses, aliases=seen.aliases, findings=seen.findings)
    return (
        judge(plan, seen, reward, hopeful, skips=skips).reward != judge(plan, seen, reward).reward
    )


def without_targets(plan: TestPlan, seen: Observation) -> Observation:
    """The run of a bug, as a reference. It can excuse nothing in the tests that it fails."""
    targets = {test for tests in _members(plan.fail_to_pass, seen).values() for test in tests}
    kept = {test: status for test, status in seen.statuses.items() if test not in targets}
    return replace(seen, statuses=kept)


def judge(
    plan: TestPlan,
    seen: Observation,
    reward: RewardKind,
    reference: Observation | None = None,
    *,
    skips: bool = False,
) -> Grade:
    """Findings and XFAILs are forgiven where the `reference`, the trusted fix's run, has them.

    With `skips`, so is the skip of a test that is no target.
    """
    if plan.runner == "script":
        return _judge_script(seen)
    reference, targets = reference or Observation(), set(plan.fail_to_pass)
    tests, unmet = {}, {}
    for name, members in _members((*plan.fail_to_pass, *plan.pass_to_pass), seen).items():
        results = [(seen.statuses[test], reference.statuses.get(test)) for test in members]
        excused = {"xfailed", "skipped"} if skips and name not in targets else {"xfailed"}
        if any(trusted in PASSES for _, trusted in results):
            # One id for several tests. Logs of pytest hide a skip, and others all but the last.
            hidden = {"skipped"} if "::" in name else {"skipped", "failed", "error"}
            results = [(got, was) for got, was in results if got != was or got not in hidden]
        tests[name] = worst(got for got, _ in results)
        expected = tests[name] == "xfailed" and name in plan.expected_xfail
        met = (got in PASSES or (got == trusted and got in excused) for got, trusted in results)
        if not expected and not (results and all(met)):
            unmet[name] = tests[name]

    def refused(reason: str, detail: str) -> Grade:
        return Grade(reward=0.0, reason=reason, detail=detail, tests=tests)

    if not tests:
        return refused("no_tests", "the task requires no test")
    if seen.timed_out:
        return refused("timed_out", "the tests ran out of time")
    if seen.ended == "crashed":
        return refused("crashed", "the test process ended before the tests did")
    earned = float(not unmet)
    if unmet and reward == "share" and targets.issuperset(unmet):
        earned = 1 - len(unmet) / len(targets)
    if not earned:
        broken = "missing" in unmet.values() and bool(seen.broken or not seen.statuses)
        return refused("tests_failed", _explain(unmet, seen)).model_copy(update={"broken": broken})
    if not seen.canary_failed:
        return refused("tampered", "a test that must fail did not")
    if findings := sorted(seen.findings - reference.findings):
        return refused("tampered", "the patch " + "; ".join(findings[:5]))
    if unmet:
        return Grade(reward=earned, reason="partial", detail=_explain(unmet, seen), tests=tests)
    return Grade(reward=1.0, reason="resolved", tests=tests)


def _members(required: Iterable[str], seen: Observation) -> dict[str, list[str]]:
    return match(required, {test: seen.aliases.get(test, ()) for test in seen.statuses})


def _judge_script(seen: Observation) -> Grade:
    if seen.timed_out:
        return Grade(reward=0.0, reason="timed_out", detail="the test script ran out of time")
    if seen.reward is None:
        return Grade(
            reward=0.0, reason="no_reward", detail=f"the script wrote no reward\n{seen.log}"
        )
    reason = "resolved" if seen.reward >= 1 else "partial" if seen.reward > 0 else "tests_failed"
    return Grade(reward=seen.reward, reason=reason)


def _explain(unmet: dict[str, str], seen: Observation) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in Counter(unmet.values()).items())
    causes = [f"{place}: {text}" for place, text in (seen.broken | seen.failures).items()]
    if not causes and not seen.statuses:  # as when a conftest.py cannot import the project
        causes.append(seen.log.rpartition("\n")[2].removeprefix("E ").strip())
    quiet = ("missing", "skipped", "xfailed")  # these leave no text of their own
    causes += [f"{test}: {status}" for test, status in unmet.items() if status in quiet]
    # The code under test can name a test with half a surrogate pair, which no log takes.
    return "\n".join([counts, *causes[:3]]).encode(errors="replace").decode()
