"""What release 0.1 stored stays usable. Never write these samples again: add a new format's.

`run` is `recipe.toml` trained from `model`, and `eval` scores `model` on the run's tasks. The
sample of a tasks file is in tasks/samples.
"""

import json
import shutil
from pathlib import Path

import pytest
from support.training import assert_real_update

from patchgym import Outcome, load_recipe, train_recipe
from patchgym.evaluation.gate import gate_pair, gate_run
from patchgym.evaluation.summary import summarise
from patchgym.evaluation.verify import verify
from patchgym.runs.folder import RunFolder
from patchgym.tasks.store import TaskFile
from patchgym.training.export import export_run
from patchgym.viewer.feed import Feed

FORMAT_1 = Path(__file__).parent / "samples" / "format-1"


@pytest.fixture
def unfinished(tmp_path, monkeypatch):
    """The run without its last checkpoint. Its model is in the hub's cache, so it has no path."""
    repository, commit = tmp_path / "models--sample--tiny", "0" * 40
    shutil.copytree(FORMAT_1 / "model", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    shutil.rmtree(run / "checkpoints/000001-step-2")
    return run


@pytest.mark.parametrize(("name", "episodes", "files"), [("run", 6, 11), ("eval", 4, 3)])
def test_a_folder_opens_whole_and_verifies(name, episodes, files):
    folder, found = RunFolder(FORMAT_1 / name), verify(FORMAT_1 / name)
    assert (found.problems, found.files, found.uncommitted) == ([], files, 0)
    assert [task.statement for task in TaskFile(folder.tasks_path)] == ["One.", "Two."]
    outcomes = [Outcome.model_validate(row["outcome"]) for row in folder.episodes()]
    assert [len(outcome.episode.calls) for outcome in outcomes] == [1] * episodes
    assert len(Feed(folder.path).overview()["episodes"]) == episodes


def test_both_are_gated():
    assert all(check.passed for check in gate_run(FORMAT_1 / "run"))
    assert gate_pair(FORMAT_1 / "eval", FORMAT_1 / "eval")["verdict"] == "inconclusive"
    stored = json.loads((FORMAT_1 / "eval/summary.json").read_text())
    assert summarise(RunFolder(FORMAT_1 / "eval").episodes())["reward"] == stored["reward"] > 0


def test_the_run_resumes(unfinished):
    assert train_recipe(load_recipe(FORMAT_1 / "recipe.toml"), unfinished, resume=True).steps == 2
    assert RunFolder(unfinished).events("resumed")[0]["step"] == 1
    assert_real_update(unfinished)
    assert not verify(unfinished).problems


def test_its_checkpoint_is_exported(unfinished, tmp_path):
    assert export_run(unfinished, tmp_path / "adapter")["steps"] == 1
    assert (tmp_path / "adapter/adapter_model.safetensors").is_file()
