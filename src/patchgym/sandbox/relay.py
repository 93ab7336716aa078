"""A loopback port inside a sandbox without network, whose connections are served on our side."""

import asyncio
import contextlib
import logging
import socket
import struct
from collections.abc import AsyncIterator
from importlib.resources import files
from typing import Any

from patchgym.errors import FaultError, describe
from patchgym.protocols import ConnectionHandler
from patchgym.sandbox.channel import PATIENCE_S, Channel, Request

log = logging.getLogger(__name__)

FORWARDER = files(__package__).joinpath("relay.pl").read_text()
HEADER = struct.Struct("!cII")  # kind, connection, length
MAX_FRAME = 1 << 16
MAX_CONNECTIONS = 128
MAX_RESTARTS = 8
MAX_UNREAD = 64 << 20  # over all connections


@contextlib.asynccontextmanager
async def open_relay(channel: Channel, handler: ConnectionHandler) -> AsyncIterator[int]:
    if channel.on_relay:
        raise RuntimeError("a sandbox has one relay at a time")
    relay = _Relay(channel, handler)
    channel.on_relay = relay.receive
    try:
        if (await channel.call(["eval", "hash perl; say done $?"], Request(), PATIENCE_S)).status:
            raise FaultError("setup", "the relay needs perl; add it to the sandbox's image")
        relay.start()
        either: list[asyncio.Future[Any]] = [relay.port, channel.listener]
        await asyncio.wait(either, timeout=PATIENCE_S, return_when="FIRST_COMPLETED")
        channel.check()
        if not relay.port.done():
            raise FaultError("setup", "the relay did not start; its perl needs IO::Socket::INET")
        yield relay.port.result()
    finally:
        channel.on_relay = None
        channel.send(["stop_relay"])
        for task in relay.tasks:
            task.cancel()
        await asyncio.gather(*relay.tasks, return_exceptions=True)


class _Relay:
    """What arrives here comes from the agent's side: it is bounded, and never an error."""

    def __init__(self, channel: Channel, handler: ConnectionHandler) -> None:
        self.port: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self.tasks: set[asyncio.Task[None]] = set()
        self._channel, self._handler = channel, handler
        self._pending = bytearray()
        self._inboxes: dict[int, asyncio.Queue[tuple[bytes, bytes]]] = {}
        self._unread = self._opened = self._restarts = 0

    def start(self) -> None:
        port = self.port.result() if self.port.done() else 0
        self._channel.send(["start_relay", FORWARDER, str(port), str(self._opened)])

    def receive(self, data: bytes | None) -> None:
        """None says that the other end was killed. Clients then retry, and find a new one."""
        if data is None:
            self._pending.clear()
            for inbox in self._inboxes.values():
                inbox.put_nowait((b"C", b""))
            self._restarts += 1
            if self._restarts <= MAX_RESTARTS:
                self.start()
            return
        self._pending += data
        while len(self._pending) >= HEADER.size:
            kind, number, length = HEADER.unpack_from(self._pending)
            end = HEADER.size + min(length, MAX_FRAME)
            if len(self._pending) < end:
                return
            self._dispatch(kind, number, bytes(self._pending[HEADER.size : end]))
            del self._pending[:end]

    def _dispatch(self, kind: bytes, number: int, data: bytes) -> None:
        if kind == b"P" and not self.port.done():
            self.port.set_result(number)
        elif number in self._inboxes:
            if self._unread > MAX_UNREAD:
                kind, data = b"C", b""
            self._unread += len(data)
            self._inboxes[number].put_nowait((kind, data))
        elif kind == b"O" and len(self._inboxes) < MAX_CONNECTIONS:
            self._inboxes[number], self._opened = asyncio.Queue(), number
            task = asyncio.create_task(self._connect(number))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)
        elif kind == b"O":
            self._post(b"E", number)

    async def _connect(self, number: int) -> None:
        """The handler gets one end of a socket pair, and the other end stands for the sandbox."""
        ours, theirs = socket.socketpair()
        inbox = self._inboxes[number]
        try:
            with ours, theirs:
                ours.setblocking(False)
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._serve(theirs))
                    group.create_task(self._answer(number, ours))
                    await self._pass_on(inbox, ours)
        finally:
            del self._inboxes[number]
            while not inbox.empty():
                self._unread -= len(inbox.get_nowait()[1])

    async def _serve(self, end: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=end)
        try:
            await self._handler(reader, writer)
            writer.close()
            await writer.wait_closed()
        except (ConnectionError, asyncio.IncompleteReadError):
            pass  # the client left
        except Exception as error:
            log.warning("a relayed connection failed: %s", describe(error))
        finally:
            writer.close()

    async def _pass_on(self, inbox: asyncio.Queue[tuple[bytes, bytes]], end: socket.socket) -> None:
        kind = b""
        while kind != b"C":
            kind, data = await inbox.get()
            self._unread -= len(data)
            with contextlib.suppress(OSError):
                if kind == b"D":
                    await asyncio.get_running_loop().sock_sendall(end, data)
                else:
                    end.shutdown(socket.SHUT_WR if kind == b"E" else socket.SHUT_RDWR)

    async def _answer(self, number: int, end: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(end, MAX_FRAME):
                self._post(b"D", number, data)
        self._post(b"E", number)

    def _post(self, kind: bytes, number: int, data: bytes = b"") -> None:
        self._channel.send(["feed_relay"], HEADER.pack(kind, number, len(data)) + data)
