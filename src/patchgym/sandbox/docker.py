"""Sandboxes as containers, on this machine's Docker or on several others over SSH."""

import asyncio
import contextlib
import csv
import io
import os
import posixpath
import re
import shutil
import subprocess
import tarfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from subprocess import PIPE
from typing import IO, Any

from pydantic import Field, field_validator, model_validator

from patchgym import settings
from patchgym.errors import FaultError, InputError, PatchgymError, Stage
from patchgym.protocols import Sandbox
from patchgym.records import Environment, Lease, SandboxSpec
from patchgym.sandbox.images import BARE_IMAGE, context_archive, context_digest
from patchgym.sandbox.leases import from_label, to_label
from patchgym.sandbox.outside import Outside
from patchgym.sandbox.pipes import BOOTSTRAP, ProcessPipes, run_program
from patchgym.sandbox.session import Session

LABEL = "patchgym.lease"
REST_S = 60  # for so long after a failed start, a host is the last choice
COPY_S, COPY_BYTES = 600, 2 << 30  # for a tree that has to be read through the daemon


class HostSettings(settings.Settings):
    url: str
    """Such as `ssh://user@host`. Empty is the daemon that `docker` itself would use."""
    capacity: int = Field(default=32, ge=1)
    """How many sandboxes it runs at once."""

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        if url and not url.startswith(("ssh://", "unix://", "tcp://")):
            raise ValueError(f"{url!r} is not a daemon's address; write it as ssh://user@host")
        return url


@dataclass
class Host:
    url: str
    capacity: int
    held: set[str] = field(default_factory=set)
    failed_at: float = float("-inf")
    # By default sshd drops connections once ten are logging in, and a start makes several.
    starting: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(4))

    @property
    def is_here(self) -> bool:
        return (self.url or os.environ.get("DOCKER_HOST") or "unix://").startswith("unix://")

    def reluctance(self) -> tuple[bool, bool, float]:
        share = len(self.held) / self.capacity
        return share >= 1, time.monotonic() < self.failed_at + REST_S, share

    def command(self, *arguments: str) -> list[str]:
        if shutil.which("docker") is None:
            raise PatchgymError("docker is not on PATH; install it (apt install docker.io)")
        return ["docker", *(["--host", self.url] if self.url else []), *arguments]

    async def docker(
        self, stage: Stage, *arguments: str, stdin: bytes | int = b"", within_s: float | None = 120
    ) -> str:
        """What the client printed. `stdin` is bytes or a descriptor."""
        status, out, errors = await run_program(self.command(*arguments), within_s, stdin)
        if status == 0:
            return out.decode().strip()
        cause = (out + errors).decode(errors="replace").strip()[-1500:]
        raise FaultError(stage, f"docker {arguments[0]} on {self.url or 'this machine'}: {cause}")

    async def pin(self, image: str) -> str | None:
        """The image's digest in its registry, else its id; None if the host does not have it."""
        form = "{{if .RepoDigests}}{{index .RepoDigests 0}}{{else}}{{.Id}}{{end}}"
        with contextlib.suppress(FaultError):
            return await self.docker("setup", "image", "inspect", "--format", form, "--", image)
        return None

    async def leases(self, *options: str) -> list[Lease]:
        form = f'{{{{.Label "{LABEL}"}}}}'
        listed = await self.docker(
            "transport", "ps", f"--filter=label={LABEL}", "--format", form, *options
        )
        return [lease for line in listed.splitlines() if (lease := from_label(line))]


class Docker:
    images_only = True

    class Settings(settings.Settings):
        hosts: tuple[HostSettings, ...] = (HostSettings(url=""),)
        """The daemons: each a URL, or a table of `url` and `capacity`."""
        image: str = BARE_IMAGE
        """For tasks that name none."""
        base_image: str | None = None
        """What a source's environment is built on. By default its language's official image."""
        run_options: tuple[str, ...] = ()
        """More for `docker run`, such as `--cpus=2`, `--runtime=runsc` or `--storage-opt`."""
        build_network: str = "default"
        """The network of `docker build`."""

    def __init__(self, settings: Settings) -> None:
        if not settings.hosts:
            raise InputError("sandbox.hosts is empty; name a host, or remove the key")
        self.settings, self.base_image = settings, settings.base_image
        if "hosts" in settings.model_fields_set:  # else `sandbox.capacity` is the only limit
            self.capacity = sum(host.capacity for host in settings.hosts)
        self._hosts = [Host(host.url, host.capacity) for host in settings.hosts]
        self.shares_cores = all(host.is_here for host in self._hosts)
        self._started: dict[str, ProcessPipes] = {}

    async def start(self, spec: SandboxSpec, lease: Lease) -> Sandbox:
        host = min(self._hosts, key=Host.reluctance)
        mounts = spec.mounts if host.is_here else {}
        memory = f"{spec.limits.memory_mb}m"
        argv = host.command(
            *("run", "--interactive", "--rm", "--init=false", "--log-driver=none", "--user=0"),
            *(f"--name=patchgym-{lease.id}", f"--label={LABEL}={to_label(lease)}"),
            *(f"--memory={memory}", f"--memory-swap={memory}", "--hostname=sandbox"),
            *(f"--pids-limit={spec.limits.processes}", "--security-opt=no-new-privileges"),
            *("--cap-drop=NET_RAW", "--cap-drop=MKNOD", "--no-healthcheck", "--entrypoint=bash"),
            "--network=none",
            *(
                "--mount=" + _csv(["type=bind", "readonly", f"src={path.absolute()}", f"dst={at}"])
                for at, path in mounts.items()
            ),
            *(*self.settings.run_options, "--", spec.image or self.settings.image, *BOOTSTRAP),
        )
        host.held.add(lease.id)
        try:
            async with host.starting:
                pipes = self._started[lease.id] = await ProcessPipes.spawn(argv)
                session = await Session.open(
                    pipes,
                    spec,
                    lease,
                    lambda: host.leases("--filter=status=running"),
                    copies={} if mounts else spec.mounts,
                )
        except FaultError:
            host.failed_at = time.monotonic()
            raise
        name = f"patchgym-{lease.id}"
        session.outside = Outside(
            partial(_end_processes, host, name), copy_out=partial(_copy_out, host, name)
        )
        return session

    async def release(self, lease: Lease) -> None:
        hosts = [host for host in self._hosts if lease.id in host.held] or self._hosts
        try:
            if pipes := self._started.pop(lease.id, None):
                # The client is left to finish, or it might create the container after we looked.
                pipes.hang_up()
                if await pipes.ended(20) and pipes.process.returncode == 0:
                    return  # with --rm, it ends only once the container is removed
                pipes.kill()
            await asyncio.gather(*(_remove(host, lease) for host in hosts))
        finally:
            for host in hosts:
                host.held.discard(lease.id)

    async def leases(self) -> list[Lease]:
        listed = await asyncio.gather(*(host.leases("--all") for host in self._hosts))
        return list(dict.fromkeys(lease for leases in listed for lease in leases))

    async def prepare_image(self, environment: Environment) -> str:
        """The first host pulls or builds it, and the others get those very bytes."""
        first, *others = self._hosts
        name = environment.image or f"patchgym-build:{context_digest(environment.context)}"
        if (pinned := await first.pin(name)) is None:
            if environment.image:
                await first.docker("setup", "pull", "--quiet", "--", name, within_s=None)
            else:
                options = f"--network={self.settings.build_network}", "--force-rm", f"--tag={name}"
                archive = context_archive(environment.context)
                await first.docker("setup", "build", *options, "-", stdin=archive, within_s=None)
            pinned = await first.pin(name)
        if pinned is None:
            raise FaultError("setup", f"the image {name} was removed as soon as it was made")
        await asyncio.gather(*(_spread(pinned, first, host) for host in others))
        return pinned


async def _end_processes(host: Host, name: str) -> None:
    with contextlib.suppress(FaultError):  # then the supervisor stays silent, which is a fault
        await host.docker("transport", "exec", name, "bash", "-c", "kill -9 -1")


async def _copy_out(host: Host, name: str, path: str, root: Path) -> None:
    """The daemon packs it, whatever became of the container's programs."""
    folder = root / posixpath.dirname(path).lstrip("/")
    argv = ["timeout", str(COPY_S), *host.command("cp", f"{name}:{path}", "-")]

    def copy() -> None:
        with subprocess.Popen(argv, stdout=PIPE, stderr=PIPE, start_new_session=True) as client:
            assert client.stdout
            if not _extract(client.stdout, folder):
                client.terminate()
                return
            cause = client.communicate()[1].decode(errors="replace").strip()
        if client.returncode and not re.search("not find the file|container:path", cause):
            raise FaultError("transport", f"docker cp of {path}: {cause or 'no answer in time'}")

    await asyncio.to_thread(copy)


def _extract(archive: IO[bytes], folder: Path) -> bool:
    """Whether there was room for all its regular files."""
    room = COPY_BYTES
    with contextlib.suppress(tarfile.ReadError), tarfile.open(fileobj=archive, mode="r|") as tar:
        for member in tar:
            if (room := room - member.size - 4096) < 0:
                return False
            if (member.isreg() or member.islnk()) and len(member.name) < 1000:
                with contextlib.suppress(tarfile.FilterError, tarfile.StreamError, KeyError):
                    tar.extract(member, folder, filter="data")
    return True


async def _remove(host: Host, lease: Lease) -> None:
    name = f"patchgym-{lease.id}"
    for _ in range(100):
        if not await host.docker("cleanup", "ps", "--all", "--quiet", f"--filter=name=^{name}$"):
            return
        with contextlib.suppress(FaultError):  # the daemon may be removing it already
            await host.docker("cleanup", "rm", "--force", "--volumes", name)
        await asyncio.sleep(0.1)
    raise FaultError("cleanup", f"the container {name} cannot be removed")


async def _spread(image: str, source: Host, target: Host) -> None:
    if await target.pin(image):
        return
    if "@" in image:
        await target.docker("setup", "pull", "--quiet", "--", image, within_s=None)
        return
    receiving, sending = os.pipe()
    with open(receiving, "rb"):
        with open(sending, "wb"):
            save = await asyncio.create_subprocess_exec(
                *source.command("save", image), stdout=sending
            )
        await target.docker("setup", "load", stdin=receiving, within_s=None)
    await save.wait()


def _csv(fields: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()
