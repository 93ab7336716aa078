"""All that a provider has to supply: a byte stream to and from a process in the sandbox."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from subprocess import PIPE
from typing import Any, Protocol, Self

# The arguments of the bash that a provider starts. It is sent the supervisor as its first input.
BOOTSTRAP = ("--norc", "-c", 'read -r n && LC_ALL=C read -r -N "$n" code && eval "$code"', "bash")


class Pipes(Protocol):
    def write(self, data: bytes) -> None:
        """Queue the bytes. A broken stream shows in `read`."""

    async def read(self) -> bytes:
        """The next bytes, or none at the end."""

    async def last_words(self) -> str:
        """Why the stream ended, as far as that is known."""


class ProcessPipes:
    """The standard streams of a process of this machine."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.process = process
        self._stdin, self._stdout = process.stdin, process.stdout
        self._errors = asyncio.create_task(_tail(process.stderr))

    @classmethod
    async def spawn(
        cls, argv: Sequence[str], env: Mapping[str, str] | None = None, fds: Sequence[int] = ()
    ) -> Self:
        # In a session of its own, Ctrl-C reaches only us, and we release it in good order.
        options: dict[str, Any] = {"env": env, "pass_fds": fds, "start_new_session": True}
        starting = asyncio.create_task(
            asyncio.create_subprocess_exec(*argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, **options)
        )
        try:
            return cls(await asyncio.shield(starting))
        except asyncio.CancelledError:
            # asyncio would kill it, leaving a half-made sandbox behind. So it ends itself.
            pipes = cls(await starting)
            pipes.hang_up()
            await pipes.ended(20)
            raise

    def write(self, data: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    async def read(self) -> bytes:
        return await self._stdout.read(1 << 18)

    async def last_words(self) -> str:
        await self.ended(5)
        errors = self._errors.result() if self._errors.done() else ""
        return errors or f"its process ended with status {self.process.returncode}"

    def hang_up(self) -> None:
        """Close the input, which ends the supervisor."""
        self._stdin.close()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()

    async def ended(self, within_s: float) -> bool:
        """Whether the process, and all that held its error stream, ended in that time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                await self.process.wait()
                await asyncio.shield(self._errors)
                return True
        return False


async def run_program(
    argv: Sequence[str], within_s: float | None, stdin: bytes | int = b""
) -> tuple[int | None, bytes, bytes]:
    """Its status and output. `stdin` is bytes or a descriptor."""
    source, data = (PIPE, stdin) if isinstance(stdin, bytes) else (stdin, None)
    process = await asyncio.create_subprocess_exec(
        *argv, stdin=source, stdout=PIPE, stderr=PIPE, start_new_session=True, limit=1 << 20
    )
    try:
        out, errors = await asyncio.wait_for(process.communicate(data), within_s)
    except TimeoutError:
        return None, b"", b"no answer in time"
    finally:
        if process.returncode is None:
            process.kill()
    return process.returncode, out, errors


async def _tail(stream: asyncio.StreamReader) -> str:
    kept = b""
    while chunk := await stream.read(1 << 16):
        kept = (kept + chunk)[-2000:]
    return kept.decode(errors="replace").strip()
