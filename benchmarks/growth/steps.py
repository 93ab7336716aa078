"""Ten times the steps of a whole GRPO run, with no stand-in.

The model is tiny, so that the loop's own costs show: logs, metric sinks, digests and checkpoints.
"""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.growth.meter import Figures, metered, tenfold
from benchmarks.growth.models import tiny
from patchgym.config.recipe import Recipe
from patchgym.runs.folder import RunFolder
from patchgym.training.launch import train_recipe


def measure() -> Figures:
    return tenfold(_steps, 20)


def _steps(count: int) -> Figures:
    figures: Figures = {"steps": count}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = tiny(folder / "model")
        rows = (json.dumps({"prompt": f"Count to {number}."}) for number in range(16))
        (folder / "prompts.jsonl").write_text("\n".join(rows))

        def train(steps: int, out: Path) -> None:
            tables = {
                "model": model.model_dump(),
                "data": {"path": str(folder / "prompts.jsonl")},
                "rewards": [{"name": f"{__name__}:checksum"}],
                "sampling": {"max_tokens": 4},
                "train": {"steps": steps, "batch_size": 2, "group_size": 4},
            }
            train_recipe(Recipe.check(tables, "the benchmark"), out)

        train(1, folder / "warm-up")
        with metered(figures, "train"):
            train(count, folder / "run")
        assert sum(step["updated"] for step in RunFolder(folder / "run").events("step")) == count
        stored = sum(path.stat().st_size for path in (folder / "run").rglob("*"))
    return figures | {"stored_mb": round(stored / 1e6, 2)}


def checksum(completions: Sequence[str]) -> list[float]:
    """A reward that differs within every group, so that every step is an update."""
    return [sum(text.encode()) % 101 / 101 for text in completions]
