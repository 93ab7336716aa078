"""Puts a run's adapter into the package, in half precision: python bundle.py RUN"""

import json
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

from commands import patchgym
from safetensors.torch import load_file, save_file

from patchgym.evaluation.recipes import EXPORTED_TABLES
from patchgym.models.locating import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BUNDLED, folder_of


def bundle(run: Path, out: Path) -> None:
    """The tokenizer stays with the base model. The model card is written apart."""
    out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        patchgym(export := Path(scratch, "export"), "export", run)
        weights = {name: each.half() for name, each in load_file(export / ADAPTER_WEIGHTS).items()}
        save_file(weights, out / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        shutil.copyfile(export / ADAPTER_CONFIG, out / ADAPTER_CONFIG)
    recipe = tomllib.loads(Path(__file__).with_name("sft.toml").read_text())
    tables = {"format": 1, "recipe": {name: recipe[name] for name in ("agent", "sampling")}}
    (out / EXPORTED_TABLES).write_text(json.dumps(tables, indent=2) + "\n")


if __name__ == "__main__":
    bundle(Path(sys.argv[1]), folder_of(BUNDLED))
