"""python -m benchmarks.gpu SHAPE. Installs and downloads nothing. The last line is JSON."""

import argparse
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks.report import measure, report
from benchmarks.shapes import SHAPES, save_random_model
from benchmarks.side import Bench
from patchgym.models.hardware import resolve_hardware
from patchgym.models.settings import ModelSettings


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides the token counts")
    given = parser.parse_args()
    chosen = resolve_hardware(ModelSettings(device=given.device))
    names = ["agent_update", "agent_update_merged", "sampling"]
    names += ["grpo_step"] if find_spec("trl") else []
    with tempfile.TemporaryDirectory(prefix="patchgym-bench-") as folder:
        model = str(save_random_model(given.shape, Path(folder, "model")))
        hardware = chosen.device, chosen.dtype, chosen.threads
        report(measure(Bench(model, *hardware, folder, given.shrink, installs=False), names))


if __name__ == "__main__":
    main()
