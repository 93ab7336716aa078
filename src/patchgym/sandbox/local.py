"""What the providers that run on this machine share: a lease is a label on a command line."""

import asyncio
import contextlib
import os
from collections.abc import Mapping, Sequence
from functools import partial
from signal import SIGKILL, SIGSTOP

import psutil

from patchgym.errors import FaultError, InputError
from patchgym.records import Lease, SandboxSpec
from patchgym.sandbox.leases import from_label, is_alive, to_label
from patchgym.sandbox.outside import Outside
from patchgym.sandbox.pipes import BOOTSTRAP, ProcessPipes

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class LocalProvider:
    name: str
    shares_cores = True

    def __init__(self) -> None:
        self._started: dict[str, ProcessPipes] = {}

    async def release(self, lease: Lease) -> None:
        pipes = self._started.pop(lease.id, None)
        if pipes:
            pipes.hang_up()
            if await pipes.ended(1) and pipes.process.returncode == 0:
                return
        doomed: list[psutil.Process] = []
        for process in self.processes().get(lease, []):
            with contextlib.suppress(psutil.NoSuchProcess):
                doomed += [process, *process.children(recursive=True)]
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for _ in range(3000):
            if not any(is_alive(process.pid) for process in doomed) and (
                pipes is None or await pipes.ended(0.01)
            ):
                return
            await asyncio.sleep(0.01)
        raise FaultError("cleanup", f"processes of sandbox {lease.id} survive being killed")

    async def leases(self) -> list[Lease]:
        return list(self.processes())

    def processes(self) -> dict[Lease, list[psutil.Process]]:
        """The processes that carry one of our labels, and that we may end."""
        found: dict[Lease, list[psutil.Process]] = {}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                tag, label = ["", "", *process.cmdline()][-2:]
                lease = from_label(label) if tag == f"patchgym-{self.name}" else None
                if lease and os.getuid() in (0, process.uids().real):
                    found.setdefault(lease, []).append(process)
        return found

    async def _spawn(
        self, bash: Sequence[str], lease: Lease, env: Mapping[str, str], fds: Sequence[int] = ()
    ) -> ProcessPipes:
        argv = [*bash, *BOOTSTRAP, f"patchgym-{self.name}", to_label(lease)]
        pipes = await ProcessPipes.spawn(argv, {"PATH": PATH, "LANG": "C.UTF-8", **env}, fds)
        self._started[lease.id] = pipes
        return pipes

    def _outside(self, supervisor: int, root: str) -> Outside:
        end_processes = partial(asyncio.to_thread, _kill_below, supervisor)
        return Outside(end_processes, root if os.access(root, os.R_OK) else None)

    def _refuse_image(self, spec: SandboxSpec) -> None:
        if spec.image:
            raise InputError(
                f"the {self.name} sandbox cannot run the image {spec.image}; "
                "use --set sandbox.name=docker, or modal"
            )


def _kill_below(pid: int) -> None:
    """Stopped first, they cannot fork faster than they are killed."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for signal in (SIGSTOP, SIGSTOP, SIGKILL):
            for process in psutil.Process(pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal)
