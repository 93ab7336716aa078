"""Grades on disk, so that a patch is tested once, whichever step or command it comes from."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from patchgym.errors import PatchgymError
from patchgym.files import replace_file
from patchgym.grading.repair import RepairGrader
from patchgym.records import Grade, Submission, Task
from patchgym.sandbox.variables import allowed
from patchgym.settings import cache_dir
from patchgym.tasks.workbench import Workbench

# A time limit or a crash can be the machine's doing, so such a patch is tested anew.
_LASTING = ("resolved", "partial", "tests_failed", "tampered")
_ONLY_FOR_THE_AGENT = {"statement", "hint", "location", "split", "source"}
_DECIDING_CODE = ("grading", "languages", "patches", "environments", "sandbox")


async def place_of(bench: Workbench, task: Task, submission: Submission) -> Path | None:
    """Named by all that decides the grade. None for another grader, of which that is not known."""
    grader, sandbox = bench.grader_for(task), bench.sandboxes.settings
    if type(grader) is not RepairGrader:
        return None
    parts = (
        task.model_dump_json(exclude=_ONLY_FOR_THE_AGENT),
        submission.model_dump_json(exclude={"text"}),
        await bench.environment_digest(task),
        grader.settings.model_dump_json(),
        sandbox.model_dump_json(),
        sorted(allowed(os.environ, sandbox.env).items()),
        _code_digest(),
    )
    key = hashlib.sha256(ascii(parts).encode()).hexdigest()
    return cache_dir() / "grades" / key[:2] / key[2:]


def recall(place: Path) -> Grade | None:
    with suppress(OSError, ValueError):
        return Grade.model_validate_json(place.read_bytes())
    return None


def keep(place: Path, grade: Grade) -> None:
    if grade.reason in _LASTING:
        with suppress(OSError, PatchgymError):  # it only costs time later
            place.parent.mkdir(0o700, parents=True, exist_ok=True)
            replace_file(place, grade.model_dump_json().encode())


@cache
def _code_digest() -> str:
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(path for name in _DECIDING_CODE for path in (root / name).rglob("*.*")):
        if path.suffix in (".py", ".sh", ".js", ".cjs"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
