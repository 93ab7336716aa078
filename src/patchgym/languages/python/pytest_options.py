"""Keeps a project's pytest configuration usable without the plugins that we leave out."""

import re
import shlex
from pathlib import Path

from patchgym.environments.cache import cached
from patchgym.environments.tools import run_tool
from patchgym.errors import InputError
from patchgym.languages.python.tables import read_ini, read_toml

# pytest knows these, but they would stop the run early or reject the settings of absent plugins.
_UNWANTED = {"-x", "--exitfirst", "--maxfail", "--strict-config", "--pdb"}
_WARNINGS = "lib/*/site-packages/_pytest/warning_types.py"


def usable_options(root: Path, packages: Path) -> str:
    """A value for PYTEST_ADDOPTS that takes unusable options out of the project's own."""
    configuration = configuration_of(root)
    if not configuration:
        return ""
    declared = configuration.get("addopts", [])
    try:
        options = shlex.split(declared, comments=True) if isinstance(declared, str) else declared
    except ValueError as error:
        raise InputError(f"the source's pytest addopts, {declared!r}: {error}; mend them") from None
    overrides = []
    if any(b"PytestConfigWarning" in path.read_bytes() for path in packages.glob(_WARNINGS)):
        overrides += ["-W", "ignore::pytest.PytestConfigWarning"]
    if "required_plugins" in configuration:
        overrides += ["-o", "required_plugins="]
    if options and (kept := _without_unknown(options, _known(root, packages))) != options:
        overrides += ["-o", f"addopts={shlex.join(kept)}"]
    return shlex.join(overrides)


def configuration_of(root: Path) -> dict[str, str] | dict[str, list[str]]:
    table = read_toml(root / "pyproject.toml", "tool", "pytest")
    return (
        read_toml(root / "pytest.toml", "pytest")
        or read_ini(root / "pytest.ini", "pytest")
        or read_ini(root / ".pytest.ini", "pytest")
        or table.get("ini_options", table)
        or read_ini(root / "tox.ini", "pytest")
        or read_ini(root / "setup.cfg", "tool:pytest")
    )


def _known(root: Path, packages: Path) -> set[str]:
    """The options of pytest and its installed plugins, and those that the project adds."""
    command = [str(packages / "bin/python"), "-B", "-m", "pytest", "--help", "-c", "/dev/null"]

    def ask(draft: Path) -> None:
        result = run_tool(command, failure="pytest does not start", cwd=packages)
        (draft / "text").write_bytes(result.stdout)

    text = (cached("pytest-help", packages.name, ask) / "text").read_bytes()
    for path in root.rglob("*.py"):
        if path.is_file() and b"pytest_addoption" in (code := path.read_bytes()):
            text += code
    return set(re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", text.decode(errors="replace")))


def _without_unknown(options: list[str], known: set[str]) -> list[str]:
    kept, keeping = [], True
    for word in options:
        if word.startswith("-"):  # the words that follow an option are its values
            name = word.partition("=")[0] if word.startswith("--") else word[:2]
            keeping = name in known - _UNWANTED
        if keeping:
            kept.append(word)
    return kept
