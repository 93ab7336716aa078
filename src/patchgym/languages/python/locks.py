"""The versions that a project pins: in a lock file, or in uv's settings."""

import json
import re
from collections.abc import Iterator, Mapping
from email import message_from_string
from pathlib import Path
from typing import Any

from patchgym.errors import InputError
from patchgym.languages.python import poetry
from patchgym.languages.python.tables import read_ini, read_text, read_toml

_TOML_LOCKS = {
    "uv.lock": "package",
    "poetry.lock": "package",
    "pdm.lock": "package",
    "pylock.toml": "packages",
}


def locked_versions(root: Path) -> list[str]:
    """As `name==version`. A lock that serves several Pythons may have several of one name."""
    versions = [
        f"{each['name']}=={each['version']}" for each in _packages(root) if "version" in each
    ]
    try:
        pipenv = json.loads(read_text(root / "Pipfile.lock") or "{}")
    except ValueError as error:
        raise InputError(f"the source's Pipfile.lock is not valid JSON: {error}; mend it") from None
    entries = {**pipenv.get("default", {}), **pipenv.get("develop", {})}
    return versions + [
        name + each["version"] for name, each in entries.items() if "version" in each
    ]


def sources(root: Path) -> list[str]:
    """As `name @ URL`, for the packages that come from no index."""
    declared = read_toml(root / "pyproject.toml", "tool", "uv", "sources")
    places = {name: place for name, place in declared.items() if isinstance(place, dict)}
    places |= {each["name"]: each.get("source", each) for each in _packages(root)}
    return [f"{name} @ {url}" for name, place in places.items() if (url := _url(place))]


def supported_pythons(root: Path) -> str:
    pyproject = root / "pyproject.toml"
    in_setup = re.search(r"""python_requires\s*=\s*(['"])(.*?)\1""", read_text(root / "setup.py"))
    return (
        read_toml(pyproject, "project", "requires-python")
        or poetry.specifier(read_toml(pyproject, "tool", "poetry", "dependencies", "python") or "")
        or read_toml(root / "uv.lock", "requires-python")
        # Old releases write `>=3.6.*`, which is no longer valid.
        or re.sub(
            r"([<>]=?\s*[\d.]+)\.\*",
            r"\1",
            read_ini(root / "setup.cfg", "options").get("python_requires")
            or message_from_string(read_text(root / "PKG-INFO")).get("Requires-Python")
            or (in_setup[2] if in_setup else ""),
        )
    )


def pinned_python(root: Path) -> int | None:
    """The minor version in `.python-version`."""
    found = re.search(r"(?m)^(?:cpython[-@])?3\.(\d+)", read_text(root / ".python-version"))
    return int(found[1]) if found else None


def _packages(root: Path) -> Iterator[Mapping[str, Any]]:
    for name, key in _TOML_LOCKS.items():
        yield from read_toml(root / name, key)


def _url(place: Mapping[str, Any]) -> str | None:
    url = place.get("git") or (place.get("url") if place.get("type") == "git" else None)
    if url is None:
        return place.get("url") if place.get("type", "url") == "url" else None
    keys = ("resolved_reference", "revision", "rev", "tag", "branch")
    revision = url.partition("#")[2] or next(filter(None, map(place.get, keys)), "HEAD")
    in_url = re.search(r"[?&]subdirectory=([^&#]+)", url)
    folder = in_url[1] if in_url else place.get("subdirectory")
    return f"git+{re.split('[?#]', url)[0]}@{revision}" + (
        f"#subdirectory={folder}" if folder else ""
    )
