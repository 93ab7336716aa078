"""An example's code, which needs no environment."""

from patchgym.environments.sources import clean_tree
from patchgym.errors import InputError
from patchgym.grading.paths import is_plain_path
from patchgym.patches import PatchError, apply_patch, parse_patch, touched_paths
from patchgym.records import Task


def buggy_files(example: Task) -> dict[str, bytes]:
    """Those that its fix changes, by path."""
    try:
        paths = touched_paths(parse_patch(example.fix))
        files: dict[str, bytes | None] = {path: _clean(example, path) for path in paths}
        files |= apply_patch(parse_patch(example.bug), files)
    except PatchError as error:
        raise InputError(f"example {example.id}: {error}; make the examples again") from None
    return {path: data for path, data in files.items() if data is not None}


def _clean(example: Task, path: str) -> bytes | None:
    if not is_plain_path(path):
        raise PatchError(f"{path!r} is not a path inside a project")
    environment = example.environment
    if path in example.files or environment.source is None:
        return example.files.get(path)
    file = clean_tree(environment.source, environment.tree_digest).path / path
    return file.read_bytes() if file.is_file() else None
