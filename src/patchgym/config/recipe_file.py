"""A recipe as it was saved: its encoding, its TOML, and where its paths start."""

import logging
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from patchgym.errors import InputError
from patchgym.files import encoding_of
from patchgym.runs.keys import Trait, keys_with
from patchgym.settings import plain_key

log = logging.getLogger(__name__)

MAX_RECIPE_BYTES = 2**20


def read_tables(path: Path) -> dict[str, Any]:
    return _anchored(_read_toml(path), path.parent.resolve())


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        remedy = "name a .toml file, such as `patchgym init` writes"
        raise InputError(f"cannot read the recipe {path}: {error.strerror}; {remedy}") from None
    if len(data) > MAX_RECIPE_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a recipe; name a .toml file")
    try:
        return tomllib.loads(re.sub(r"\r\n?", "\n", data.decode(encoding_of(data))))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f'{path}: {error}. A recipe is TOML: write key = "text" or key = 1, under a [table]'
        ) from None


def _anchored(value: Any, folder: Path, key: str = "") -> Any:
    """`value`, with each path that exists in `folder` made absolute. `key` is its dotted place."""
    if isinstance(value, dict):
        within = f"{key}." if key else ""
        return {
            name: _anchored(item, folder, within + plain_key(name)) for name, item in value.items()
        }
    if isinstance(value, list):
        return [_anchored(item, folder, key) for item in value]
    key = key.removeprefix("mix.")  # a source has the tables of a recipe
    if not isinstance(value, str) or key.count(".") > 1:  # deeper ones are a sandbox's variables
        return value
    if key.endswith((".name", ".family", "algorithm")) and ".py:" in value:
        file, _, attribute = value.rpartition(":")
        return f"{_beside(folder, file)}:{attribute}"
    is_program = key in keys_with(Trait.PROGRAM) and "/" in value
    if key.endswith("path") or key in keys_with(Trait.PATH) or is_program:
        return _beside(folder, value)
    return value


def _beside(folder: Path, name: str) -> str:
    given = os.path.expanduser(name)
    path = folder / given
    if not name or not os.path.exists(path):
        return name
    if os.path.exists(given) and not path.samefile(given):
        log.warning("%s is in the current folder too; the one in %s is used", name, folder)
    # A link at the end stays: a virtual environment's Python is one.
    return os.path.normpath(path.parent.resolve() / path.name)
