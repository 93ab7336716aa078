"""What large runs combine: vLLM, Ray, sampling nodes, several ranks and asynchronous steps."""

import os
import subprocess
import sys

import pytest
from support.launching import torchrun, train_on_ray
from support.tiny_models import tiny_model
from support.training import assert_real_update, sandbox_recipe, train_metrics
from support.vllm_server import SIZES, vllm_python

from patchgym import Task
from patchgym.evaluation.gate import gate_run
from patchgym.tasks.store import write_tasks

pytestmark = pytest.mark.full

ASYNC, FULL = {"train.max_staleness": 2}, {"model.lora.enabled": False}
CASES = {
    "vllm on both training nodes": {"cluster": {"nodes": 2}},
    "vllm on a node of its own, two ranks, async": {
        "cluster": {"ranks_per_node": 2, "sampler_nodes": 1}, **ASYNC, **FULL,
    },
    "embedded on two nodes, episode workers, async": {
        "cluster": {"nodes": 2, "episode_workers": 1}, "sampler": {"name": "embedded"}, **ASYNC,
    },
    "vllm under torchrun, async": {"sampler.colocated": False, **ASYNC},
}  # fmt: skip


@pytest.mark.parametrize("changes", CASES.values(), ids=CASES)
def test_the_run_trains_on_what_it_sampled(tmp_path, changes):
    model, tasks = tiny_model(tmp_path / "model", **SIZES), tmp_path / "tasks.jsonl"
    write_tasks(tasks, [Task(id=name) for name in "abcdefgh"])
    vllm = {"name": "vllm", "python": str(vllm_python()), "context": 512}
    common = {"deterministic": False, "train.steps": 4, "sampler": vllm}
    recipe = sandbox_recipe(tmp_path, model, tasks, common | changes)
    if "cluster" in changes:
        result = train_on_ray(recipe)
    else:
        launcher, variables = torchrun(2, tmp_path)
        command = [sys.executable, *launcher, "-m", "patchgym", "train", recipe, "--out", "run"]
        options = {"cwd": tmp_path, "env": os.environ | variables, "timeout": 900}
        result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-4000:]

    assert_real_update(tmp_path / "run")
    steps = train_metrics(tmp_path / "run")
    assert [step["faults"] for step in steps] == [0] * 4
    assert any(step.get("staleness_max") for step in steps) == ("train.max_staleness" in changes)
    assert [check for check in gate_run(tmp_path / "run") if not check.passed] == []
