"""Reads a project's configuration files."""

import configparser
import logging
import tomllib
from pathlib import Path
from typing import Any

from patchgym.errors import InputError
from patchgym.files import encoding_of

log = logging.getLogger(__name__)


def read_toml(path: Path, *keys: str) -> Any:
    """The value under these keys, or an empty table."""
    try:
        value = tomllib.loads(path.read_text("utf-8-sig")) if path.is_file() else {}
    except ValueError as error:
        raise InputError(f"the source's {path.name} is not valid TOML: {error}") from None
    for key in keys:
        value = value.get(key, {}) if isinstance(value, dict) else {}
    return value


def read_ini(path: Path, section: str) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read(path, "utf-8-sig")
    except (configparser.Error, UnicodeError) as error:
        log.warning("ignoring the source's %s: %s", path.name, error)
    return dict(parser[section]) if parser.has_section(section) else {}


def read_text(path: Path) -> str:
    """Empty where there is no such file."""
    data = path.read_bytes() if path.is_file() else b""
    return data.decode(encoding_of(data), "replace")
