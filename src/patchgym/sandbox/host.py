"""No sandbox at all: commands run as you, with your files and your network."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from patchgym.errors import FaultError
from patchgym.protocols import Sandbox
from patchgym.records import Lease, SandboxSpec
from patchgym.sandbox.local import PATH, LocalProvider
from patchgym.sandbox.session import Session

log = logging.getLogger(__name__)


class UnsafeHost(LocalProvider):
    """Each lease gets a temporary folder. Nothing is mounted: a mount must name its own path."""

    name = "unsafe-host"

    def __init__(self) -> None:
        super().__init__()
        log.warning("sandbox.name is unsafe-host: generated code runs as you, with no isolation")

    async def start(self, spec: SandboxSpec, lease: Lease) -> Sandbox:
        self._refuse_image(spec)
        folder = _folder(lease)
        folder.mkdir(mode=0o700)
        workdir = str(folder / (Path(spec.workdir).name or "work"))
        env = {"HOME": str(folder / ".home"), "TMPDIR": str(folder / ".tmp")}
        for path in env.values():
            os.mkdir(path)
        bash = shutil.which("bash", path=PATH) or "bash"
        pipes = await self._spawn([bash], lease, env | {"PATCHGYM_WORKDIR": workdir})
        session = await Session.open(
            pipes,
            dataclasses.replace(spec, workdir=workdir),
            lease,
            self.leases,
            ulimits=f"-d {spec.limits.memory_mb << 10}",
            scratch=str(folder),
        )
        session.outside = self._outside(pipes.process.pid, "/")
        return session

    async def release(self, lease: Lease) -> None:
        await super().release(lease)
        folder = _folder(lease)
        if folder.exists():  # the supervisor was killed before it could tidy up
            for process in psutil.process_iter():
                with contextlib.suppress(psutil.Error):
                    if Path(process.environ().get("PATCHGYM_WORKDIR", "")).parent == folder:
                        process.kill()
            argv = ["sh", "-c", 'chmod -R u+rwx "$0"; rm -rf "$0"', str(folder)]
            await asyncio.to_thread(subprocess.run, argv, capture_output=True, check=False)
        if folder.exists():
            raise FaultError("cleanup", f"cannot remove {folder}")


def _folder(lease: Lease) -> Path:
    return Path(tempfile.gettempdir()).resolve() / f"patchgym-{lease.id}"
