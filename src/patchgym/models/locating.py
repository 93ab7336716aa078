"""What a model's name stands for: a base model, and perhaps an adapter on top of it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchgym.errors import InputError
from patchgym.models.settings import ModelSettings

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
BUNDLED = "bundled"  # a folder of this name is `./bundled`


@dataclass(frozen=True)
class ModelLocation:
    base: str
    """A hub id, or the absolute path of a model folder."""
    revision: str | None = None
    adapter: Path | None = None


def folder_of(name: str) -> Path:
    """It need not exist."""
    return Path(__file__).parents[1] / BUNDLED if name == BUNDLED else Path(name).expanduser()


def locate_model(settings: ModelSettings) -> ModelLocation:
    """Reads local files only."""
    folder = folder_of(settings.name).absolute()
    for candidate in (folder, folder / "model"):
        if (candidate / ADAPTER_CONFIG).is_file():
            return _adapted(candidate, settings.revision)
        if (candidate / "config.json").is_file():
            return ModelLocation(str(candidate))
    if folder.exists():
        raise InputError(
            f"{settings.name} holds no model: there is no config.json or {ADAPTER_CONFIG} in it "
            "or in its model/. Name the folder of a model, an adapter or a finished run"
        )
    if _is_path(settings.name):
        raise InputError(f"the model folder {settings.name} does not exist; check the path")
    return ModelLocation(settings.name, settings.revision)


def as_saved(model: ModelSettings) -> ModelSettings:
    """For a model that is only run: with the rank and alpha of the adapter that it names."""
    saved, lora = saved_adapter(model), model.lora
    own = {"rank": saved.get("r", lora.rank), "alpha": saved.get("lora_alpha", lora.alpha)}
    return model.model_copy(update={"lora": lora.model_copy(update=own)})


def saved_adapter(model: ModelSettings) -> dict[str, Any]:
    folder = locate_model(model).adapter
    return json.loads((folder / ADAPTER_CONFIG).read_bytes()) if folder else {}


def _adapted(folder: Path, revision: str | None) -> ModelLocation:
    path = folder / ADAPTER_CONFIG
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
        base, kind = config["base_model_name_or_path"], config["peft_type"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}); export the adapter again") from None
    if kind != "LORA":
        raise InputError(f"{path}: peft_type is {kind!r}, not LORA; merge it into its base first")
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{folder} has no {ADAPTER_WEIGHTS}; export the adapter again")
    if not base or not isinstance(base, str) or (_is_path(base) and not Path(base).is_dir()):
        raise InputError(
            f"{path}: the adapter's base model {base!r} does not exist. "
            "Set base_model_name_or_path to its hub id or folder"
        )
    if Path(base).is_dir():
        return ModelLocation(str(Path(base).absolute()), None, folder)
    return ModelLocation(base, revision or config.get("revision"), folder)


def _is_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.count("/") > 1
