import json

import pytest
from support.made_up_runs import add_step, outcome, start
from support.training import prompt_recipe, puppet, repair_recipe, run_cli, train_metrics

from patchgym import load_recipe, train_recipe
from patchgym.evaluation.diagnosis import Diagnosis, falling_score, movement
from patchgym.evaluation.gate import explain_run, gate_run
from patchgym.runs.folder import RunFolder

RIGHT = "- amount -= price\n+ amount += price"
REPLIES = {
    None: RIGHT,
    "cut_off": "Let me think. " * 9,
    "unparsed": "No idea.",
    "not_compiled": "- amount -= price\n+ amount +=",
    "unchanged": "- amount -= price\n+ amount -= price",
}


def told(path):
    return explain_run(path, gate_run(path))


def warned(path):
    return [(event["name"], event["step"]) for event in RunFolder(path).events("warning")]


def test_each_failure_gets_its_cause_and_each_step_their_shares(tmp_path, model):
    replies = {"def total": list(REPLIES.values()), "def discount": ["- return price\n"]}
    changes = {"tasks.hint": "function", "train.group_size": 14, "eval.limit": 0}
    recipe = load_recipe(repair_recipe(tmp_path, model, replies, changes))
    run = RunFolder(train_recipe(recipe, tmp_path / "run").run_path)
    rows = [row for row in run.episodes() if row["task_id"] == "shop.total"]
    said = [row["outcome"]["episode"]["calls"][0]["turn"][-1]["content"] for row in rows]
    assert all(REPLIES[row["cause"]].startswith(text) for row, text in zip(rows, said, strict=True))
    causes = [row["cause"] for row in rows]
    assert set(causes) == set(REPLIES)
    [values] = train_metrics(run.path)
    for cause in ("cut_off", "not_compiled"):
        assert values[f"{cause}_share"] == causes.count(cause) / 28
    assert values["unchanged_share"] == 1 - sum(map(causes.count, (None, "not_compiled"))) / 28
    assert (values["all_failed_share"], values["all_passed_share"]) == (0.5, 0)


def test_a_run_whose_replies_are_all_cut_off_says_so_once_and_gate_repeats_it(tmp_path, model):
    path, out = prompt_recipe(tmp_path, model, puppet({"Say": ["z" * 99]})), tmp_path / "run"
    for steps in (1, 3):
        train_recipe(load_recipe(path, {"train.steps": steps}), out, resume=True)
    assert warned(out) == [("no_held_out", 0), ("cut_off", 1), ("flat", 1)]
    values = train_metrics(out)[0]
    assert (values["entropy"], values["reply_tokens"], values["cut_off_share"]) == (5, 64, 1)
    gate = run_cli("gate", out, "--json")
    cause = json.loads(gate.stdout)["likely_cause"]
    assert gate.returncode == 1 and "24 of 24" in cause and "sampling.max_tokens" in cause


@pytest.mark.parametrize(
    ("groups", "words"),
    [([[1, 1]], "too easy"), ([[0, 0]], "too hard"), ([[0, 0], [1, 1]], "sampling.temperature")],
)
def test_the_gate_tells_flat_groups_apart(tmp_path, groups, words):
    with start(tmp_path) as run:
        add_step(run, 1, groups)
    assert words in told(tmp_path)["likely_cause"]


@pytest.mark.parametrize("agent", ["tool", "repair"])
@pytest.mark.parametrize("reward", [0, 1])
def test_a_hint_is_advised_only_for_an_agent_that_reads_it(tmp_path, agent, reward):
    with start(tmp_path, recipe={"agent": {"name": agent}}) as run:
        add_step(run, 1, [[reward, reward]])
    assert ("tasks.hint" in told(tmp_path)["likely_cause"]) == (agent == "tool")


@pytest.mark.parametrize(
    ("calls", "cause"), [("x...", None), ("xx..", "unparsed"), ("...x", "unparsed")]
)
def test_one_early_slip_among_many_calls_is_not_the_cause(calls, cause):
    failed = outcome("1", "shop.total", 0)
    [call] = failed.episode.calls
    made = tuple(call.model_copy(update={"unparsed": each == "x"}) for each in calls)
    failed = failed.model_copy(
        update={"episode": failed.episode.model_copy(update={"calls": made})}
    )
    assert (failed.cause, failed.causes) == (cause, ["unparsed"])


@pytest.mark.parametrize(("all_failed", "words"), [(0.5, "4 all failed"), (1, "temperature")])
def test_graded_rewards_that_never_pass_are_not_called_too_hard(tmp_path, all_failed, words):
    with start(tmp_path) as run:
        diagnosis = Diagnosis(run)
    step = {"groups": 8, "mixed_groups": 4, "cut_off_share": 0, "entropy": 1}
    diagnosis.steps.append(step | {"all_passed_share": 0, "all_failed_share": all_failed})
    assert words in diagnosis.of_steps()["flat"]


def score(resolved, graded=30):
    rate = resolved / graded
    return {"resolved": resolved, "graded": graded, "faults": 0, "score": rate, "reward": rate}


def test_a_pass_says_that_the_model_got_worse(tmp_path):
    with start(tmp_path) as run:
        run.event("evaluated", stage="start", **score(0))
        run.event("evaluated", stage="warm_start", **score(26))
        add_step(run, 1, [[1, 0]])
        run.event("evaluated", stage="step 1", **score(24))
    result = told(tmp_path)
    assert result["likely_cause"] is None
    assert result["held_out"].startswith("worse: resolved 26/30 (87%) at warm start, then resolved")
    assert movement({"start": score(3)}).startswith("not measured")


@pytest.mark.parametrize(
    ("results", "warns"),
    [
        ([score(10), score(9)], True),
        ([score(10), score(20), score(19)], False),
        ([score(10), score(20), score(15)], True),
        ([{"loss": 3.0}, {"loss": 1.0}, {"loss": 1.01}], False),
        ([{"loss": 3.0}, {"loss": 1.0}, {"loss": 1.2}], True),
    ],
)
def test_a_falling_score(results, warns):
    scores = {f"step {at}" if at else "start": each for at, each in enumerate(results)}
    assert bool(falling_score(scores)) == warns


@pytest.mark.parametrize(
    ("entropies", "mixed", "expected"),
    [([0.17, 0.1, 0.15, 0.12], 5, set()), ([0.17, 0.14, 0.08, 0.05], 4, {"entropy", "flat"})],
)
def test_collapsing_entropy_and_flat_groups(tmp_path, entropies, mixed, expected):
    with start(tmp_path) as run:
        diagnosis = Diagnosis(run)
    step = {"groups": 8, "mixed_groups": mixed, "cut_off_share": 0.1}
    step |= {"all_passed_share": 0.25, "all_failed_share": 0.125}
    diagnosis.steps += [step | {"entropy": entropy} for entropy in entropies]
    assert diagnosis.of_steps().keys() == expected
