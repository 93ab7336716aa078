"""Finds a Python of the wanted version on this machine, or has uv fetch it."""

import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cache
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from uv import find_uv_bin

from patchgym.environments.cache import REFUSAL
from patchgym.environments.tools import run_tool, tool_error
from patchgym.errors import InputError

log = logging.getLogger(__name__)

OLDEST_MINOR = 7  # that is chosen unasked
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
    def minor(self) -> int:
        return int(self.version.split(".")[1])

    @property
    def site_packages(self) -> str:
        """Relative to a virtual environment."""
        return f"lib/python{self.version.rpartition('.')[0]}/site-packages"


def find_interpreter(version: str | None, supported: str = "") -> Interpreter:
    """The installed Python of this version, or else the first one that the project supports."""
    wanted, seen = _wanted(version, supported), set()
    for found in _installed(version):
        if found.version in wanted:
            return found
        seen.add(found.version)
    raise InputError(
        f"no Python {version or wanted} is on PATH, in pyenv or in uv"
        + (f" (found: {', '.join(sorted(seen))})" if seen else "")
        + f". Install one, as with `uv python install {version or 'VERSION'}`, or choose another"
    )


@cache
def choose_interpreter(
    version: str | None, supported: str, preferred: int | None, as_of: date | None
) -> Interpreter:
    """`version`, or else the one that suits the project and its time. uv fetches a missing one."""
    wanted = _wanted(version, supported)
    if version:
        return _provided(version, wanted) or find_interpreter(version)
    own = sys.version_info.minor
    newest_first = range(own + 5, OLDEST_MINOR - 1, -1)
    minors = [minor for minor in (own, *newest_first) if any(wanted.filter(_patch_versions(minor)))]
    if preferred in minors and (found := _provided(f"3.{preferred}", wanted)):
        return found
    timely = [minor for minor in minors if not as_of or usable_since(minor) <= as_of]
    suitable = timely or sorted(minors)[:1]
    return (
        _first_installed(suitable, wanted)
        or (_provided(f"3.{_to_fetch(suitable, as_of)}", wanted) if suitable else None)
        or _first_installed(sorted(minors), wanted)
        or find_interpreter(None, supported)
    )


def usable_since(minor: int) -> date:
    """When packages had caught up with this version, some months after its release."""
    return date(2012 + minor, 4, 1) if minor > 7 else date(2018, 10, 1)


def _to_fetch(minors: list[int], as_of: date | None) -> int:
    out = [minor for minor in minors if usable_since(minor) <= (as_of or date.today())]
    return out[0] if out else min(minors)


def _patch_versions(minor: int) -> list[str]:
    return [f"3.{minor}.{patch}" for patch in range(30)]


def _wanted(version: str | None, supported: str) -> SpecifierSet:
    if version is not None and not re.fullmatch(r"3\.\d+(\.\d+)?", version):
        raise InputError(f"python {version!r}: give a version, such as 3.12")
    try:
        return SpecifierSet(f"=={version}.*" if version else supported)
    except InvalidSpecifier:
        raise InputError(
            f"the source requires the Python {supported!r}, which is no version range; "
            'write it as in ">=3.9", or choose one with --python'
        ) from None


def _first_installed(minors: list[int], wanted: SpecifierSet) -> Interpreter | None:
    return next(filter(None, (_matching(f"3.{minor}", wanted) for minor in minors)), None)


def _matching(version: str, wanted: SpecifierSet) -> Interpreter | None:
    exact = wanted & f"=={version}.*"
    return next((found for found in _installed(version) if found.version in exact), None)


@cache
def _provided(version: str, wanted: SpecifierSet) -> Interpreter | None:
    if found := _matching(version, wanted):
        return found
    if message := REFUSAL.get():
        raise InputError(message)
    log.info("asking uv for Python %s", version)
    result = run_tool([find_uv_bin(), "python", "install", "--no-bin", version], failure=None)
    if result.returncode:
        log.warning("%s", tool_error(f"uv cannot provide Python {version}", result))
    return _matching(version, wanted)


def _installed(version: str | None) -> Iterator[Interpreter]:
    return filter(None, map(_probe, _candidates(version)))


def _candidates(version: str | None) -> Iterator[str]:
    yield sys.executable
    minors = [version.split(".")[1]] if version else [str(minor) for minor in range(20, 6, -1)]
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for minor in minors:
        yield from map(str, sorted(pyenv.glob(f"versions/3.{minor}.*/bin/python"), reverse=True))
        yield from filter(
            None, (shutil.which(f"python3.{minor}", path=p) for p in os.get_exec_path())
        )
    find = [find_uv_bin(), "python", "find", "--no-project", "--managed-python", version or "3"]
    yield from os.fsdecode(run_tool(find, failure=None).stdout).splitlines()


@cache
def _probe(executable: str) -> Interpreter | None:
    result = run_tool([executable, "-I", "-c", _PROBE], failure=None)
    if result.returncode:  # such as a pyenv shim of a version that is not selected
        return None
    path, prefix, version = json.loads(result.stdout)
    if not Path(path).is_relative_to(Path(prefix).resolve()):  # a virtual environment's own copy
        path = Path(prefix, "bin", f"python{version.rpartition('.')[0]}").resolve()
    return Interpreter(Path(path), Path(prefix).resolve(), version)
