"""Finds a Python of the wanted version on this machine."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from patchgym.environments.tools import run_tool
from patchgym.errors import InputError

_PROBE = (
    "import json, os, sys; print(json.dumps([os.path.realpath(sys.executable), "
    "sys.base_prefix, '%d.%d.%d' % sys.version_info[:3]]))"
)


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    prefix: Path
    version: str

    @property
    def site_packages(self) -> str:
        """Relative to a virtual environment."""
        return f"lib/python{self.version.rpartition('.')[0]}/site-packages"


def find_interpreter(version: str | None, supported: str = "") -> Interpreter:
    """The Python of this version, or else the first one that the project supports."""
    if version is not None and not re.fullmatch(r"3\.\d+(\.\d+)?", version):
        raise InputError(f"python {version!r}: give a version, such as 3.12")
    try:
        wanted = SpecifierSet(f"=={version}.*" if version else supported)
    except InvalidSpecifier:
        raise InputError(
            f"the source requires the Python {supported!r}, which is no version range; "
            'write it as in ">=3.9", or choose one with --python'
        ) from None
    seen = set()
    for candidate in _candidates(version):
        if found := _probe(candidate):
            if found.version in wanted:
                return found
            seen.add(found.version)
    raise InputError(
        f"no Python {version or wanted} is on PATH, in pyenv or in uv"
        + (f" (found: {', '.join(sorted(seen))})" if seen else "")
        + f". Install one, as with `uv python install {version or 'VERSION'}`, or choose another"
    )


def _candidates(version: str | None) -> Iterator[str]:
    yield sys.executable
    minors = [version.split(".")[1]] if version else [str(minor) for minor in range(20, 6, -1)]
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for minor in minors:
        yield from map(str, sorted(pyenv.glob(f"versions/3.{minor}.*/bin/python"), reverse=True))
        yield from filter(
            None, (shutil.which(f"python3.{minor}", path=p) for p in os.get_exec_path())
        )
    if shutil.which("uv"):
        found = run_tool(["uv", "python", "find", "--no-project", version or "3"], failure=None)
        yield from os.fsdecode(found.stdout).splitlines()


@cache
def _probe(executable: str) -> Interpreter | None:
    result = run_tool([executable, "-I", "-c", _PROBE], failure=None)
    if result.returncode:  # such as a pyenv shim of a version that is not selected
        return None
    path, prefix, version = json.loads(result.stdout)
    if not Path(path).is_relative_to(Path(prefix).resolve()):  # a virtual environment's own copy
        path = Path(prefix, "bin", f"python{version.rpartition('.')[0]}").resolve()
    return Interpreter(Path(path), Path(prefix).resolve(), version)
