"""The Sandbox protocol, written once for every provider."""

import errno
import math
import os
import posixpath
import signal
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Self

from patchgym.errors import FaultError
from patchgym.protocols import ConnectionHandler
from patchgym.records import Lease, ProcessResult, SandboxSpec, ShellResult
from patchgym.sandbox.channel import PATIENCE_S, Capture, Channel, Request, encode
from patchgym.sandbox.outside import Outside
from patchgym.sandbox.pipes import Pipes, run_program
from patchgym.sandbox.relay import open_relay

MAX_BYTES = 64 << 20  # of a file or of a program's output, unless the caller says otherwise
TRIES = 3  # of a command of our own


def was_killed(status: int) -> bool:
    """By a signal that others send, as a kernel or a daemon does when memory runs out."""
    return status in (128 + signal.SIGKILL, 128 + signal.SIGTERM)


class Session:
    def __init__(self, channel: Channel, spec: SandboxSpec) -> None:
        self.workdir = spec.workdir
        self.on_pulse = channel.on_pulse
        """Each is told once a second, during a command, whether all its processes only wait."""
        self._channel, self._limits = channel, spec.limits

    @property
    def outside(self) -> Outside:
        return self._channel.outside

    @outside.setter
    def outside(self, outside: Outside) -> None:
        self._channel.outside = outside

    @classmethod
    async def open(
        cls,
        pipes: Pipes,
        spec: SandboxSpec,
        lease: Lease,
        leases: Callable[[], Awaitable[list[Lease]]],
        *,
        ulimits: str = "",
        copies: Mapping[str, Path] | None = None,
        scratch: str = "",
    ) -> Self:
        """Take over a bash that runs `BOOTSTRAP`.

        `leases` is the provider's own method, `ulimits` are options of bash's `ulimit` for every
        command, `copies` are the mounts that the provider cannot mount, and `scratch` is a folder
        to remove at the end.
        """

        async def is_running() -> bool:
            return any(found.id == lease.id for found in await leases())

        channel = Channel(pipes, is_running)
        variables = dict(spec.env)
        await channel.boot(
            spec.workdir,
            str(math.ceil(lease.expires_at - time.time())),
            str(math.ceil(lease.idle_timeout_s)),
            variables.pop("PATH", ""),
            f"-f {spec.limits.disk_mb << 10} {ulimits}",
            scratch,
            *_assignments(variables),
        )
        session = cls(channel, spec)
        tree = {spec.workdir: spec.tree} if spec.tree else {}
        for path, source in {**tree, **(copies or {})}.items():
            await session._copy_in(source, path)
        return session

    async def run(self, command: str, *, timeout_s: float | None = None) -> ShellResult:
        half = self._limits.output_bytes // 2
        job = await self._call(
            ["start_command"], Request(Capture(half, half)), timeout_s, encode(command)
        )
        return ShellResult(job.status, job.out.text(), job.timed_out)

    async def exec(
        self,
        argv: Sequence[str],
        *,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
        max_bytes: int | None = None,
    ) -> ProcessResult:
        size = MAX_BYTES if max_bytes is None else max_bytes
        words = ["start_job", "program", *_assignments(env or {}), "--", *argv]
        job = await self._call(words, Request(Capture(size), Capture(size)), timeout_s, stdin)
        truncated = bool(job.out.dropped or job.err.dropped)
        status = job.lost_output or job.status
        return ProcessResult(
            status, bytes(job.out.head), bytes(job.err.head), job.timed_out, truncated
        )

    async def read(self, path: str, *, max_bytes: int | None = None) -> bytes:
        size = MAX_BYTES if max_bytes is None else max_bytes
        job = await self._on_file("read_file", path, size)
        if job.out.dropped:
            raise OSError(errno.EFBIG, f"File is larger than {size} bytes", path)
        return bytes(job.out.head)

    async def write(self, path: str, data: bytes) -> None:
        await self._on_file("write_file", path, 0, data)

    async def stop_processes(self) -> None:
        await self._call(["eval", "sweep; say done 0"], Request(), PATIENCE_S)

    def relay(self, handler: ConnectionHandler) -> AbstractAsyncContextManager[int]:
        return open_relay(self._channel, handler)

    def renew(self, ttl_s: float) -> None:
        """End this long from now, and not before."""
        self._channel.send(["renew", str(math.ceil(ttl_s))])

    async def _on_file(self, function: str, path: str, size: int, data: bytes = b"") -> Request:
        """Killed, it is tried again. If that goes on with the agent's processes gone, a fault."""
        words = ["start_job", function, self._absolute(path), str(size + 1)]
        timeout_s = max(self._limits.command_s, PATIENCE_S)
        for tries in range(2 * TRIES):
            if tries == TRIES:
                await self.stop_processes()
            job = await self._call(words, Request(Capture(size)), timeout_s, data)
            job.status = job.status or job.lost_output
            if not was_killed(job.status) or job.timed_out or self._channel.wrecked:
                _raise_for_file(job, path)
                return job
        raise FaultError("transport", f"something outside keeps killing the transfer of {path}")

    async def _call(
        self, words: Sequence[str], job: Request, timeout_s: float | None, data: bytes = b""
    ) -> Request:
        seconds = self._limits.command_s if timeout_s is None else timeout_s
        return await self._channel.call(words, job, seconds, data)

    def _absolute(self, path: str) -> str:
        if "\0" in path:
            raise OSError(errno.EINVAL, "A path cannot hold a NUL", path)
        return posixpath.join(self.workdir, path)

    async def _copy_in(self, source: Path, path: str) -> None:
        tar = ["tar", "-cf", "-", "-C", str(source), "."]
        status, archive, errors = await run_program(tar, 10 * PATIENCE_S)
        if status == 0:
            words = ["unpack", path, str(len(archive))]
            job = await self._channel.call(words, Request(), 10 * PATIENCE_S, raw=archive)
            if job.status == 0:
                return
            errors = bytes(job.err.head)
        cause = errors.decode(errors="replace").strip()[:500]
        raise FaultError("setup", f"cannot copy {source} into the sandbox: {cause}")


def _assignments(variables: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in variables.items()]


def _raise_for_file(job: Request, path: str) -> None:
    if job.status == errno.EINVAL:
        raise OSError(errno.EINVAL, "Not a regular file", path)
    if job.status in (errno.ENOENT, errno.EISDIR, errno.EACCES):
        raise OSError(job.status, os.strerror(job.status), path)
    if job.status:
        cause = job.err.text().strip().rpartition(": ")[2]
        raise OSError(errno.EIO, cause or f"Ended with status {job.status}", path)
