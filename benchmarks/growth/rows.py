"""Ten times the short SFT rows: a run of one step, and its resume for another.

The model is tiny, so that reading the rows shows. torch and transformers are imported before.
"""

import json
import tempfile
from pathlib import Path

from benchmarks.growth.meter import Figures, metered, tenfold
from benchmarks.growth.models import tiny
from patchgym.chat.messages import assistant, user
from patchgym.config.recipe import Recipe
from patchgym.training.launch import train_recipe


def measure() -> Figures:
    return tenfold(_rows, 10_000)


def _rows(count: int) -> Figures:
    figures: Figures = {"rows": count}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with (path := folder / "rows.jsonl").open("w") as file:
            for n in range(count):
                messages = [user(f"What is {n} plus 7?"), assistant(f"That makes {n + 7}.")]
                print(json.dumps({"messages": messages}), file=file)
        tables = {"algorithm": "sft", "model": tiny(folder / "model").model_dump()}
        for steps, phase in enumerate(("first_step", "resume"), 1):
            more = {"data": {"path": str(path)}, "train": {"steps": steps}}
            recipe = Recipe.check(tables | more, "the benchmark")
            with metered(figures, phase):
                assert train_recipe(recipe, folder / "run", resume=True).steps == steps
    return figures
