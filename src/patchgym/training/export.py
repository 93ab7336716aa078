"""A checkpoint as a model that transformers loads, or an adapter that peft loads."""

import shutil
from pathlib import Path
from typing import Any

from patchgym.config.recipe import Recipe
from patchgym.errors import InputError
from patchgym.evaluation.lineage import TRAINED_IN
from patchgym.files import replacing, writing
from patchgym.learner.learner import Learner
from patchgym.learner.settings import LearnerSettings
from patchgym.runs.folder import RunFolder
from patchgym.training import checkpoints


def export_run(run: Path, out: Path, *, merge: bool = False) -> dict[str, Any]:
    folder = RunFolder(run)
    newest = checkpoints.newest(folder)
    if newest is None:
        raise InputError(f"{run} has no checkpoint yet; train on with --resume")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty; name a new folder")
    saved, state = newest[0], newest[1].state
    recipe = Recipe.stored_in(folder)
    adapter = recipe.model.lora.enabled and not merge

    out = out.resolve()
    with writing(out, "Make room, or name another folder"), replacing(out) as draft:
        if checkpoints.is_final(folder, state) and not merge:
            shutil.copytree(folder.model_path, draft, copy_function=shutil.copyfile)
        else:
            _learner_of(folder, recipe, saved).export(draft, merge=merge)
        (draft / TRAINED_IN).write_text(str(folder.path.resolve()))
    kind = "adapter" if adapter else "model"
    return {"out": out, "kind": kind, "steps": state.step, "policy_digest": state.policy_digest}


def _learner_of(folder: RunFolder, recipe: Recipe, checkpoint: Path) -> Learner:
    if ":" in (recipe.model.family or ""):  # a run folder never makes code run
        raise InputError(
            f"{folder.path} names the family {recipe.model.family}, which export will not import. "
            "Finish the run, or install the family under an entry point"
        )
    # On the CPU and in one process: a run may still be using the devices.
    model = recipe.with_model(device="cpu").model
    learner = Learner(model, LearnerSettings(), seed=recipe.seed, head=folder.algorithm()["head"])
    learner.load(checkpoint / "learner")
    return learner
