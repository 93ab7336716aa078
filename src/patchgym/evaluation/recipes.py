"""`eval --recipe`: episodes as a recipe, or a run, has them."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from patchgym import plugins
from patchgym.errors import InputError
from patchgym.evaluation.lineage import run_of
from patchgym.models.locating import BUNDLED, folder_of
from patchgym.runs.folder import RunFolder
from patchgym.runs.keys import Trait, keys_with
from patchgym.sandbox.pool import SandboxSettings
from patchgym.settings import plain_key

log = logging.getLogger(__name__)

EXPORTED_TABLES = "patchgym.json"
_PLUGINS: tuple[plugins.Kind, ...] = ("agent", "sandbox", "grader")


def episode_tables(recipe: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """What an evaluation starts from. A plugin that `flags` replace takes its options with it."""
    recipe = _first_with_tasks(recipe)
    tables = {
        name: recipe[name]
        for name in keys_with(Trait.EPISODE)
        if isinstance(recipe.get(name), dict | list) and recipe[name]
    }
    for kind in _PLUGINS:
        named, table = _value(flags, kind, "name"), tables.get(kind, {})
        if named and str(named).lower() != str(table.get("name")).lower():
            common = SandboxSettings.model_fields if kind == "sandbox" else ()
            tables[kind] = {key: value for key, value in table.items() if key in common}
    if hint := _value(recipe, "tasks", "hint") or recipe.get("hint"):
        tables["hint"] = hint
    if _value(recipe, "tasks", "show_tests") or recipe.get("show_tests"):
        tables["show_tests"] = True
    return tables


def tables_for_attempts(flags: Mapping[str, Any]) -> dict[str, Any]:
    """How `fix` uses a model by default: as its run did, or else through the agent `repair`."""
    model = _value(flags, "model", "name")
    if model is None:
        return {} if _value(flags, "agent", "name") else {"agent": {"name": "search"}}
    run, path = run_of(str(model)), folder_of(str(model))
    if run is None and has_tables(path):  # an export that has left its run behind
        return stored_tables(path, flags)
    if run and _value(_first_with_tasks(run.recipe), "tasks", "path"):
        return stored_tables(run.path, flags)
    if str(_value(flags, "agent", "name") or "repair").lower() != "repair":
        return {}
    tables: dict[str, Any] = {"agent": {"name": "repair"}, "sampling": {"temperature": 0.6}}
    if "://" not in str(model):  # a small model that does not know the format goes on and on
        tables["sampling"]["max_tokens"] = 128
        tables["chat"] = {"thinking": False}
    return tables


def names_bundled(flags: Mapping[str, Any]) -> bool:
    return _value(flags, "model", "name") == BUNDLED


def suits_bundled(flags: Mapping[str, Any]) -> bool:
    """Whether they name no model, and no agent but the one that it was trained with."""
    agent = str(_value(flags, "agent", "name") or "repair").lower()
    return agent == "repair" and _value(flags, "model", "name") is None


def has_tables(path: Path) -> bool:
    """Whether this is a run or an export, and so says how its model plays episodes."""
    return RunFolder.exists(path) or (path / EXPORTED_TABLES).is_file()


def stored_tables(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The same from a run or export, which may not load code, or open this machine to a sandbox."""
    tables = episode_tables(_stored_recipe(path), flags)
    names = {str(_value(reward, "name")) for reward in tables.get("rewards", ())}
    if names - (plugins.BUILT_IN["reward"].keys() - {"model"}):
        del tables["rewards"]
        if "rewards" not in flags:
            log.warning("the rewards of %s would load code; repeat them with --set rewards=", path)
    doubtful = [tuple(key.split(".")) for key in keys_with(Trait.REACHES_OUTSIDE)]
    for kind in _PLUGINS:
        name = str(_value(tables, kind, "name")).lower()
        if name in ("unsafe-host", "modal") or name not in plugins.BUILT_IN[kind]:
            doubtful.append((kind, "name"))
    for table, key in doubtful:
        if (stored := _value(tables, table, key)) and _value(flags, table, key) is None:
            raise InputError(
                f"{path} has {table}.{key} = {stored!r}, which a run folder may not choose. "
                f"If you trust it, repeat it with --set {table}.{key}=..."
            )
    return tables


def _first_with_tasks(recipe: Mapping[str, Any]) -> Mapping[str, Any]:
    """A mix plays as its first source with a tasks file does."""
    for source in recipe.get("mix") or ():
        if _value(source, "tasks", "path"):
            own = {key: source.get(key) for key in ("agent", "rewards")}
            tasks = {**recipe.get("tasks", {}), **{k: v for k, v in source["tasks"].items() if v}}
            return {**recipe, **{k: v for k, v in own.items() if v is not None}, "tasks": tasks}
    return recipe


def _stored_recipe(folder: Path) -> dict[str, Any]:
    if not (path := folder / EXPORTED_TABLES).is_file():
        return RunFolder(folder).latest_recipe()
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > 1:
            raise InputError(f"{path} has format {stored['format']}; upgrade patchgym")
        return dict(stored["recipe"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error!r}); export the model again") from None


def _value(table: Any, *keys: str) -> Any:
    """Keys are matched in any spelling that settings accept."""
    for key in keys:
        items = table.items() if isinstance(table, Mapping) else ()
        table = next((value for name, value in items if plain_key(name) == key), None)
    return table
