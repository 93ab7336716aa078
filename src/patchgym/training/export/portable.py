"""Gives an export its base model's config and tokenizer files, so that it loads where that does.

transformers writes them anew in its latest format, which older releases misread or refuse.
"""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from patchgym.errors import InputError
from patchgym.models.loading import fetch
from patchgym.models.locating import ModelLocation

_VOCABULARY = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")


def restore_base_files(folder: Path, base: ModelLocation) -> None:
    """What training may have changed is kept: the dtype, the stop token and the chat template."""
    for name in _VOCABULARY:
        if data := _base_file(base, name):
            (folder / name).write_bytes(data)

    if data := _base_file(base, name := "tokenizer_config.json"):
        saved = json.loads((folder / name).read_bytes())
        kept = {key: saved[key] for key in saved if key.endswith("_token")}
        if (template := folder / "chat_template.jinja").is_file():
            kept["chat_template"] = template.read_text(encoding="utf-8")
        _write(folder / name, json.loads(data) | kept)

    if (folder / (name := "config.json")).is_file() and (data := _base_file(base, name)):
        saved, config = json.loads((folder / name).read_bytes()), json.loads(data)
        # They differ where only the text part of a model of no known family was saved.
        if saved["model_type"] == config["model_type"]:
            _write(folder / name, _with_changes(config, saved))


def _with_changes(config: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    changes = {key: saved[key] for key in ("architectures", "eos_token_id") if saved.get(key)}
    changes |= dict.fromkeys(("dtype", "torch_dtype"), saved["dtype"])
    if "text_config" in config:
        changes["text_config"] = _with_changes(config["text_config"], saved["text_config"])
    return config | changes


def _base_file(base: ModelLocation, name: str) -> bytes | None:
    """Loading the model has fetched every file that it has."""
    with suppress(InputError):
        find = partial(transformers.utils.cached_file, filename=name)
        return Path(fetch(base, find, local_only=True)).read_bytes()
    return None


def _write(path: Path, config: dict[str, Any]) -> None:
    config.pop("auto_map", None)  # the code that it names was not used, and is not copied
    path.write_text(json.dumps(config, indent=2) + "\n")
