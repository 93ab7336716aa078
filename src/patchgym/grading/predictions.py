"""Reads patches that users bring: one diff in a file, or SWE-bench's predictions."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from patchgym.data import DataRow, read_rows
from patchgym.errors import InputError
from patchgym.files import encoding_of
from patchgym.grading.freezing import MAX_SUBMISSION_BYTES
from patchgym.patches import PatchError, parse_patch


@dataclass(frozen=True)
class Prediction:
    place: str
    task_id: str = ""
    patch: bytes = b""
    problem: str | None = None


def read_patch(path: Path) -> bytes:
    """`-` is standard input."""
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            patch = file.read(MAX_SUBMISSION_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; name a file that holds a diff") from None
    if len(patch) > MAX_SUBMISSION_BYTES:
        raise InputError(f"{path} is over {MAX_SUBMISSION_BYTES >> 20} MiB; leave out built files")
    if not (encoding := encoding_of(patch)).startswith("utf-8"):  # as PowerShell's `>` saves
        patch = patch.decode(encoding, errors="replace").encode()
    if patch.startswith(b"\x1b["):  # as git writes with color.ui=always
        patch = re.sub(rb"\x1b\[[0-9;]*m", b"", patch)
    if b"\n" not in patch:
        patch = patch.replace(b"\r", b"\n")
    try:
        parse_patch(patch)
    except PatchError as error:
        raise InputError(f"{path}: {error}; write it with `git diff` or `diff -u`") from None
    return patch


def read_predictions(path: Path) -> list[Prediction]:
    """Every row, with its problem if it has one. A task may have several."""
    predictions = [_prediction(row) for row in read_rows(path)]
    if not predictions:
        raise InputError(f"{path} is empty; it needs rows with instance_id and model_patch")
    return predictions


def _prediction(row: DataRow) -> Prediction:
    if row.fields is None:
        return Prediction(row.place, problem=row.problem)
    fields = {str(key).strip().lower(): value for key, value in row.fields.items()}
    task_id, patch = fields.get("instance_id"), fields.get("model_patch")
    if not isinstance(task_id, str | int) or "model_patch" not in fields:
        return Prediction(row.place, problem="it needs an instance_id and a model_patch")
    if not isinstance(patch, str | None):  # null is how harnesses write "no patch"
        return Prediction(row.place, problem="its model_patch must be a text or null")
    try:
        data = (patch or "").encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return Prediction(row.place, problem="its model_patch is not valid Unicode")
    return Prediction(row.place, str(task_id).strip(), data)
