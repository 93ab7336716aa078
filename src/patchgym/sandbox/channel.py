"""Our end of the conversation with `supervisor.sh`: requests, timeouts, and who is to blame."""

import asyncio
import contextlib
import secrets
import shlex
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from importlib.resources import files

from patchgym.errors import FaultError, describe, faults_as
from patchgym.sandbox.outside import Outside
from patchgym.sandbox.pipes import Pipes

SUPERVISOR = files(__package__).joinpath("supervisor.sh").read_text()
KILLED = 137
PATIENCE_S = 60.0  # for an answer that should come at once
_SLOWEST_UPLOAD = 1 << 17  # bytes a second; the supervisor says nothing while it reads a request


class Capture:
    """The first `head` and the last `tail` bytes of a stream."""

    def __init__(self, head: int, tail: int = 0) -> None:
        self.head, self.tail, self.dropped = bytearray(), bytearray(), 0
        self._head_size, self._tail_size = head, tail

    def add(self, data: bytes) -> None:
        room = self._head_size - len(self.head)
        self.head += data[:room]
        self.tail += data[room:]
        excess = max(len(self.tail) - self._tail_size, 0)
        del self.tail[:excess]
        self.dropped += excess

    def text(self) -> str:
        gap = f"\n[... {self.dropped} bytes left out ...]\n".encode() if self.dropped else b""
        return (self.head + gap + self.tail).decode(errors="replace")


@dataclass
class Request:
    out: Capture = field(default_factory=lambda: Capture(0))
    err: Capture = field(default_factory=lambda: Capture(2000))
    status: int = KILLED
    timed_out: bool = False
    lost_output: int = 0
    """The status of a failure to pass its output on."""
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Channel:
    """Runs one job at a time. `is_running` asks the provider whether the sandbox still exists."""

    def __init__(self, pipes: Pipes, is_running: Callable[[], Awaitable[bool]]) -> None:
        self.outside = Outside()
        self.on_relay: Callable[[bytes | None], None] | None = None
        self.on_pulse: list[Callable[[bool], None]] = []
        self._pipes, self._is_running = pipes, is_running
        self._mark = secrets.token_hex(16)
        self._turn = asyncio.Lock()
        self._job = Request()
        self._lost: str | None = None
        self.wrecked = False
        self._heard = 0  # bytes
        self.listener = asyncio.create_task(self._listen())

    async def boot(self, *arguments: str) -> None:
        code = encode(f"{SUPERVISOR}\n{shlex.join(['boot', self._mark, *arguments])}")
        self._pipes.write(b"%d\n%s" % (len(code), code))
        if not await self._finished(5 * PATIENCE_S):
            self._lost = "it did not start in time"
        self.check()

    def send(self, words: Sequence[str], data: bytes = b"") -> None:
        code = encode(shlex.join(words))
        for special in b"\\\0\x01\x7f":  # what bash cannot hold in a variable, or might misread
            data = data.replace(bytes([special]), b"\\0%03o" % special)
        header = f"  {self._mark} {len(code)} {len(data)}\n"  # the spaces wake it
        self._pipes.write(header.encode() + code + data)

    async def call(
        self,
        words: Sequence[str],
        job: Request,
        timeout_s: float,
        data: bytes = b"",
        raw: bytes = b"",
    ) -> Request:
        """Send a request that ends in a status. `raw` follows it as it is."""
        async with self._turn:
            await self._settle()  # a job whose caller was cancelled
            self.check()
            if not self.wrecked:
                self._job = job
                self.send(words, data)
                self._pipes.write(raw)
                await self._await_job(timeout_s, PATIENCE_S + len(data or raw) / _SLOWEST_UPLOAD)
            if job.status > 128 and not (self.wrecked or self._lost):
                # A provider that kills a sandbox may get to the command before the supervisor.
                await asyncio.sleep(0.1)
                self._job = Request()
                self.send(["say", "done", "0"])
                await self._settle()
            self.check()
            if self.wrecked:
                notice = b"\nthe sandbox no longer answers: a command has damaged it\n"
                (job.out if words[0] == "start_command" else job.err).add(notice)
            return job

    def check(self) -> None:
        if self._lost is not None:
            raise FaultError("transport", f"the sandbox was lost: {self._lost}")

    async def _await_job(self, timeout_s: float, patience_s: float) -> None:
        in_time = False
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    answered = await self._answered(patience_s)
                in_time = True
        finally:
            if not self._job.done.is_set():
                self.send(["interrupt"])
        await (self._explain_silence() if in_time and not answered else self._settle())
        # If it was not killed, it was we who were late, as under a blocked event loop.
        self._job.timed_out = not in_time and self._job.status == KILLED

    async def _settle(self) -> None:
        if not (self.wrecked or self._lost or await self._answered(PATIENCE_S)):
            await self._explain_silence()

    async def _answered(self, patience_s: float) -> bool:
        """False after that much silence, counted in turns: a blocked event loop is only one."""
        silent_s = 0.0
        while silent_s < patience_s:
            heard = self._heard
            if await self._finished(PATIENCE_S / 20):
                return True
            silent_s = silent_s + PATIENCE_S / 20 if heard == self._heard else 0
        return False

    async def _explain_silence(self) -> None:
        """It is the work of what ran in the sandbox only if ending all of that cures it."""
        with faults_as("transport"):
            if self.outside.end_processes and await self._is_running():
                heard = self._heard
                await self.outside.end_processes()
                self.send(["say", "here"])
                await self._finished(PATIENCE_S / 4)
                self.wrecked = self._heard > heard and not self._lost
        if not self.wrecked:
            self._lost = self._lost or "it stopped answering"

    async def _finished(self, within_s: float) -> bool:
        if self.listener.done():
            return True
        try:
            async with asyncio.timeout(within_s):
                return await self._job.done.wait()
        except TimeoutError:
            return self._job.done.is_set()

    async def _listen(self) -> None:
        mark, pending, stream = self._mark.encode(), b"", ""
        try:
            while chunk := await self._pipes.read():
                pending += chunk
                self._heard += len(chunk)
                while (at := pending.find(mark)) >= 0 and (end := pending.find(b"\n", at)) >= 0:
                    self._deliver(stream, pending[:at])
                    line = pending[at + len(mark) : end].decode(errors="replace")
                    word, _, detail = line.strip().partition(" ")
                    self._note(word, detail, stream)
                    stream = word
                    pending = pending[end + 1 :]
                self._deliver(stream, pending[:-256])  # the rest may be the start of an answer
                pending = pending[-256:]
            cause = self._lost or await self._pipes.last_words()
        except Exception as error:
            cause = describe(error)
        if not self.wrecked:
            self._lost = cause
        self._job.done.set()

    def _deliver(self, stream: str, data: bytes) -> None:
        if stream == "relay" and self.on_relay:
            self.on_relay(data)
        elif stream in ("out", "err"):
            getattr(self._job, stream).add(data)

    def _note(self, word: str, detail: str, stream: str) -> None:
        if word == "done" and detail.isdecimal():
            self._job.status = int(detail)
            self._job.done.set()
        elif word == "end" and detail.isdecimal() and int(detail) > 1:  # 1: the pipe ran empty
            if stream != "relay":
                self._job.lost_output = int(detail)
            elif self.on_relay:
                self.on_relay(None)
        elif word == "relay_ended" and self.on_relay:
            self.on_relay(None)
        elif word in ("working", "waiting"):
            for listener in self.on_pulse:
                listener(word == "waiting")
        elif word == "lost":
            self._lost = detail
        elif word == "wrecked":
            self.wrecked = True


def encode(text: str) -> bytes:
    """No argument can hold a NUL, and a model can write half of a surrogate pair."""
    try:
        return text.replace("\0", "").encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.replace("\0", "").encode(errors="replace")
