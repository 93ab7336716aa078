import runpy
import sys
from pathlib import Path

import pytest
from support.toolbox import ALGORITHMS

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Runs one, and gives its held-out scores before and after."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        result = runpy.run_path(str(EXAMPLES / f"{name}.py"))["result"]
        assert (result.model_path / "adapter_model.safetensors").is_file()
        return result.scores["start"], result.scores[f"step {result.steps}"]

    return run


@pytest.mark.parametrize("name", ALGORITHMS)
def test_it_runs_on_a_tiny_model(example, model, name):
    before, after = example(name, model)
    if name in ("grpo", "ppo"):  # a random model never earns these rewards
        assert before["graded"] == after["graded"] == 24
    else:
        assert before["loss"] != after["loss"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "measure", "gain"),
    [
        ("sft", "loss", -1),
        ("dpo", "loss", -0.4),
        ("reward", "accuracy", 0.3),
        ("ppo", "score", 0.3),
        ("grpo", "score", 0.3),
    ],
)
def test_smollm2_learns_its_held_out_task(example, name, measure, gain):
    before, after = example(name)
    assert (after[measure] - before[measure]) / gain > 1
