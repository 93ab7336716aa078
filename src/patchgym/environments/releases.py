"""Unpacks a release's source distribution, with the user's pip configuration.

pip cannot fetch one without starting its build, which is slow and runs its code. So pip gets an
environment in which no build hook can start, and fails right after unpacking.
"""

import sys
import tarfile
import venv
from pathlib import Path

from patchgym.environments.tools import run_tool, tool_error

# To install no build backend is not enough: a project can ship its own.
_NO_HOOKS = "import os, sys; sys.argv[0].endswith('_in_process.py') and os._exit(1)\n"


def unpack_release(release: str, scratch: Path) -> Path:
    """The root of `name==version`, somewhere in `scratch`."""
    empty = scratch / "empty"
    venv.create(empty, symlinks=True)
    (next(empty.glob("lib/*/site-packages")) / "no_hooks.pth").write_text(_NO_HOOKS)
    pip = [sys.executable, "-m", "pip", "--python", str(empty), "download"]
    flags = "--no-deps --no-binary :all: --no-build-isolation --use-pep517 --no-clean --no-input"
    result = run_tool(
        [*pip, *flags.split(), "--ignore-requires-python", "--", release],
        failure=None,
        cwd=scratch,
        env={"TMPDIR": str(scratch)},
    )
    for archive in scratch.glob("*.tar.gz"):
        with tarfile.open(archive) as files:
            files.extractall(scratch / "unpacked", filter="data")
    for found in (*scratch.glob("unpacked/*/PKG-INFO"), *scratch.glob("pip-download-*/*/PKG-INFO")):
        return found.parent
    remedy = "Check the name and version, or give the project's git URL"
    raise tool_error(f"pip finds no source distribution of pypi:{release}. {remedy}", result)


def releases_of(name: str) -> list[str]:
    """Newest first, without pre-releases and those that were yanked."""
    pip = [sys.executable, "-m", "pip", "index", "versions", "--ignore-requires-python"]
    result = run_tool([*pip, "--", name], failure=f"pip finds no release of pypi:{name}")
    listing = result.stdout.decode().partition("Available versions: ")[2]
    return listing.partition("\n")[0].split(", ")
