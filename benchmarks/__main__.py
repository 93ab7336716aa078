"""python -m benchmarks [NAME ...]. The last line of standard output is the result, as JSON."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.report import NAMES, measure, report
from benchmarks.side import Bench
from patchgym.models.hardware import resolve_hardware
from patchgym.models.settings import ModelSettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(NAMES)}")
    parser.add_argument("--model", default=MODEL, help="a hub id or a folder")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    given = parser.parse_args()
    if unknown := set(given.names) - set(NAMES):
        parser.error(f"there is no workload {min(unknown)}; choose from {', '.join(NAMES)}")
    model = str(Path(given.model).resolve()) if Path(given.model).is_dir() else given.model
    chosen = resolve_hardware(ModelSettings(dtype=given.dtype))
    with tempfile.TemporaryDirectory(prefix="patchgym-bench-") as folder:
        bench = Bench(model, chosen.device, chosen.dtype, chosen.threads, folder)
        report(measure(bench, given.names or NAMES))


if __name__ == "__main__":
    main()
