"""The demo: tasks from real projects, RL from the bundled adapter, the baseline, and `fix`."""

import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from patchgym.config.recipe import Recipe, load_recipe
from patchgym.environments.sources import clean_tree
from patchgym.errors import InputError
from patchgym.evaluation.baseline import run_baseline
from patchgym.evaluation.recipes import tables_for_attempts
from patchgym.evaluation.settings import BaselineSettings
from patchgym.evaluation.summary import describe_score, score_episodes
from patchgym.fixing.failures import Request
from patchgym.fixing.patch import find_fix
from patchgym.records import Task
from patchgym.runs.folder import RunFolder
from patchgym.runs.writer import check_free
from patchgym.sandbox.pool import Sandboxes
from patchgym.stopping import run_to_end
from patchgym.tasks.examples.files import buggy_files
from patchgym.tasks.make import MakeSettings, make_tasks
from patchgym.tasks.store import TaskFile, write_tasks
from patchgym.tasks.workbench import Workbench
from patchgym.training.run import TrainResult

log = logging.getLogger(__name__)

RECIPE = Path(__file__).with_name("recipe.toml")
# And how many tasks of each. The bundled adapter was trained on neither.
SOURCES = {"pypi:toolz==1.2.0": 48, "pypi:addict==2.4.0": 8}
BUGS = MakeSettings(hint="none", max_function_lines=10, tests="related", validation=0, test=0.45)
_FIX_ATTEMPTS = 16


@dataclass(frozen=True)
class Demo:
    result: TrainResult
    """Its scores hold the baseline's too, as `search`."""
    repair: str
    """What `fix` made of a broken checkout."""


def run_demo(out: Path, *, resume: bool) -> Demo:
    from patchgym.training.launch import train_recipe

    path = out / "tasks.jsonl"
    if not (resume and RunFolder.exists(out)):
        check_free(out)
    if not (resume and path.exists()):
        if path.exists():
            raise InputError(f"{path} exists; add --resume, or choose another --out")
        write_tasks(path, run_to_end(_make_tasks()), {"sources": list(SOURCES)})
    recipe, tasks = load_recipe(RECIPE, {"tasks.path": str(path)}), TaskFile(path)
    log.info("training starts from the bundled adapter, which has never seen these projects")
    result = train_recipe(recipe, out, resume=resume)
    scores = {"search": _baseline(tasks, recipe, out / "search"), **result.scores}
    return Demo(replace(result, scores=scores), _fix_a_checkout(tasks, recipe, out))


async def _make_tasks() -> list[Task]:
    tasks = []
    async with Sandboxes() as sandboxes:
        for source, limit in SOURCES.items():
            log.info("planting bugs in %s", source)
            settings = BUGS.model_copy(update={"limit": limit})
            tasks += await make_tasks(source, Workbench(sandboxes), settings)
    return tasks


def _baseline(tasks: TaskFile, recipe: Recipe, out: Path) -> dict[str, Any]:
    log.info("scoring `search`, which uses no model, on the same held-out tasks")
    rollout = {"concurrency": recipe.rollout.concurrency}
    table = {"agent": {"name": "search"}, "attempts": recipe.eval.attempts, "rollout": rollout}
    run_to_end(run_baseline(tasks, BaselineSettings.check(table, "the demo"), out, resume=True))
    score = score_episodes(list(RunFolder(out).episodes(outcomes=False)))
    log.info("search: %s", describe_score(score))
    return score


def _fix_a_checkout(tasks: TaskFile, recipe: Recipe, out: Path) -> str:
    """With a held-out bug that the final model repaired, if possible one that `search` did not."""
    rows = [row for row in RunFolder(out).episodes(outcomes=False) if row["phase"] == "eval"]
    searched = RunFolder(out / "search").episodes(outcomes=False)
    easy = {row["task_id"] for row in searched if row["reason"] == "resolved"}
    last = (row for row in rows if row["stage"] == rows[-1]["stage"])
    row = min(last, key=lambda row: (row["reason"] != "resolved", row["task_id"] in easy))
    folder = _broken_checkout(tasks.get(row["task_id"]), out / "checkout")
    log.info("running `fix` on %s", folder)
    model = {"model": {"name": str(out), "device": "cpu", "dtype": recipe.model.dtype}}
    table = tables_for_attempts(model) | model | {"attempts": _FIX_ATTEMPTS}
    found = run_to_end(find_fix(Request(folder), BaselineSettings.check(table, "the demo")))
    which = "that the model repaired" if row["reason"] == "resolved" else "that the model missed"
    command = f"patchgym fix {folder} --model {out} --attempts {_FIX_ATTEMPTS}"
    told = f"{folder} holds a held-out bug {which}. `{command}`"
    if found.verdict != "fixed":
        return f"{told} found no patch in {found.attempts} attempts.\n"
    patch = found.patch().decode(errors="replace")
    return f"{told} made every test pass at attempt {found.attempts}:\n{patch}"


def _broken_checkout(task: Task, folder: Path) -> Path:
    source = task.environment.source
    assert source
    clean = clean_tree(source, task.environment.tree_digest).path
    shutil.copytree(clean, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for path, data in buggy_files(task).items():
        (folder / path).write_bytes(data)
    return folder
