"""Gives a saved model the chat template and the stop tokens that it was trained with."""

import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from patchgym.models.loading import load_stop_ids
from patchgym.models.locating import locate_model
from patchgym.models.settings import ModelSettings

log = logging.getLogger(__name__)


def save_chat(folder: Path, template: str | None, stop_ids: Sequence[int]) -> None:
    """`template` is None where the tokenizer's own was used."""
    if template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    path = folder / "generation_config.json"
    config = json.loads(path.read_bytes()) if path.is_file() else {}
    config.pop("_from_model_config", None)  # or transformers may prefer config.json
    path.write_text(json.dumps(config | {"eos_token_id": list(stop_ids)}, indent=2) + "\n")

    source = locate_model(ModelSettings(name=str(folder)))
    if source.adapter:
        stops = load_stop_ids(ModelSettings(name=source.base, revision=source.revision))
        if stops and stop_ids and stop_ids[0] not in stops:
            log.warning(
                "the base model does not stop at the token that ends a reply, and transformers "
                "reads no stop tokens from an adapter. Pass eos_token_id=%s to `generate`, or "
                "use `patchgym export --merge`",
                list(stop_ids),
            )
