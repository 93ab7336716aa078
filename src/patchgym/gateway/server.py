"""The gateway as a server: on a port, or on connections that a sandbox's relay hands over."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Self

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from patchgym.errors import InputError
from patchgym.gateway.app import App, is_loopback
from patchgym.gateway.wire import Responder

MODEL_NAME = "policy"


class Gateway:
    """Serves until its `async with` ends. `token` opens this gateway and no other."""

    def __init__(self, responder: Responder, token: str | None, name: str = MODEL_NAME) -> None:
        self.token = token
        self._listeners: list[asyncio.Server] = []
        self._closed = False
        # uvicorn's protocol without its Server, which would take over the process's signals.
        self._state = ServerState()
        self._config = uvicorn.Config(
            App(responder, token, name),
            ws="none",
            proxy_headers=False,
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_keep_alive=3600,  # an agent's connection rests while its tools run
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed = True
        for listener in self._listeners:
            listener.close()
        for connection in list(self._state.connections):
            connection.transport.abort()  # as if each client left, which cancels its call
        await asyncio.gather(*self._state.tasks, return_exceptions=True)

    async def listen(self, host: str = "127.0.0.1", port: int = 0) -> int:
        """Returns the port."""
        listener = await bind(self._protocol, host, port, self.token)
        self._listeners.append(listener)
        return listener.sockets[0].getsockname()[1]

    async def handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """For `Sandbox.relay`. No port opens on this machine."""
        with closing(writer):
            if self._closed:
                return
            ours, theirs = socket.socketpair()
            await asyncio.get_running_loop().connect_accepted_socket(self._protocol, theirs)
            from_server, to_server = await asyncio.open_connection(sock=ours)
            with closing(to_server):
                await asyncio.gather(_pump(reader, to_server), _pump(from_server, writer))

    def _protocol(self) -> asyncio.Protocol:
        return H11Protocol(self._config, self._state, {})


async def bind(
    protocol: Callable[[], asyncio.Protocol], host: str, port: int, key: str | None
) -> asyncio.Server:
    if not key and not is_loopback(host):
        raise InputError(
            f"{host!r} is not a loopback address, so others could use the model; "
            "set a key with PATCHGYM_API_KEY or --api-key, or listen on 127.0.0.1"
        )
    try:
        return await asyncio.get_running_loop().create_server(protocol, host, port, backlog=4096)
    except OSError as error:
        raise InputError(
            f"cannot listen on {host}, port {port}: {error.strerror}. Choose another"
        ) from None


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
