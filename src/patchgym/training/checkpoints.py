"""Checkpoints: written whole or not at all, and checked before they are trusted."""

import json
import logging
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from patchgym.errors import InputError
from patchgym.files import remove_whole, replacing, writing
from patchgym.runs.folder import LOGS, RunFolder, as_commit, file_digests
from patchgym.runs.writer import RunWriter

log = logging.getLogger(__name__)

_NAME = re.compile(r"(\d+)-step-\d+")
_PARTIAL = ".partial"


class State(BaseModel):
    """Where a run stands, apart from its tensors."""

    warm_steps: int = 0
    step: int = 0
    cursor: int = 0
    """How many tasks were drawn after the warm start."""
    task_sampler: dict[str, Any] = {}
    hints: dict[str, int] = {}
    policy_version: int = 0
    policy_digest: str = ""
    scores: dict[str, dict[str, Any]] = {}
    """Held-out results, by stage."""
    faults: dict[str, int] = {}
    """By stage, retried ones too."""


class Checkpoint(BaseModel):
    state: State
    commit: dict[str, Any]
    """How far each log had come."""
    files: dict[str, str]


def save(folder: RunWriter, state: State, write_learner: Callable[[Path], None]) -> None:
    serial = max(map(_serial, _listed(folder)), default=-1) + 1
    final = folder.checkpoints_path / f"{serial:06d}-step-{state.step}"
    with writing(final), replacing(final, _PARTIAL) as draft:
        (draft / "learner").mkdir(parents=True)
        write_learner(draft / "learner")
        files = file_digests(draft)
        prefix = final.relative_to(folder.path).as_posix()
        folder.event(
            "checkpoint",
            step=state.step,
            folder=prefix,
            files={f"{prefix}/{name}": digest for name, digest in files.items()},
            state=state.model_dump(mode="json"),
        )
        checkpoint = Checkpoint(state=state, commit=folder.commit(), files=files)
        (draft / "state.json").write_text(checkpoint.model_dump_json(indent=1))


def prune(folder: RunWriter, keep: int, best: int | None = None) -> None:
    older = set(_listed(folder)[:-keep]) - set(_listed(folder, best)[-1:])
    remove_whole(sorted(older), folder.checkpoints_path / _PARTIAL)


def set_aside_later(folder: RunWriter, resumed: Path) -> None:
    """They are damaged. Left in place, they would fail `verify` and push whole ones out."""
    for path in _listed(folder):
        if _serial(path) > _serial(resumed):
            aside = folder.checkpoints_path / "damaged" / path.name
            aside.parent.mkdir(exist_ok=True)
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
            log.warning("moved a damaged checkpoint to %s, which you may delete", aside)


def newest(folder: RunFolder) -> tuple[Path, Checkpoint] | None:
    """The newest checkpoint that is whole, or None if the run never reached one."""
    problem = None
    for path in reversed(_listed(folder)):
        try:
            return path, _checked(folder, path)
        except (OSError, ValueError) as error:
            problem = f"the checkpoint {path} is damaged: {str(error).splitlines()[0]}"
            log.warning("%s; looking for an older one", problem)
    if problem:
        raise InputError(
            f"{problem}, and no other is whole. Restore one from a copy, or delete "
            f"{folder.checkpoints_path} to start this run again"
        )
    return None


def of_step(folder: RunFolder, step: int) -> tuple[Path, Checkpoint]:
    """The best step's, which is never pruned."""
    try:
        [path] = _listed(folder, step)[-1:]
        return path, _checked(folder, path)
    except (OSError, ValueError):
        raise InputError(
            f"the checkpoint of step {step}, which scored best, is damaged or missing in "
            f"{folder.checkpoints_path}; restore it from a copy"
        ) from None


def is_final(folder: RunFolder, state: State) -> bool:
    """Whether the run ended on this state, and its model is there."""
    ends = [(event["steps"], event["policy_digest"]) for event in folder.events("finished")]
    return (state.step, state.policy_digest) in ends and folder.model_path.is_dir()


def _serial(path: Path) -> int:
    return int(path.name.partition("-")[0])


def _listed(folder: RunFolder, step: int | None = None) -> list[Path]:
    paths = folder.checkpoints_path.glob("*" if step is None else f"*-step-{step}")
    found = (path for path in paths if _NAME.fullmatch(path.name))
    return sorted(found, key=_serial)


def _checked(folder: RunFolder, path: Path) -> Checkpoint:
    stored = json.loads((path / "state.json").read_bytes())
    checkpoint = Checkpoint.model_validate(stored)
    commit = as_commit(checkpoint.commit)
    if not all(folder.walk(name).reaches(commit[name]) for name in LOGS):
        raise ValueError("state.json names a commit that the logs do not reach")
    if not folder.vouches_for(path, stored["state"]):
        raise ValueError("state.json is changed")
    found = file_digests(path)
    for name, digest in checkpoint.files.items():
        if found.get(name) != digest:
            raise ValueError(f"{name} is {'changed or cut off' if name in found else 'missing'}")
    return checkpoint
