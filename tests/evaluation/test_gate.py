import json

import pytest
from support.made_up_runs import add_step, evaluation, start, training_run
from support.training import run_cli

from patchgym.errors import InputError
from patchgym.evaluation.gate import gate_pair, gate_run
from patchgym.records import Task
from patchgym.runs.folder import RunFolder
from patchgym.tasks.store import TaskFile, write_tasks

WEAK = [[1, 0], [0, 0]] * 30
STRONG = [[1, 1], [1, 0], [1, 0], [0, 1]] * 15


def failed(path):
    return [check.name for check in gate_run(path) if not check.passed]


@pytest.mark.parametrize(
    ("groups", "digests", "failures"),
    [
        ([[1, 0, None]], None, []),
        ([[1, 0]], ("warm", "warm"), ["RL changed the policy"]),
        ([[0.5, 0]], None, ["something succeeded"]),
        (
            [[1, 1], [0, 0], [1, None]],
            None,  # as weight decay would
            ["rewards varied", "advantages were non-zero", "RL changed the policy"],
        ),
    ],
)
def test_a_run_passes_only_on_a_real_update_by_rl(tmp_path, groups, digests, failures):
    with start(tmp_path) as run:
        run.event("warm_started", policy_digest="warm")
        add_step(run, 1, groups, digests=digests or ("warm", "trained"))
    assert failed(tmp_path) == failures


@pytest.mark.parametrize("other", [0, 1])
def test_ppo_needs_rewards_that_vary_in_a_step_and_not_in_a_group(tmp_path, other):
    with start(tmp_path, "ppo") as run:
        add_step(run, 1, [[1], [other]])
    assert failed(tmp_path) == (["rewards varied", "RL changed the policy"] if other else [])


def test_steps_that_a_resume_took_back_do_not_count(tmp_path):
    with start(tmp_path) as run:
        commit = run.commit()
        add_step(run, 1, [[1, 0]])
        assert not failed(tmp_path)
        run.rewind(commit)
    assert len(failed(tmp_path)) == 4


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "reward"])
@pytest.mark.parametrize("after", ["digest-0", "digest-1"])
def test_a_supervised_run_needs_a_changed_policy(tmp_path, algorithm, after):
    with start(tmp_path, algorithm) as run:
        run.event("step", step=1, policy_digest_before="digest-0", policy_digest=after)
    assert bool(failed(tmp_path)) == (after == "digest-0")


def test_a_run_with_broken_evidence_fails(tmp_path):
    (training_run(tmp_path) / "metrics.jsonl").write_text("")
    assert failed(tmp_path) == ["evidence verifies"]


def test_the_three_verdicts_and_their_statuses(tmp_path):
    weak, strong = evaluation(tmp_path / "weak", WEAK), evaluation(tmp_path / "strong", STRONG)
    better = run_cli("gate", weak, strong, "--json")
    result = json.loads(better.stdout)
    assert (better.returncode, result["verdict"], result["effect"]) == (0, "better", 0.375)
    assert result["interval"][0] < 0.375 < result["interval"][1]
    assert gate_pair(strong, weak)["verdict"] == "worse"
    same = run_cli("gate", weak, weak)
    assert same.returncode == 1
    assert same.stdout.endswith("tasks would settle it\nverdict: inconclusive\n")


def test_within_compares_the_first_attempts_of_any_budgets(tmp_path):
    def resolved_at(attempt, budget):
        options = {"recipe": {"attempts": budget}, "attempts": attempt}
        return evaluation(tmp_path / f"{attempt}-of-{budget}", [[1]] * 40, **options)

    slow, quick = resolved_at(3, 4), resolved_at(1, 16)
    verdicts = [gate_pair(slow, quick, within)["verdict"] for within in (2, 3, None)]
    assert verdicts == ["better", "inconclusive", "refused"]
    with pytest.raises(InputError, match="at least --attempts 5"):
        gate_pair(slow, quick, 5)


def test_many_bugs_of_one_function_are_one_piece_of_evidence(tmp_path):
    base, new = [[0]] * 120, [[1]] * 20 + [[0]] * 100
    verdicts = [
        gate_pair(
            evaluation(tmp_path / f"base{size}", base, per_cluster=size),
            evaluation(tmp_path / f"new{size}", new, per_cluster=size),
        )["verdict"]
        for size in (1, 10)
    ]
    assert verdicts == ["better", "inconclusive"]


def test_a_fault_is_no_failure(tmp_path):
    base = evaluation(tmp_path / "base", [[None, None], [1, None], *[[1, 1]] * 38])
    result = gate_pair(base, evaluation(tmp_path / "new", [[1, 1]] * 40))
    assert (result["effect"], result["tasks"]) == (0, 39)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"recipe": {"samples": 2, "budgets": {"calls": 9}}}, "budgets.calls was"),
        ({"environment": "built-again"}, "environment shop differs"),
        ({"finished": False}, "unfinished"),
        ({"trained_on": ["task3"]}, "trained on 1 of these tasks"),
        ({"runs": [{"path": "run", "problem": "cut"}]}, "did not verify"),
        ({"rewards": [[1, None]] * 7 + STRONG[7:]}, "faults in 7 of 120"),
    ],
)
def test_the_gate_fails_closed(tmp_path, change, words):
    sound = evaluation(tmp_path / "sound", WEAK)
    unfit = evaluation(tmp_path / "unfit", **{"rewards": STRONG, **change})
    for result in (gate_pair(sound, unfit), gate_pair(unfit, sound)):
        assert result["verdict"] == "refused"
        assert words in result["reasons"][0]


def test_other_tasks_and_edited_evidence_are_refused(tmp_path):
    base, new = evaluation(tmp_path / "base", WEAK), tmp_path / "new"
    write_tasks(new / "tasks.jsonl", [Task(id="other")])
    evaluation(new, STRONG, tasks_digest=TaskFile(new / "tasks.jsonl").digest)
    assert "the tasks differ" in gate_pair(base, new)["reasons"][0]
    log = RunFolder(base).log_path("episodes")
    log.write_text(log.read_text().replace('"resolved"', '"tests_failed"'))
    assert "episodes.jsonl, record 1: edited" in gate_pair(base, new)["reasons"][0]


def test_the_wrong_kind_of_folder_is_told_what_to_do(tmp_path):
    trained, scored = training_run(tmp_path / "run"), evaluation(tmp_path / "eval", WEAK)
    with pytest.raises(InputError, match="compare two"):
        gate_run(scored)
    with pytest.raises(InputError, match="patchgym eval"):
        gate_pair(scored, trained)
