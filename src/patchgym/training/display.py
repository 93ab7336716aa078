"""Progress on standard error: a live line in a terminal, and a plain line a step anywhere."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from patchgym.config.recipe import Recipe
from patchgym.evaluation.summary import by_source, describe_score
from patchgym.records.episode import CAUSES
from patchgym.rollout.runner import OnOutcome

log = logging.getLogger(__name__)

_SHOWN = {
    "reward": "reward {reward:.3f}",
    "mixed_groups": "mixed {mixed_groups:.0f}/{groups:.0f}",
    "entropy": "entropy {entropy:.2f}",
    "teacher_kl": "teacher KL {teacher_kl:.3f}",
    "reply_tokens": "reply {reply_tokens:.0f} tokens",
    "faults": "faults {faults:.0f}",
    "logprob_gap": "gap {logprob_gap:.1e}",
    "loss": "loss {loss:.4f}",
    "accuracy": "accuracy {accuracy:.2f}",
    "tokens_per_s": "{tokens_per_s:,.0f} tokens/s",
}


def format_training_time(seconds: float) -> str:
    """3725 gives "1h 2m 5s"."""
    minutes, second = divmod(max(int(seconds), 0), 60)
    hours, minute = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minute}m {second}s"
    return f"{minute}m {second}s" if minute else f"{second}s"


def summary(recipe: Recipe, out: Path | str, steps: int | None, hint: str | None = None) -> str:
    model, train = recipe.model, recipe.train
    length = {"steps": str(steps)}
    if train.steps is None:
        length = {"epochs": f"{train.epochs:g}" + ("" if steps is None else f", {steps} steps")}
    rows = {
        "algorithm": recipe.algorithm,
        "model": model.name + (f", LoRA rank {model.lora.rank}" if model.lora.enabled else ""),
        "data": ", ".join(recipe.data_names) + (f", hint: {hint}" if hint else ""),
        **length,
        "output": out,
        "device": f"{model.device}, {model.dtype}",
    }
    return "\n".join(f"{name:<10} {value}" for name, value in rows.items())


class Display:
    def __init__(self, hint: str | None = None) -> None:
        self._hint = f", hint: {hint}" if hint else ""
        self._first: dict[str, tuple[int, float]] = {}  # by phase: a step, and when it began

    def step(self, phase: str, step: int, total: int, values: Mapping[str, float]) -> None:
        now = time.monotonic()
        first, began = self._first.setdefault(phase, (step, now - values["seconds"]))
        left = (now - began) / (step - first + 1) * (total - step)
        shown = [text.format(**values) for name, text in _SHOWN.items() if name in values]
        shares = {cause.replace("_", " "): values.get(f"{cause}_share") for cause in CAUSES}
        shown += [f"{name} {share:.0%}" for name, share in shares.items() if share]
        shown += [f"{name} {own['reward']:.2f}" for name, own in by_source(values).items()]
        label = "step" if phase == "train" else phase.replace("_", " ")
        log.info("%s %d/%d  %s  %s left", label, step, total, "  ".join(shown),
                 format_training_time(left))  # fmt: skip

    def score(self, stage: str, score: Mapping[str, Any]) -> None:
        log.info("held out, %s: %s%s", stage.replace("_", " "), describe_score(score), self._hint)
        for name, own in by_source(score).items():
            log.info("  %s: %s", name, describe_score(own))


@contextmanager
def episode_bar(label: str, total: int) -> Iterator[OnOutcome]:
    """Yields a callback for `Runner.run`, which moves a bar as episodes end."""
    console = Console(stderr=True)
    columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as progress:
        bar = progress.add_task(label, total=total)
        yield lambda job, outcome: progress.advance(bar)
