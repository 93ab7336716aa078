"""Real processes under FSDP2 do what one process does."""

import signal

import pytest
import torch
from support.plain import assert_same_tensors, make_learner
from support.ranked import (
    ROWS,
    exercise,
    exercise_all,
    launch,
    lose_a_rank,
    model_of,
    save_during_a_publication,
)
from support.tiny_models import FAMILIES

from patchgym.errors import InputError
from patchgym.learner.learner import Learner
from patchgym.learner.settings import LearnerSettings

EVERY = [(family, lora) for family in FAMILIES for lora in (True, False)]


def alone(model):
    return Learner(model, LearnerSettings(), seed=0, head="both")


@pytest.mark.parametrize(
    ("replicate", "shard", "cases"),
    [
        pytest.param(1, 2, [("llama", False), ("qwen3_5_multimodal", True)], id="2, two models"),
        pytest.param(1, 2, EVERY, id="2", marks=pytest.mark.full),
        pytest.param(2, 2, EVERY, id="2x2", marks=pytest.mark.full),
        pytest.param(1, 3, [("qwen3_moe", False)], id="3, uneven", marks=pytest.mark.full),
    ],
)
def test_any_mesh_gives_the_same_update(saved, tmp_path, replicate, shard, cases):
    models = [model_of(saved(family), lora) for family, lora in cases]
    singles = [exercise(alone(model), tmp_path / f"one{n}") for n, model in enumerate(models)]
    jobs = [
        (m, tmp_path / f"many{n}", tmp_path / f"one{n}/checkpoint") for n, m in enumerate(models)
    ]
    reports, statuses = launch(tmp_path / "job", replicate * shard, exercise_all, jobs, replicate)
    assert set(statuses) == {0}, reports

    for (model, folder, _), one, many in zip(jobs, singles, reports, strict=True):
        assert many["first_digest"] == one["first_digest"] != one["digest"]
        for step, expected in zip(many["metrics"], one["metrics"], strict=True):
            assert step | {"tokens": 0} == pytest.approx(expected | {"tokens": 0}, 1e-3, 1e-5)
        assert_same_tensors(many["weights"], one["weights"], 1e-3)
        for scores in ("scores", "reference", "resumed_scores"):
            torch.testing.assert_close(many[scores], one[scores], atol=1e-3, rtol=0)

        # Each side goes on from the other's checkpoint.
        assert many["resumed_digest"] == one["digest"]
        resumed = alone(model)
        resumed.load(folder / "checkpoint")
        assert resumed.digest() == many["digest"]
        exported = make_learner(folder / "model", head="both").score(ROWS)
        torch.testing.assert_close(exported, many["scores"], atol=1e-4, rtol=0)

        # Loading is in place: no parameter is replaced, and no second copy of it is left.
        assert many["storage_after"] == many["storage_before"]
        for rank in many["storage_after"]:
            assert rank["optimised"] and rank["leaves"]
            assert rank["share"] < 1 / shard + 0.1


@pytest.mark.full
def test_sharded_runs_resume_bit_for_bit_in_any_precision_and_from_an_adapter(saved, tmp_path):
    exercise(alone(model_of(saved("qwen3"), True)), tmp_path / "start")
    models = [
        model_of(tmp_path / "start/model", lora, dtype=dtype, gradient_checkpointing=True)
        for lora in (True, False)
        for dtype in ("float32", "bfloat16", "float16")
    ]
    jobs = [(model, tmp_path / f"many{n}") for n, model in enumerate(models)]
    reports, statuses = launch(tmp_path / "job", 2, exercise_all, jobs, 1)
    assert statuses == [0, 0], reports
    for n, (model, many) in enumerate(zip(models, reports, strict=True)):
        assert many["resumed_next_digest"] == many["next_digest"] != many["digest"]
        one = exercise(alone(model), tmp_path / f"one{n}")
        norms = [report["metrics"][0]["grad_norm"] for report in (one, many)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-4 if model.dtype == "float32" else 0.05)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kill", "cause"),
    [(True, "rank 2 died"), (False, "rank 2 failed: ValueError: the loss is broken")],
)
def test_a_lost_rank_ends_the_run_with_its_cause(saved, tmp_path, kill, cause):
    error, statuses = launch(tmp_path, 3, lose_a_rank, model_of(saved(), True), 2, kill)
    assert cause in str(error)
    assert statuses == [3, 3, -signal.SIGKILL if kill else 3]


@pytest.mark.full
def test_no_rank_outlives_rank_0(saved, tmp_path):
    _, statuses = launch(tmp_path, 2, lose_a_rank, model_of(saved(), True), 0, True)
    assert statuses == [-signal.SIGKILL, 3]


@pytest.mark.full
def test_a_stop_in_the_middle_of_a_publication_still_saves(saved, tmp_path):
    model = model_of(saved(), False)
    found = launch(tmp_path, 2, save_during_a_publication, model, tmp_path / "checkpoint")
    assert found == ((True, "the learner was closed"), [0, 0])


def test_a_mesh_must_match_the_ranks(saved):
    with pytest.raises(InputError, match="2 x 2 needs 4 ranks, but there are 1"):
        Learner(model_of(saved(), True), LearnerSettings(mesh={"replicate": 2, "shard": 2}), seed=0)
