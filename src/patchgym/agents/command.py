"""Any command-line agent. It runs inside the sandbox, and reaches only its own gateway."""

import asyncio
import re
import shlex
from pathlib import Path

from pydantic import Field, field_validator

from patchgym import settings
from patchgym.agents.programs import refuse_installed_copy, with_interpreters
from patchgym.errors import FaultError, InputError
from patchgym.gateway.episode import EpisodeResponder
from patchgym.gateway.server import MODEL_NAME, Gateway
from patchgym.protocols import Model, Sandbox
from patchgym.records import ProcessResult, Task

_NO_TIMEOUT_S = 86_400.0  # the episode's own clock and the lease end it sooner
_OUTPUT_BYTES = 2**20
_PLACEHOLDER = re.compile(r"\{(url|key|model|task)\}")
_CLIENT_VARIABLES = {
    "OPENAI_BASE_URL": "{url}/v1",
    "OPENAI_API_KEY": "{key}",
    "ANTHROPIC_BASE_URL": "{url}",
    "ANTHROPIC_API_KEY": "{key}",
}


class CommandAgent:
    class Settings(settings.Settings):
        command: tuple[str, ...] = Field(min_length=1)
        """The program and its arguments, where {url}, {key}, {model} and {task} are filled in.
        One string is split as a shell would split it, but no shell runs."""
        env: dict[str, str] = Field(default_factory=dict)
        """Further variables, with the same placeholders."""
        files: dict[str, str] = Field(default_factory=dict)
        """Files to write in the sandbox first, by path, with the same placeholders."""
        mounts: tuple[Path, ...] = ()
        """Folders of this machine that hold the program, to appear read-only at the same path."""

        @field_validator("command", mode="before")
        @classmethod
        def _split(cls, command: object) -> object:
            return shlex.split(command) if isinstance(command, str) else command

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.mounts = with_interpreters(settings.mounts)

    async def __call__(self, task: Task, sandbox: Sandbox, model: Model) -> str | None:
        refuse_installed_copy(task, self.settings.mounts)
        episode = EpisodeResponder(model)
        async with (
            Gateway(episode, episode.token) as gateway,
            sandbox.relay(gateway.handle) as port,
        ):
            values = {"url": f"http://127.0.0.1:{port}", "key": episode.token}
            values |= {"model": MODEL_NAME, "task": task.brief.replace("\0", "")}
            running = asyncio.ensure_future(self._run(sandbox, values))
            over = asyncio.ensure_future(episode.over.wait())
            try:
                # Once no call can succeed, the program would only sit out its retries.
                await asyncio.wait([running, over], return_when=asyncio.FIRST_COMPLETED)
            finally:
                running.cancel()
                over.cancel()
                await asyncio.gather(running, over, return_exceptions=True)
            failure = None if running.cancelled() else running.exception()
            if problem := episode.fault or failure or episode.spent:
                raise problem
        result = running.result()
        if not episode.answered:
            raise self._never_called(result)
        return await self.answer(result, sandbox)

    async def _run(self, sandbox: Sandbox, values: dict[str, str]) -> ProcessResult:
        def fill(text: str) -> str:
            return _PLACEHOLDER.sub(lambda found: values[found[1]], text)

        for path, text in self.settings.files.items():
            await sandbox.write(path, fill(text).encode())
        return await sandbox.exec(
            [fill(word) for word in self.settings.command],
            stdin=values["task"].encode(),
            env={
                name: fill(text) for name, text in (_CLIENT_VARIABLES | self.settings.env).items()
            },
            timeout_s=_NO_TIMEOUT_S,
            max_bytes=_OUTPUT_BYTES,
        )

    async def answer(self, result: ProcessResult, sandbox: Sandbox) -> str | None:
        """For tasks that ask for a text."""
        return result.stdout.decode(errors="replace").strip()

    def _never_called(self, result: ProcessResult) -> Exception:
        """The policy had no part in this, so it must not be graded."""
        said = " ".join((result.stderr or result.stdout).decode(errors="replace").split())[-1000:]
        program = self.settings.command[0]
        if result.status in (126, 127):
            return InputError(
                f"the agent's program {program} cannot run in the sandbox: {said}. "
                "Put it in the task's image, or name its folder in agent.mounts"
            )
        return FaultError(
            "setup", f"{program} ended with status {result.status} before any model call: {said}"
        )
