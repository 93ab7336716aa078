"""`patchgym train` on SmolLM2, through a real vLLM that the run starts. Minutes for each case."""

import os
import subprocess
import sys

import pytest
from support.launching import torchrun
from support.training import assert_real_update, prompt_recipe, train_metrics
from support.vllm_server import vllm_python

from patchgym.runs.folder import RunFolder

pytestmark = pytest.mark.full


@pytest.mark.parametrize(
    ("lora", "ranks", "learning_rate"), [(True, 1, 1e-3), (False, 2, 2e-5)], ids=["lora", "full"]
)
def test_three_steps_of_smollm2(tmp_path, lora, ranks, learning_rate):
    changes = {
        "deterministic": False,
        "model.lora.enabled": lora,
        "optimizer.learning_rate": learning_rate,
        "sampler.name": "vllm",
        "sampler.python": str(vllm_python()),
        "sampler.context": 256,
        "sampler.folder": str(tmp_path),
    }
    recipe, run = (
        prompt_recipe(tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct", changes),
        tmp_path / "run",
    )
    launcher, variables = torchrun(ranks, tmp_path) if ranks > 1 else ([], {})
    subprocess.run(
        [sys.executable, *launcher, "-m", "patchgym", "train", recipe, "--out", run],
        env=os.environ | variables,
        check=True,
        timeout=3600,
    )

    assert_real_update(run)
    steps = RunFolder(run).events("step")
    assert [step["updated"] for step in steps] == [True] * 3
    versions = {
        call["policy_version"]
        for row in RunFolder(run).episodes()
        for call in row["outcome"]["episode"]["calls"]
    }
    assert versions >= {0, 1, 2}
    gaps = [values["logprob_gap"] for values in train_metrics(run)]
    print("mean log-prob gaps:", gaps)
    assert len(gaps) == 3 and max(gaps) < 1e-3
    assert not list(tmp_path.glob("patchgym-vllm-*"))
