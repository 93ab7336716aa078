"""Starts runs of several processes, which listen on loopback alone."""

import os
import subprocess
import sys
from pathlib import Path


def torchrun(ranks, folder):
    """Python's arguments, and variables. torchrun's own store would listen on every interface."""
    meeting = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={folder}/meet",
    ]
    variables = {
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*launcher, "--local-addr=127.0.0.1", *meeting], variables


def train_on_ray(recipe, *flags):
    # Nothing but loopback exists in there, and no process outlives it.
    apart = "bwrap --dev-bind / / --unshare-net --unshare-pid --proc /proc --die-with-parent"
    variables = {
        "PYTHONPATH": f"{Path(__file__).parents[1]}:{recipe.parent}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which is what keeps Ray on 127.0.0.1
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, "-m", "support.ray_cluster", "train", recipe, "--out", "run"]
    command += ["--json", *flags]
    return subprocess.run(
        [*apart.split(), *command],
        env=os.environ | variables,
        cwd=recipe.parent,
        capture_output=True,
        text=True,
        timeout=900,
    )
