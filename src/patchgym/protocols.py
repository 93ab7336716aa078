"""The extension surface: SandboxProvider, AgentProgram, Grader and Sampler.

Sandbox, Model and Weights are the handles that those four are given. Anything here raises
FaultError when the infrastructure fails, and never for something that the agent did.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from patchgym.records import (
    Grade,
    Lease,
    Message,
    ProcessResult,
    Reply,
    Sample,
    SampleRequest,
    SandboxSpec,
    ShellResult,
    Submission,
    Task,
    Tool,
    Try,
)

if TYPE_CHECKING:
    from torch import Tensor

ConnectionHandler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class Sandbox(Protocol):
    """A running sandbox. Relative paths start at `workdir`."""

    workdir: str

    async def run(self, command: str, *, timeout_s: float | None = None) -> ShellResult:
        """Run in the long-lived shell, whose directory and variables carry over."""

    async def exec(
        self,
        argv: Sequence[str],
        *,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
        max_bytes: int | None = None,
    ) -> ProcessResult:
        """Run a program in `workdir`, untouched by the shell's state, and keep its bytes."""

    async def read(self, path: str, *, max_bytes: int | None = None) -> bytes:
        """Raises OSError for a file that is missing, not regular or too large."""

    async def write(self, path: str, data: bytes) -> None:
        """Creates the parent folders. Raises OSError where the sandbox refuses."""

    async def stop_processes(self) -> None:
        """End everything that commands left running. Files stay."""

    def relay(self, handler: ConnectionHandler) -> AbstractAsyncContextManager[int]:
        """Open a loopback port inside, and hand each connection to `handler` on our side."""


class SandboxProvider(Protocol):
    async def start(self, spec: SandboxSpec, lease: Lease) -> Sandbox:
        """Label it with the lease at creation, and have it end by `lease.expires_at`."""

    async def release(self, lease: Lease) -> None:
        """Return only once it is gone. Safe to call twice, or after a failed start."""

    async def leases(self) -> list[Lease]:
        """Every sandbox there that patchgym started, in any process."""


class Model(Protocol):
    """The policy, as one episode sees it. Every answer is recorded as a Call."""

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        max_tokens: int | None = None,
    ) -> Reply:
        """Raises BudgetSpent when the episode may make no more calls, or this one cannot fit."""

    def room(self, messages: Sequence[Message], *, tools: Sequence[Tool] = ()) -> int:
        """How many tokens of the context this prompt would leave."""

    def note_unparsed(self, reply: Reply) -> None:
        """Say that this reply held no tool call or edit that could be read. It is only counted."""

    @property
    def can_score(self) -> bool: ...

    async def score(
        self, messages: Sequence[Message], replies: Sequence[str], *, base: bool = False
    ) -> list[tuple[float, ...]]:
        """The log-probs of each reply's tokens, or none where it cannot be scored. No Call.

        With `base`, they are those of the base model, without an adapter or any training.
        """

    def note(self, tried: Try) -> None:
        """Record what became of a candidate after the latest call. The model is not told."""


class AgentProgram(Protocol):
    """Works on a task. Returns its answer where the task asks for a text, such as a flag."""

    async def __call__(self, task: Task, sandbox: Sandbox, model: Model, /) -> str | None: ...


FreshSandbox = Callable[[], AbstractAsyncContextManager[Sandbox]]


class Grader(Protocol):
    async def stage(self, task: Task, sandbox: Sandbox) -> Task:
        """Turn a fresh sandbox into the place where the agent stands.

        Returns the task as this episode has it, with any secrets made for it.
        """

    async def freeze(self, task: Task, sandbox: Sandbox, answer: str | None) -> Submission:
        """Copy the agent's work out as bytes. Its processes have been stopped."""

    async def grade(self, task: Task, submission: Submission, fresh: FreshSandbox) -> Grade:
        """`fresh()` leases a new sandbox of the task's environment, not yet staged."""


class Weights(Protocol):
    """The learner's current weights, whole, however they are sharded."""

    @property
    def is_adapter(self) -> bool: ...

    def save_adapter(self, folder: Path) -> None:
        """Write the LoRA adapter in peft's format."""

    def buckets(self, max_bytes: int) -> Iterator[dict[str, Tensor]]:
        """Every tensor that training changes, LoRA merged into a copy, by its name in the
        plain text model. A bucket is gathered when asked for, and freed by the next."""


class Sampler(Protocol):
    """Starts out serving the loaded model as version 0."""

    async def start(self) -> None: ...

    async def sample(self, request: SampleRequest) -> Sample:
        """Requests made in one turn of the event loop start in one batch, in that order."""

    async def forget(self) -> None:
        """Drop cached prefixes, so that what follows does not depend on what came before."""

    async def pause(self) -> None:
        """Give device memory to the learner. Sampling is closed until the next `publish`."""

    async def publish(self, weights: Weights, version: int) -> None:
        """Serve these weights. If this fails, the version stays and sampling stays closed."""

    async def close(self) -> None: ...
