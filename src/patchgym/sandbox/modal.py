"""Sandboxes on Modal. Tested with Modal's client against a stand-in, never against its service."""

import asyncio
import contextlib
import io
import logging
import math
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

from pydantic import Field

from patchgym import settings
from patchgym.errors import InputError, import_extra
from patchgym.protocols import Sandbox
from patchgym.records import Environment, Lease, SandboxSpec
from patchgym.sandbox.images import BARE_IMAGE, context_archive
from patchgym.sandbox.leases import from_label, to_label
from patchgym.sandbox.pipes import BOOTSTRAP
from patchgym.sandbox.session import Session

log = logging.getLogger(__name__)

# The parts of a lease's label, which is too long for one tag.
TAGS = ("patchgym-lease", "patchgym-owner", "patchgym-expires-at", "patchgym-idle-timeout")
MAX_WRITE = 1 << 20
# PID 1 belongs to Modal, so the supervisor makes a process namespace of its own if it can.
AS_PID_1 = (
    'own="unshare --pid --fork --mount-proc"; $own true || own="setsid -w"; exec $own bash "$@"'
)


class Modal:
    images_only = True

    class Settings(settings.Settings):
        app: str = "patchgym"
        """The Modal app that the sandboxes belong to. It is created if it is missing."""
        image: str = BARE_IMAGE
        """For tasks that name none."""
        base_image: str | None = None
        """What a source's environment is built on. By default its language's official image."""
        cpu: float = Field(default=1.0, gt=0)
        """Cores for each sandbox."""
        tags: dict[str, str] = Field(default_factory=dict)
        """Tags of your own, beside those of the lease."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.base_image = settings, settings.base_image
        self._modal = import_extra("modal", "modal")
        self._app: Any = None
        self._images: dict[str, Any] = {}
        self._created: dict[str, asyncio.Task[Any]] = {}
        self._pipes: dict[str, _ExecPipes] = {}
        self._checked = False

    async def start(self, spec: SandboxSpec, lease: Lease) -> Sandbox:
        # Finished even if we are cancelled, or release might look before the sandbox exists.
        self._created[lease.id] = asyncio.create_task(self._create(spec, lease))
        remote = await asyncio.shield(self._created[lease.id])
        process = await remote.exec.aio("bash", "-c", AS_PID_1, "bash", *BOOTSTRAP, text=False)
        pipes = self._pipes[lease.id] = _ExecPipes(process)
        ulimits = f"-d {spec.limits.memory_mb << 10}"  # so that a hog fails before Modal evicts it
        session = await Session.open(
            pipes, spec, lease, self.leases, ulimits=ulimits, copies=spec.mounts
        )
        if not self._checked and (await session.run("test $PPID = 1")).status:
            log.warning("unshare fails in this sandbox, so an agent can end it and cause a fault")
        self._checked = True
        return session

    async def release(self, lease: Lease) -> None:
        if pipes := self._pipes.pop(lease.id, None):
            pipes.hang_up()
        remotes = None
        if creating := self._created.pop(lease.id, None):
            with contextlib.suppress(Exception):  # `start` has raised it
                remotes = [await creating]
        if remotes is None:
            remotes = await self._list({TAGS[0]: lease.id})
        for remote in remotes:
            errors = self._modal.exception
            already_over = errors.NotFoundError, errors.ConflictError, errors.SandboxTimeoutError
            with contextlib.suppress(*already_over):
                await asyncio.wait_for(remote.terminate.aio(wait=True), 300)
            await remote.detach.aio()

    async def leases(self) -> list[Lease]:
        found = []
        for remote in await self._list({"patchgym": "1"}):
            with contextlib.suppress(self._modal.exception.NotFoundError):
                tags = await remote.get_tags.aio()
                found.append(from_label(",".join(tags.get(name, "") for name in TAGS)))
        return [lease for lease in found if lease]

    async def prepare_image(self, environment: Environment) -> str:
        """Modal's id of a built image names fixed bytes, as a digest does."""
        app = await self._lookup()
        if environment.image:
            return (await self._image(environment.image).build.aio(app)).object_id
        with tempfile.TemporaryDirectory() as folder:
            with tarfile.open(fileobj=io.BytesIO(context_archive(environment.context))) as tar:
                tar.extractall(folder, filter="data")
            image = self._modal.Image.from_dockerfile(
                Path(folder, "Dockerfile"), context_dir=folder
            )
            return (await image.entrypoint([]).build.aio(app)).object_id

    async def _create(self, spec: SandboxSpec, lease: Lease) -> Any:
        lifetime = min(max(math.ceil(lease.expires_at - time.time()), 10), 86_400)
        tags = dict(zip(TAGS, to_label(lease).split(","), strict=True))
        return await self._modal.Sandbox.create.aio(
            *("sleep", str(lifetime + 60)),
            app=await self._lookup(),
            image=self._image(spec.image or self.settings.image),
            tags={**self.settings.tags, **tags, "patchgym": "1"},
            timeout=lifetime,
            idle_timeout=math.ceil(lease.idle_timeout_s),
            cpu=self.settings.cpu,
            memory=(min(512, spec.limits.memory_mb), spec.limits.memory_mb),
            block_network=True,
        )

    def _image(self, name: str) -> Any:
        if name not in self._images:
            images, is_id = self._modal.Image, name.startswith("im-") and name[3:].isalnum()
            self._images[name] = (
                images.from_id(name) if is_id else images.from_registry(name).entrypoint([])
            )
        return self._images[name]

    async def _lookup(self) -> Any:
        try:
            self._app = self._app or await self._modal.App.lookup.aio(
                self.settings.app, create_if_missing=True
            )
        except self._modal.exception.AuthError as error:
            raise InputError(
                "Modal has no token, or refuses it. Run `modal token new`, "
                "or set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET"
            ) from error
        return self._app

    async def _list(self, tags: dict[str, str]) -> list[Any]:
        app = await self._lookup()
        return [found async for found in self._modal.Sandbox.list.aio(app_id=app.app_id, tags=tags)]


class _ExecPipes:
    def __init__(self, process: Any) -> None:
        self._process, self._output = process, aiter(process.stdout)
        self._unsent, self._written = bytearray(), asyncio.Event()
        self._sender = asyncio.create_task(self._send())

    def write(self, data: bytes) -> None:
        self._unsent += data
        self._written.set()

    async def read(self) -> bytes:
        """Raises what broke either direction."""
        reading = asyncio.ensure_future(anext(self._output, b""))
        try:
            await asyncio.wait([reading, self._sender], return_when="FIRST_COMPLETED")
        finally:
            interrupted = reading.cancel()
        if not interrupted:
            return reading.result()
        return b"" if self._sender.cancelled() else self._sender.result()

    async def last_words(self) -> str:
        return "Modal ended it: it was idle, expired, evicted or terminated"

    def hang_up(self) -> None:
        self._sender.cancel()

    async def _send(self) -> bytes:
        while True:
            await self._written.wait()
            self._written.clear()
            while piece := bytes(self._unsent[:MAX_WRITE]):
                del self._unsent[:MAX_WRITE]
                self._process.stdin.write(piece)
                await self._process.stdin.drain.aio()
