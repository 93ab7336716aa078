"""Runs pip, with the user's own configuration, for any interpreter."""

import logging
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import metadata
from pathlib import Path

from packaging.specifiers import SpecifierSet

from patchgym.environments.cache import cached, key_of
from patchgym.environments.tools import run_tool
from patchgym.errors import without_credentials
from patchgym.languages.python.installing import create_venv
from patchgym.languages.python.interpreters import Interpreter

log = logging.getLogger(__name__)


def pip(
    python: Interpreter,
    venv: Path,
    arguments: Sequence[str],
    *,
    failure: str,
    env: Mapping[str, str] | None = None,
) -> None:
    """Run pip for a new virtual environment at `venv`."""
    create_venv(python, venv)
    inside = str(venv / "bin/python")
    if python.version in SpecifierSet(metadata("pip")["Requires-Python"]):
        command = [sys.executable, "-m", "pip", "--python", inside]
    else:
        run_tool([inside, "-m", "ensurepip"], failure=f"Python {python.version} has no pip")
        command = [inside, "-m", "pip"]
    quiet = ["--no-input", "--disable-pip-version-check"]
    run_tool([*command, *quiet, *arguments], failure=failure, cwd=venv, env=env)


def installed(python: Interpreter, requirements: Sequence[str]) -> Path:
    """A virtual environment with these packages, shared by every project that asks for them."""

    def install(draft: Path) -> None:
        names = without_credentials(", ".join(requirements))  # a project's own may have them
        log.info("installing %s for Python %s", names, python.version)
        failure = "pip cannot install the dependencies; choose others with --require or --python"
        pip(python, draft, ["install", "--", *requirements], failure=failure)

    return cached("packages", key_of(python.executable, python.version, requirements), install)
