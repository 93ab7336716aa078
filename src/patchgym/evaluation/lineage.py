"""Which model this is, and which tasks it was trained on, as far as run folders tell."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from patchgym.evaluation.verify import verify
from patchgym.models.locating import folder_of, locate_model
from patchgym.models.settings import ModelSettings
from patchgym.records import Task
from patchgym.runs.folder import RunFolder, file_digests
from patchgym.tasks.store import TaskFile

TRAINED_IN = "trained_in.txt"  # in an exported model: the path of its run


def model_fingerprint(model: ModelSettings) -> str:
    """Of the files of a model folder, or of the commit of a hub model that has been loaded."""
    source = locate_model(model)
    if Path(source.base).is_dir():
        parts: list[Any] = [_model_files(Path(source.base))]
    else:
        config = try_to_load_from_cache(source.base, "config.json", revision=source.revision)
        parts = [Path(config).parent.name if isinstance(config, str) else source.base]
    if source.adapter:
        parts.append(_model_files(source.adapter))
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _model_files(folder: Path) -> dict[str, str]:
    kinds = (".safetensors", ".bin", ".json", ".jinja")
    return file_digests(folder, (path for path in folder.iterdir() if path.suffix in kinds))


def run_of(model: str) -> RunFolder | None:
    """The run that this names, or whose model or export it names."""
    path = folder_of(model).resolve()
    if (path / TRAINED_IN).is_file():
        path = Path((path / TRAINED_IN).read_text().strip())
    elif path.name == "model" and not RunFolder.exists(path):
        path = path.parent
    return RunFolder(path) if RunFolder.exists(path) else None


def lineage(models: Sequence[str], tasks: Iterable[Task]) -> dict[str, Any]:
    """Follows each model back through the runs that started from one another."""
    runs: list[dict[str, Any]] = []
    origins: list[str] = []
    seen: set[str] = set()
    pending, visited = list(models), set()
    while pending:
        run = run_of(model := pending.pop())
        if run is None:
            origins.append(model)
        elif run.root not in visited:
            visited.add(run.root)
            found = verify(run.path)
            problem = str(found.problems[0]) if found.problems else None
            runs.append({"path": str(run.path.absolute()), "head": found.head, "problem": problem})
            if not problem:
                seen |= _trained_on(run)
                if start := run.recipe.get("model", {}).get("name"):
                    pending.append(start)
                for started in run.events("started"):  # what a teacher has met, it may pass on
                    pending += started.get("teachers", ())
    overlap = [task.id for task in tasks if seen & _identities(task)]
    return {"runs": runs, "origins": list(dict.fromkeys(origins)), "trained_on": overlap}


def _trained_on(run: RunFolder) -> set[str]:
    ids: set[str] = set()
    for event in run.events():
        ids.update(event.get("task_ids") or ())
        ids.update(group["task_id"] for group in event.get("groups") or ())
    if not ids:
        return ids
    tasks = TaskFile(run.tasks_path)
    seen = {identity for task_id in ids for identity in _identities(tasks.get(task_id))}
    # Rows of data may be episodes of other tasks.
    return seen.union(*(started.get("source_tasks") or () for started in run.events("started")))


def _identities(task: Task) -> set[str]:
    """Another bug in the same function counts as seen. Row numbers of prompts mean nothing."""
    if task.kind == "prompt":
        asked = list(task.messages)
        while asked and asked[-1]["role"] == "assistant":  # an SFT row holds its answer too
            asked.pop()
        return {json.dumps(asked, sort_keys=True)}
    return {task.id, task.cluster}
