"""Copies of a run's metrics for TensorBoard and Weights & Biases."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import Field

from patchgym.errors import describe, import_extra
from patchgym.runs.folder import RunFolder
from patchgym.settings import Settings

logger = logging.getLogger(__name__)


class LoggingSettings(Settings):
    tensorboard: bool = True
    """Write metrics under `tensorboard/` in the run folder."""
    wandb: bool = False
    """Send the recipe and metrics to Weights & Biases. No model, code or console output is sent."""
    wandb_project: str = "patchgym"
    """The project there."""
    every: int = Field(default=1, ge=1)
    """Send every n-th step, and every evaluation. `metrics.jsonl` always holds all steps."""


class Sinks:
    """A sink that fails is dropped with a warning, and the run goes on."""

    def __init__(
        self, settings: LoggingSettings, folder: RunFolder, recipe: Mapping[str, Any]
    ) -> None:
        self._every = settings.every
        self._sinks: dict[str, _TensorBoard | _Wandb] = {}
        if settings.wandb:
            import_extra("wandb", "wandb")  # bad input, and better told now than after the run
        if settings.tensorboard:
            with self._guard("TensorBoard"):
                self._sinks["TensorBoard"] = _TensorBoard(folder)
            # Written afresh, so that steps which a resume took back are not drawn twice.
            for row in folder.metric_rows():
                self.log(row["step"], row["phase"], row["values"], row["time"])
        if settings.wandb:
            with self._guard("wandb"):
                self._sinks["wandb"] = _Wandb(settings.wandb_project, folder, recipe)

    def log(self, step: int, phase: str, values: Mapping[str, Any], when: float = 0) -> None:
        if phase != "eval" and step % self._every:
            return
        numbers = {key: value for key, value in values.items() if isinstance(value, int | float)}
        for name, sink in list(self._sinks.items()):
            with self._guard(name):
                sink.log(step, phase, numbers, when or time.time())

    def close(self) -> None:
        for name in list(self._sinks):
            with self._guard(name):
                self._sinks.pop(name).close()

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.warning("%s failed, and the run goes on without it: %s", name, describe(error))
            if sink := self._sinks.pop(name, None):
                with suppress(Exception):
                    sink.close()


class _TensorBoard:
    def __init__(self, folder: RunFolder) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        place = folder.path / "tensorboard"
        place.mkdir(exist_ok=True)
        for old in place.glob("events.out.tfevents.*.patchgym"):
            old.unlink()
        self._event = Event
        self._writer = RecordWriter(
            (place / f"events.out.tfevents.{int(time.time())}.patchgym").open("wb")
        )
        self._write(wall_time=time.time(), file_version="brain.Event:2")

    def log(self, step: int, phase: str, values: Mapping[str, float], when: float) -> None:
        scalars = [{"tag": f"{phase}/{key}", "simple_value": v} for key, v in values.items()]
        self._write(wall_time=when, step=step, summary={"value": scalars})

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(self._event(**fields).SerializeToString())
        self._writer.flush()


class _Wandb:
    def __init__(self, project: str, folder: RunFolder, recipe: Mapping[str, Any]) -> None:
        wandb = import_extra("wandb", "wandb")
        self._phases: set[str] = set()
        self._run = wandb.init(
            project=project,
            name=folder.path.resolve().name,
            id=folder.root[:16],  # a resumed run continues the same one there
            resume="allow",
            reinit="create_new",
            dir=folder.path,
            config=dict(recipe),
            save_code=False,
            settings=wandb.Settings(console="off", disable_git=True, quiet=True),
        )

    def log(self, step: int, phase: str, values: Mapping[str, float], when: float) -> None:
        if phase not in self._phases:  # each phase counts its own steps
            self._phases.add(phase)
            self._run.define_metric(f"{phase}/*", step_metric=f"{phase}/step")
        self._run.log({f"{phase}/{key}": v for key, v in {**values, "step": step}.items()})

    def close(self) -> None:
        self._run.finish()
