"""Resolves and installs packages with uv, from the index that pip is configured with."""

import ast
import logging
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache
from pathlib import Path

from uv import find_uv_bin

from patchgym.environments.cache import cached, key_of
from patchgym.environments.tools import run_tool
from patchgym.errors import InputError, without_credentials
from patchgym.languages.python.bytecode import precompile
from patchgym.languages.python.interpreters import Interpreter, usable_since

log = logging.getLogger(__name__)

# uv cannot drive older build tools, and the atomicwrites that old pytests need has been deleted.
_EARLIEST = {
    "setuptools": date(2020, 1, 1),
    "wheel": date(2020, 1, 1),
    "atomicwrites": date(2022, 8, 1),
}
_RUNNABLE_PYTEST = "pytest>=3.5"  # older ones lack options that the runner gives
_PIP_SETTINGS = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "trusted-host": "UV_INSECURE_HOST",
    "constraint": "UV_CONSTRAINT",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
}


@dataclass(frozen=True)
class Wanted:
    """What to install, each as a line of a requirements file."""

    requirements: Sequence[str]
    locked: Sequence[str] = ()
    """Versions that are kept unless a requirement rules them out, as uv treats its own lock."""
    constraints: Sequence[str] = ()
    overrides: Sequence[str] = ()


@dataclass(frozen=True)
class Installer:
    python: Interpreter
    before: date | None
    """Nothing is used that was published on this day or later."""

    @classmethod
    def as_of(cls, python: Interpreter, day: date | None) -> "Installer":
        """The commits of a month share their packages. None is too old for this Python."""
        if day is None:
            return cls(python, None)
        next_month = date(day.year + day.month // 12, day.month % 12 + 1, 1)
        return cls(python, max(next_month, usable_since(python.minor)))

    def uv_pip(
        self, *arguments: str | Path, failure: str, env: Mapping[str, str] | None = None
    ) -> None:
        options, variables = _pip_configuration()
        command = [find_uv_bin(), "pip", *arguments, *options, "--color=never"]
        if self.before:
            command.append(f"--exclude-newer={self.before}T00:00:00Z")
            command += [
                f"--exclude-newer-package={name}={max(day, self.before)}T00:00:00Z"
                for name, day in _EARLIEST.items()
            ]
        with tempfile.TemporaryDirectory() as nowhere:  # so that uv finds no project around it
            run_tool(command, failure=failure, cwd=Path(nowhere), env={**variables, **(env or {})})

    def installed(self, attempts: Mapping[str, Wanted]) -> Path:
        """A virtual environment for the first of these that installs. Each is named for its loss.

        All trees that want the same share it, and so do all that resolve to the same versions.
        """

        def choose(draft: Path) -> None:
            errors: list[InputError] = []
            for loss, wanted in attempts.items():
                try:
                    self._install(self._resolve(wanted, draft))
                except InputError as error:
                    errors.append(error)
                    continue
                if errors:
                    log.warning("%s\nGoing on %s", errors[0], loss)
                return
            raise errors[0]

        key = key_of(self.python.version, self.before, list(attempts.values()))
        return self._install((cached("resolutions", key, choose) / "pins.txt").read_text())

    def _resolve(self, wanted: Wanted, folder: Path) -> str:
        lists = {
            "requirements.in": wanted.requirements,
            "pins.txt": wanted.locked,  # uv keeps the versions that it finds in its output file
            "constraints.in": [*wanted.constraints, _RUNNABLE_PYTEST],
            "overrides.in": wanted.overrides,
        }
        for name, lines in lists.items():
            (folder / name).write_text("".join(f"{line}\n" for line in lines))
        self.uv_pip(
            *("compile", "--quiet", "--no-header", "--no-annotate", folder / "requirements.in"),
            *("--python", self.python.executable, "--output-file", folder / "pins.txt"),
            *("--constraints", folder / "constraints.in", "--overrides", folder / "overrides.in"),
            failure=self._failure("resolve"),
        )
        return (folder / "pins.txt").read_text()

    def _install(self, pins: str) -> Path:
        def install(draft: Path) -> None:
            names = without_credentials(", ".join(pins.splitlines()))
            log.info("installing %s for Python %s", names, self.python.version)
            create_venv(self.python, draft)
            (draft / "pins.txt").write_text(pins)
            self.uv_pip(
                *("install", "--quiet", "--no-deps", "--requirements", draft / "pins.txt"),
                *("--python", draft / "bin/python"),
                failure=self._failure("install"),
            )
            precompile(draft / self.python.site_packages, self.python)

        key = key_of(self.python.executable, self.python.version, pins)
        return cached("packages", key, install)

    def _failure(self, verb: str) -> str:
        when = f" from before {self.before} (the index must give upload times)"
        return (
            f"uv cannot {verb} the dependencies{when if self.before else ''} for Python "
            f"{self.python.version}; choose others with --require or --python"
        )


def create_venv(python: Interpreter, folder: Path) -> None:
    """An empty virtual environment, which can be moved."""
    (folder / python.site_packages).mkdir(parents=True)
    (folder / "bin").mkdir()
    (folder / "lib64").symlink_to("lib")
    for name in ("python", "python3"):
        (folder / "bin" / name).symlink_to(python.executable)
    (folder / "pyvenv.cfg").write_text(
        f"home = {python.executable.parent}\ninclude-system-site-packages = false\n"
    )


@cache
def _pip_configuration() -> tuple[list[str], dict[str, str]]:
    """As options and variables of uv, which reads none of it. The user's own variables win."""
    command = [sys.executable, "-m", "pip", "config", "list"]
    listing = run_tool(command, failure="pip cannot read its configuration").stdout.decode()
    given = dict(line.split("=", 1) for line in listing.splitlines())
    settings = {
        key.removeprefix(section): " ".join(ast.literal_eval(value).split())
        for section in ("global.", "install.", ":env:.")
        for key, value in given.items()
        if key.startswith(section)
    }
    variables = {_PIP_SETTINGS[key]: settings[key] for key in settings.keys() & _PIP_SETTINGS}
    if "find-links" in settings:
        variables["UV_FIND_LINKS"] = settings["find-links"].replace(" ", ",")
    if "extra-index-url" in settings:
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # as pip does: all indexes are equal
    no_index = settings.get("no-index", "").lower() in ("1", "true", "yes", "on")
    unset = {name: value for name, value in variables.items() if name not in os.environ}
    return ["--no-index"] * no_index, {**unset, "GIT_TERMINAL_PROMPT": "0"}
