"""The one page: served, read-only and to this machine alone, or exported with its runs inside."""

import base64
import gzip
import hashlib
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

from patchgym.errors import InputError, PatchgymError
from patchgym.files import replace_file
from patchgym.runs.chain import encode
from patchgym.runs.folder import RunFolder
from patchgym.viewer.feed import Feed, names_of

_SCRIPTS = (
    "dom", "address", "source", "charts", "summary", "curves", "comparison", "diff", "episode",
    "groups", "app",
)  # fmt: skip
_EPISODES_A_CHUNK = 64  # the page unpacks one chunk at a time, when it is needed
_ROUTE = re.compile(r"/runs/(\d)(?:/(\d{1,12}|find))?")
# Any port, for `ssh -L`. Another name is a web page that has pointed its own at this machine.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


def export_page(feeds: Sequence[Feed], path: Path) -> int:
    """Write one file that needs no network, and return its size."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--export {path}: name a file that ends in .html")
    setup = {"names": names_of(feeds), "live": False, "chunk": _EPISODES_A_CHUNK}
    blocks = [_block("setup", encode(setup))]
    for run, feed in enumerate(feeds):
        blocks.append(_block(f"run-{run}", encode(feed.overview())))
        blocks += (_block(f"run-{run}-{n}", chunk) for n, chunk in enumerate(_chunks(feed)))
        blocks.append(_block(f"run-{run}-texts", _packed(feed.texts())))
    page = _page("".join(blocks))
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, page)
    return len(page)


def _chunks(feed: Feed) -> Iterator[str]:
    episodes = feed.episodes()
    while chunk := list(islice(episodes, _EPISODES_A_CHUNK)):
        yield _packed(chunk)


def _packed(value: object) -> str:
    return base64.b64encode(gzip.compress(encode(value).encode(), 6, mtime=0)).decode()


def _block(name: str, data: str) -> str:
    inert = data.replace("<", "\\u003c")  # with no "<" in it, nothing can end the element
    return f'<script type="text/plain" id="{name}">{inert}</script>\n'


def _page(data: str) -> bytes:
    def read(name: str) -> str:
        return (files("patchgym.viewer") / "static" / name).read_text(encoding="utf-8")

    def digest(text: str) -> str:
        return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()

    style, script = (
        read("style.css"),
        '"use strict";\n' + "\n".join(read(f"{name}.js") for name in _SCRIPTS),
    )
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest(script)}'; "
        f"style-src 'sha256-{digest(style)}'; connect-src 'self'; img-src data:"
    )
    return read("page.html").format(policy=policy, style=style, script=script, data=data).encode()


class Server(ThreadingHTTPServer):
    def __init__(self, feeds: Sequence[Feed], port: int = 0) -> None:
        self._lock = threading.Lock()
        self._serve(feeds)
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(f"--port {port}: {error.strerror}; choose another, or 0") from None
        self.url = f"http://127.0.0.1:{self.server_port}/"

    def renew(self) -> None:
        """A folder may have been removed, and another run started in its place."""
        with self._lock, suppress(InputError, OSError):  # until then, its feed tells what is wrong
            if any(RunFolder(feed.run.path).root != feed.run.root for feed in self.feeds):
                self._serve([Feed(feed.run.path) for feed in self.feeds])

    def _serve(self, feeds: Sequence[Feed]) -> None:
        # A copy of a run has the same root, and may have been resumed in another way.
        served = ascii([(feed.run.root, feed.run.path.resolve()) for feed in feeds])
        self.identity = hashlib.sha256(served.encode()).hexdigest()[:16]
        self.feeds = feeds
        setup = {"names": names_of(feeds), "live": True, "identity": self.identity}
        self.page = _page(_block("setup", encode(setup)))

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a closed tab is no error
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        self.server.renew()
        if not _LOOPBACK.fullmatch(self.headers.get("Host", "")):
            self._send(HTTPStatus.FORBIDDEN, "text/plain", b"open this page as 127.0.0.1")
        elif path == "/":
            self._send(HTTPStatus.OK, "text/html", self.server.page)
        elif parse_qs(query).get("of", [self.server.identity]) != [self.server.identity]:
            self._send(HTTPStatus.GONE, "text/plain", b"other runs are served here now")
        else:
            try:
                answer = self._answer(path, parse_qs(query))
            except (LookupError, ValueError):
                self._send(HTTPStatus.NOT_FOUND, "text/plain", b"not found")
            except (PatchgymError, OSError) as error:
                self._send(HTTPStatus.CONFLICT, "text/plain", str(error).encode(errors="replace"))
            else:
                self._send(HTTPStatus.OK, "application/json", encode(answer).encode())

    def _answer(self, path: str, query: dict[str, list[str]]) -> object:
        route = _ROUTE.fullmatch(path)
        if route is None:
            raise LookupError(path)
        feed = self.server.feeds[int(route[1])]
        if route[2] == "find":
            return feed.find(query["text"][0])
        if route[2]:
            return feed.episode(int(route[2]))
        if query.get("stamp") == [feed.stamp()]:
            return None
        return feed.overview(int(query.get("known", ["0"])[0]))

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """The page asks every two seconds."""
