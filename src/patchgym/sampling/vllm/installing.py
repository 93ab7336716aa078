"""An environment for vLLM alone, where its pins cannot clash with the trainer's packages."""

import fcntl
import importlib.metadata
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from patchgym.errors import PatchgymError, install_command
from patchgym.settings import cache_dir

SERIES = "0.32"  # the extension uses vLLM's internals, which change with each
HOW_TO_INSTALL = (
    "Run `patchgym install-vllm`, which gives it an environment of its own, "
    f"or in the patchgym checkout: {install_command('vllm')}"
)
_READY = "ready"


def find_vllm() -> str | None:
    """The interpreter that has it: that of its own environment, or else this one."""
    if (_own_folder() / _READY).exists():
        return str(_own_folder() / "bin" / "python")
    with suppress(importlib.metadata.PackageNotFoundError):
        if importlib.metadata.version("vllm").startswith(f"{SERIES}."):
            return sys.executable
    return None


def install_vllm(requirements: Sequence[str] = (), folder: Path | None = None) -> Path:
    """Returns the interpreter. It is built in place, as an environment cannot be moved."""
    folder = folder or _own_folder()
    folder.parent.mkdir(parents=True, exist_ok=True)
    python = folder / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", str(python), "install", "--no-compile"]
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / _READY).unlink(missing_ok=True)
        for command in (
            [sys.executable, "-m", "venv", "--without-pip", str(folder)],
            [*pip, *(requirements or [f"vllm=={SERIES}.*"])],
            [str(python), "-P", "-c", "import vllm"],
        ):
            if subprocess.call(command, stdout=sys.__stderr__):
                raise PatchgymError(
                    f"vLLM could not be installed in {folder}. Mend what is told above, "
                    "and run this again"
                )
        (folder / _READY).touch()
    return python


def _own_folder() -> Path:
    return cache_dir() / f"vllm-{SERIES}"
