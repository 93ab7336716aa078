import logging
import sys

import pytest
from support.made_up_runs import start
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from patchgym.errors import InputError
from patchgym.runs import sinks
from patchgym.runs.sinks import LoggingSettings, Sinks
from patchgym.runs.writer import RunWriter


def log_steps(run, steps, value, **settings):
    opened = Sinks(LoggingSettings(**settings), run, {"seed": 7, "note": "recipe-was-sent"})
    for step in steps:
        for phase, values in (("train", {"reward": value, "gap": None}), ("eval", {"score": 0.25})):
            run.metrics(step, phase, values)
            opened.log(step, phase, values)
    opened.close()


def drawn(run, tag):
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    return [(event.step, event.value) for event in board.Scalars(tag)]


def test_tensorboard_gets_every_nth_step_and_every_evaluation(tmp_path):
    with start(tmp_path) as run:
        log_steps(run, range(1, 6), 0.5, every=2)
    assert drawn(run, "train/reward") == [(2, 0.5), (4, 0.5)]
    assert len(drawn(run, "eval/score")) == 5


def test_tensorboard_forgets_the_steps_that_a_resume_took_back(tmp_path):
    with start(tmp_path) as run:
        log_steps(run, [1], 0.5)
        commit = run.commit()
        log_steps(run, [2, 3], 0.5)
    with RunWriter(tmp_path) as run:
        run.rewind(commit)
        log_steps(run, [2], 1.0)
    assert drawn(run, "train/reward") == [(1, 0.5), (2, 1.0)]


def test_tensorboard_can_be_turned_off(tmp_path):
    with start(tmp_path) as run:
        log_steps(run, [1], 0.5, tensorboard=False)
    assert not (tmp_path / "tensorboard").exists()


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_failing_sink_warns_once_and_ends_nothing(tmp_path, monkeypatch, caplog, method):
    def fail(*arguments):
        raise OSError("disk on fire")

    monkeypatch.setattr(sinks._TensorBoard, method, fail)
    monkeypatch.setattr(logging.getLogger("patchgym"), "propagate", True)
    with start(tmp_path) as run:
        log_steps(run, [1, 2], 0.5)
    assert ["disk on fire" in message for message in caplog.messages] == [True]


def test_a_missing_wandb_is_told_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with start(tmp_path) as run, pytest.raises(InputError, match=r"\.\[wandb\]"):
        log_steps(run, [1], 0.5, wandb=True)


def test_the_real_wandb_client_gets_recipe_and_metrics_and_no_model(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    wandb = pytest.importorskip("wandb")
    with start(tmp_path / "run") as run:
        run.model_path.mkdir()
        (run.model_path / "adapter_model.safetensors").write_text("weights")
        try:
            log_steps(run, [1, 2], 0.8125, wandb=True, wandb_project="my-project")
        finally:
            wandb.teardown()
    [record] = run.path.glob("wandb/offline-run-*/*.wandb")
    sent = record.read_bytes()
    for expected in (b"my-project", b"recipe-was-sent", b"train/reward", b"0.8125", b"eval/score"):
        assert expected in sent
    assert b"safetensors" not in sent
    assert not list(run.path.glob("wandb/**/*.safetensors"))
