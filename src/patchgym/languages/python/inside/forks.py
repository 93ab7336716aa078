"""A fork server, for a sandbox that runs tests again: the framework is imported only once.

Nothing of the project is in it. A grade never comes from here, as earlier runs could reach it.
"""

import importlib
import marshal
import os
import socket
import struct
import sys
from contextlib import suppress

_KILL, _STREAMS = 9, struct.pack("3i", 0, 1, 2)


def hand_over(runner: str) -> None:
    """Ends with the status of a fork of the server, and in that fork it returns."""
    address = "\0patchgym %s %d" % (runner, hash(os.getcwd()))
    client = socket.socket(socket.AF_UNIX)
    if client.connect_ex(address) or not _is_ours(client):
        listener, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        listener.bind(address)
        listener.listen(1)
        if not os.fork():
            client.close()
            return _serve(listener, runner)
        listener.close()
        client.connect(address)
    client.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _STREAMS)])
    client.sendall(marshal.dumps((sys.path[0], dict(os.environ))))
    status = b""
    with suppress(OSError):
        status = client.recv(1)
    os._exit(status[0] if status else 128 + _KILL)


def _serve(listener: socket.socket, runner: str) -> None:
    os.setpgid(0, 0)  # so that it outlives this command
    for number in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), number)
    with suppress(ImportError):  # each run then says so
        importlib.import_module(".main", __package__).load(runner)
    # The framework may itself be the project, or use it.
    files = [str(getattr(each, "__file__", "")) for each in list(sys.modules.values())]
    is_lasting = not any(path.startswith(os.getcwd() + os.sep) for path in files)
    while True:
        connection, _ = listener.accept()
        if not is_lasting:
            listener.close()
        with connection:
            if _is_ours(connection) and _is_the_fork(connection):
                listener.close()
                return
        if not is_lasting:
            os._exit(0)


def _is_the_fork(connection: socket.socket) -> bool:
    """In the server it returns once the run has ended."""
    import threading

    streams = struct.unpack("3i", connection.recvmsg(1, socket.CMSG_LEN(len(_STREAMS)))[1][0][2])
    with connection.makefile("rb") as file:
        sys.path[0], variables = marshal.load(file)
    child = os.fork()
    for number, stream in enumerate(streams):
        if not child:
            os.dup2(stream, number)
        os.close(stream)
    with suppress(OSError):  # both do it, whichever comes first
        os.setpgid(child, child)
    if not child:
        os.environ.clear()
        os.environ.update(variables)
        importlib.invalidate_caches()
        return True

    def end_with_the_client() -> None:
        with suppress(OSError):
            connection.recv(1)
        with suppress(OSError):
            os.killpg(child, _KILL)

    guard = threading.Thread(target=end_with_the_client)
    guard.start()
    status = os.waitpid(child, 0)[1]
    with suppress(OSError):
        connection.send(bytes([128 + os.WTERMSIG(status) if status & 127 else status >> 8]))
    guard.join()
    return False


def _is_ours(connection: socket.socket) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return struct.unpack("3i", peer)[1] == os.getuid()
