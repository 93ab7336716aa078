"""A user's script under torchrun."""

import os
import subprocess
import sys

import pytest
from support.launching import torchrun
from support.toolbox import ALGORITHMS, small_config, train_small
from support.training import train_metrics

from patchgym.runs.folder import RunFolder

SCRIPT = """
import sys
import patchgym
from support.toolbox import small_config, train_small

algorithm, model, out = sys.argv[1:]
config = small_config(model, out, per_device_train_batch_size=1, lora_dropout=0)
print("steps:", train_small(algorithm, config).steps)
try:
    train_small(algorithm, config, resume=True)
except patchgym.InputError as error:
    print(error)
"""


@pytest.mark.full
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_two_ranks_train_as_one_does(model, tmp_path, algorithm):
    (tmp_path / "script.py").write_text(SCRIPT)
    launcher, variables = torchrun(2, tmp_path)
    printed = subprocess.check_output(
        [sys.executable, *launcher, "script.py", algorithm, model, "two"],
        cwd=tmp_path,
        env=os.environ | variables,
        text=True,
        timeout=900,
    )
    assert printed.count("steps: 2") == printed.count("its own torchrun") == 1
    assert all(step["updated"] for step in RunFolder(tmp_path / "two").events("step"))

    alone = train_small(algorithm, small_config(model, tmp_path / "one", lora_dropout=0))
    for one, two in zip(
        train_metrics(alone.run_path), train_metrics(tmp_path / "two"), strict=True
    ):
        for name in ("loss", "grad_norm"):
            assert two[name] == pytest.approx(one[name], rel=1e-3, abs=1e-5)
