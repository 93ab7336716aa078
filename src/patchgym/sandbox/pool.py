"""Hands out sandboxes under leases, and sees to it that each is gone afterwards."""

import asyncio
import dataclasses
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Self

from pydantic import Field, model_validator

from patchgym import plugins
from patchgym.errors import FaultError, InputError, PatchgymError, cleaning_up, faults_as
from patchgym.plugins import Choice
from patchgym.protocols import Sandbox, SandboxProvider
from patchgym.records import Environment, Lease, SandboxSpec
from patchgym.records.sandbox import Limits
from patchgym.sandbox.images import context_digest
from patchgym.sandbox.leases import is_abandoned, new_lease
from patchgym.sandbox.session import Session
from patchgym.sandbox.variables import allowed
from patchgym.settings import Settings, suggest

LONGEST_LEASE_S = 86_400


class SandboxSettings(Choice):
    """Where untrusted commands run. Other keys belong to the provider."""

    name: str = "bubblewrap"
    """`bubblewrap`, `docker`, `modal`, `unsafe-host`, or a plugin."""
    ttl_s: float = Field(default=3600.0, gt=0, le=LONGEST_LEASE_S)
    """Seconds after which a sandbox ends, unless an episode that runs in it renews the lease."""
    idle_timeout_s: float | None = Field(default=None, gt=0, le=LONGEST_LEASE_S)
    """Seconds without a command after which it ends. Follows `ttl_s` unless set."""
    limits: Limits = Limits()
    """What one sandbox may use."""
    env: tuple[str, ...] = ()
    """Variables that are passed in: names, and prefixes that end in `_` or `*`."""
    capacity: int = Field(default=64, ge=1)
    """How many sandboxes may exist at once."""
    max_acquire_failures: int = Field(default=8, ge=1)
    """The run stops when this many sandboxes in a row fail to start."""

    @model_validator(mode="after")
    def _check_provider_keys(self) -> Self:
        """A mistyped key may have been meant for this table or for the provider's.

        A plugin's keys are checked when it is built: reading a stored recipe must load no code.
        """
        if self.options and self.name.lower() in plugins.BUILT_IN["sandbox"]:
            provider = getattr(plugins.find("sandbox", self.name), "Settings", Settings)
            known = {*type(self).model_fields, *provider.model_fields}
            for key in self.options:
                if key.lower().replace("-", "_") not in known:
                    raise ValueError(f"unknown key {key!r}; {suggest(key, known)}")
        return self


class Sandboxes:
    def __init__(self, settings: SandboxSettings | None = None) -> None:
        self.settings = settings or SandboxSettings()
        self.provider: SandboxProvider = plugins.build("sandbox", self.settings)
        offered = getattr(self.provider, "capacity", self.settings.capacity)
        self.capacity: int = min(self.settings.capacity, offered)
        self.shares_cores: bool = getattr(self.provider, "shares_cores", False)
        self.images_only: bool = getattr(self.provider, "images_only", False)
        self.base_image: str | None = getattr(self.provider, "base_image", None)
        self._room = asyncio.Semaphore(self.capacity)
        self._failures = 0
        self._releases: set[asyncio.Task[None]] = set()
        self._images: dict[str, asyncio.Task[str]] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        for preparing in self._images.values():
            preparing.cancel()
        await asyncio.gather(*self._releases, *self._images.values(), return_exceptions=True)

    @asynccontextmanager
    async def lease(self, spec: SandboxSpec, *, renewed: bool = False) -> AsyncIterator[Sandbox]:
        """A fresh sandbox. Its time starts once there is room for it.

        A lease that is `renewed` lasts for as long as we hold it, and `ttl_s` beyond our death.
        """
        settings = self.settings
        env = allowed(os.environ, settings.env) | spec.env
        spec = dataclasses.replace(spec, env=env, limits=settings.limits)
        idle_timeout_s = settings.idle_timeout_s or settings.ttl_s
        async with self._room, AsyncExitStack() as held:
            lease = new_lease(LONGEST_LEASE_S if renewed else settings.ttl_s, idle_timeout_s)
            await held.enter_async_context(cleaning_up(lambda: self._release(lease)))
            sandbox = await self._acquire(spec, lease)
            if renewed and isinstance(sandbox, Session):
                held.callback(asyncio.create_task(self._renew(sandbox, lease)).cancel)
            yield sandbox

    async def _renew(self, session: Session, lease: Lease) -> None:
        while True:
            session.renew(self.settings.ttl_s)
            await asyncio.sleep(min(self.settings.ttl_s, lease.idle_timeout_s) / 4)

    async def prepare_image(self, environment: Environment) -> str:
        """Pull or build the environment's image, once, and name it by its digest."""
        prepare = getattr(self.provider, "prepare_image", None)
        if prepare is None:
            raise InputError(
                f"this task needs {environment.image or 'an image built from its Dockerfile'}, and "
                f"the {self.settings.name} sandbox runs no images; use --set sandbox.name=docker "
                "(or modal), or import the tasks with --source"
            )
        key = environment.image or context_digest(environment.context)
        if key not in self._images:
            self._images[key] = asyncio.create_task(prepare(environment))
        try:
            with faults_as("setup"):
                return await asyncio.shield(self._images[key])
        except FaultError:
            self._images.pop(key, None)  # the next caller tries again
            raise

    async def reap(self) -> list[Lease]:
        """Remove the sandboxes that have expired or lost their owner."""
        with faults_as("cleanup"):
            abandoned = [lease for lease in await self.provider.leases() if is_abandoned(lease)]
            for lease in abandoned:
                await self.provider.release(lease)
        return abandoned

    async def _acquire(self, spec: SandboxSpec, lease: Lease) -> Sandbox:
        try:
            with faults_as("admission"):
                sandbox = await self.provider.start(spec, lease)
        except FaultError as error:
            self._failures += 1
            if self._failures >= self.settings.max_acquire_failures:
                raise PatchgymError(
                    f"{self._failures} {self.settings.name} sandboxes in a row failed to start; "
                    f"the last: {error.cause}. Run `patchgym doctor` to check the provider"
                ) from error
            if error.stage == "transport":
                raise FaultError("admission", error.cause) from error
            raise
        self._failures = 0
        return sandbox

    async def _release(self, lease: Lease) -> None:
        """Goes on even if the caller is cancelled meanwhile."""
        releasing = asyncio.create_task(self.provider.release(lease))
        self._releases.add(releasing)
        releasing.add_done_callback(self._releases.discard)
        await asyncio.shield(releasing)
