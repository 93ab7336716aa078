"""A user's script under torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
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
    # The ranks meet through a file, as torchrun's own store would listen on every interface.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=meet"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    variables = {
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    printed = subprocess.check_output(
        [*torchrun, "--local-addr=127.0.0.1", "script.py", algorithm, model, "two"],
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
