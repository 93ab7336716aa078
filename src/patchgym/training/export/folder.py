"""A checkpoint as a model that transformers loads, or an adapter that peft loads."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from patchgym.chat.template import Chat
from patchgym.config.recipe import Recipe
from patchgym.errors import InputError
from patchgym.evaluation.lineage import TRAINED_IN
from patchgym.evaluation.recipes import EXPORTED_TABLES
from patchgym.files import replacing, writing
from patchgym.learner.learner import Learner
from patchgym.learner.settings import LearnerSettings
from patchgym.models.locating import ModelLocation, locate_model
from patchgym.models.saving import save_chat
from patchgym.models.settings import ModelSettings
from patchgym.rollout.setup import load_chat
from patchgym.runs.folder import RunFolder
from patchgym.training import checkpoints
from patchgym.training.best import kept_step
from patchgym.training.export import hub
from patchgym.training.export.card import model_card
from patchgym.training.export.gguf import Converter, modelfile
from patchgym.training.export.portable import restore_base_files

log = logging.getLogger(__name__)


def export_run(
    run: Path,
    out: Path,
    *,
    merge: bool = False,
    gguf: Converter | None = None,
    push: str | None = None,
    public: bool = False,
) -> dict[str, Any]:
    folder = RunFolder(run)
    newest = checkpoints.newest(folder)
    if newest is None:
        raise InputError(f"{run} has no checkpoint yet; train on with --resume")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty; name a new folder")
    saved, state = newest[0], newest[1].state
    recipe, is_final = Recipe.stored_in(folder), checkpoints.is_final(folder, state)
    if (best := kept_step(recipe.eval, state.scores)) not in (None, state.step):
        saved, checkpoint = checkpoints.of_step(folder, best or 0)
        state = checkpoint.state
    merge = merge or gguf is not None
    adapter, base = recipe.model.lora.enabled and not merge, _base_of(recipe)
    if gguf and folder.algorithm()["head"] == "scalar":
        raise InputError(f"{run} is a reward model, whose head GGUF would lose; leave out --gguf")
    if push is not None:
        if adapter and Path(base.base).is_absolute():
            raise InputError(f"--push: the adapter needs the folder {base.base}; add --merge")
        push = hub.open_repository(push, public=public)

    out = out.resolve()
    with writing(out, "Make room, or name another folder"), replacing(out) as draft:
        if is_final and not merge:
            shutil.copytree(folder.model_path, draft, copy_function=shutil.copyfile)
        else:
            _learner_of(folder, recipe, saved).export(draft, merge=merge)
            if starts := [event for event in folder.events() if event.get("chat")]:
                save_chat(draft, **starts[-1]["chat"])
        restore_base_files(draft, base)
        chat = _chat_of(draft, recipe)
        if gguf:
            gguf.convert(draft, out.name)
            if chat:
                (draft / "Modelfile").write_text(modelfile(chat, recipe), encoding="utf-8")
        card = model_card(push or out.name, base.base, folder, recipe, state, chat, adapter=adapter)
        card.save(draft / "README.md")
        (draft / EXPORTED_TABLES).write_text(json.dumps(_tables(recipe), indent=2) + "\n")
        (draft / TRAINED_IN).write_text(str(folder.path.resolve()))
    if push:
        hub.upload(out, push)
    return {
        "out": out,
        "kind": "adapter" if adapter else "model",
        "steps": state.step,
        "policy_digest": state.policy_digest,
        "gguf": out / "model.gguf" if gguf else None,
        "pushed": push,
    }


def _tables(recipe: Recipe) -> dict[str, Any]:
    """The chat template is in the tokenizer, and an outside agent's variables may hold keys."""
    recipe = recipe.for_repairs
    tables = recipe.model_dump(
        mode="json",
        include={"agent": True, "sampling": True, "budgets": True, "chat": True, "tasks": {"hint"}},
        exclude={"agent": {"env"}, "chat": {"template"}},
    )
    if not recipe.tasks.path:
        del tables["agent"]  # only its default, which was never used
    return {"format": 1, "recipe": tables}


def _chat_of(export: Path, recipe: Recipe) -> Chat | None:
    settings = recipe.chat.model_copy(update={"template": None})
    try:
        return load_chat(ModelSettings(name=str(export)), settings)
    except InputError as error:
        log.warning("the export does not give its prompt format: %s", error)
        return None


def _base_of(recipe: Recipe) -> ModelLocation:
    try:
        return locate_model(recipe.model)
    except InputError:  # a finished run holds its model, even once what it started from is gone
        return ModelLocation(recipe.model.name)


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
