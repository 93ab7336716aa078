"""Runs pip, git and the like on this machine, and lets none outlive the work that needs it."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from patchgym.errors import InputError, PatchgymError, without_credentials
from patchgym.files import NO_ROOM, DiskFullError
from patchgym.settings import cache_dir

Result = TypeVar("Result")

TOOL_TIMEOUT_S = 3600
_CANCELLED: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)
_OFFLINE = re.compile(
    r"(?i)connection (broken|refused|timed out)|could not resolve host|error sending request"
)
# A process group would be simpler, but ssh could not ask for a passphrase from one.
_KILL_TREE = """
import contextlib, psutil, sys
tree = [psutil.Process(int(sys.argv[1]))]
for process in tree:
    with contextlib.suppress(psutil.Error):
        process.suspend()
        tree += process.children()
for process in tree:
    with contextlib.suppress(psutil.Error):
        process.kill()
"""


async def in_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    """As `asyncio.to_thread`, but cancelling it ends the tools that `work` runs."""
    token = _CANCELLED.set(cancelled := threading.Event())
    try:
        return await asyncio.to_thread(work, *arguments)
    finally:
        cancelled.set()
        _CANCELLED.reset(token)


def run_tool(
    argv: Sequence[str | Path],
    *,
    failure: str | None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """Run a program on this machine. `failure` says what its failing means; None allows it."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHON", "PYTEST_", "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX"))
    }
    try:
        tool = subprocess.Popen(
            argv,
            cwd=cwd,
            env={**inherited, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    except FileNotFoundError:
        raise PatchgymError(f"{argv[0]} is not installed; install it and try again") from None
    with tool, _on_lifeline(tool):
        stdout, stderr = _output_of(tool, str(argv[0]))
    if tool.returncode and NO_ROOM.search((stdout + stderr).decode(errors="replace")):
        raise DiskFullError(f"the cache, {cache_dir()}, or to {tempfile.gettempdir()}")
    result = subprocess.CompletedProcess(argv, tool.returncode, stdout, stderr)
    if result.returncode and failure:
        raise tool_error(failure, result)
    return result


def tool_error(failure: str, result: subprocess.CompletedProcess[bytes]) -> PatchgymError:
    output = without_credentials((result.stderr or result.stdout).decode(errors="replace").strip())
    ending = "\n".join(f"  {line[:300]}" for line in output.splitlines()[-8:])
    if result.returncode < 0:
        return PatchgymError(f"{result.args[0]} was ended by signal {-result.returncode}\n{ending}")
    if _OFFLINE.search(output):
        return PatchgymError(f"a download failed; check the network and try again\n{ending}")
    return InputError(f"{without_credentials(failure)}\n{ending}")


def _output_of(tool: subprocess.Popen[bytes], name: str) -> tuple[bytes, bytes]:
    deadline, output = time.monotonic() + TOOL_TIMEOUT_S, None
    while output is None:
        with suppress(subprocess.TimeoutExpired):
            output = tool.communicate(timeout=0.1)
        # Also if it has ended: after Ctrl-C, its work must not be taken for whole.
        if (cancelled := _CANCELLED.get()) and cancelled.is_set():
            raise PatchgymError(f"{name} was stopped")
        if time.monotonic() > deadline:
            raise PatchgymError(f"{name} did not finish in {TOOL_TIMEOUT_S} s")
    return output


@contextmanager
def _on_lifeline(tool: subprocess.Popen[bytes]) -> Iterator[None]:
    """A watcher kills the tool and its children if we leave it running, as after `kill -9`."""
    kill = [sys.executable, "-P", "-c", _KILL_TREE, str(tool.pid)]
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _ || exec "$@"', "watcher", *kill],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watcher:
        try:
            yield
        finally:
            watcher.communicate(b"" if tool.poll() is None else b"ended\n")
            tool.kill()  # in case the watcher itself was killed
