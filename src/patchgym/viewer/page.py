"""The one page: served as it is, or exported with its runs inside."""

import base64
import gzip
import hashlib
from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import islice
from pathlib import Path

from patchgym.errors import InputError
from patchgym.files import replace_file
from patchgym.runs.chain import encode
from patchgym.viewer.feed import Feed

_SCRIPTS = ("dom.js", "source.js", "charts.js", "overview.js", "episode.js", "groups.js", "app.js")
_EPISODES_A_CHUNK = 64  # the page unpacks one chunk at a time, when it is needed


def served_page(runs: int) -> bytes:
    return _page(_block("setup", encode({"runs": runs, "live": True})))


def export_page(feeds: Sequence[Feed], path: Path) -> int:
    """Write one file that needs no network, and return its size."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--export {path}: name a file that ends in .html")
    setup = {"runs": len(feeds), "live": False, "chunk": _EPISODES_A_CHUNK}
    blocks = [_block("setup", encode(setup))]
    for run, feed in enumerate(feeds):
        blocks.append(_block(f"run-{run}", encode(feed.overview())))
        blocks += (_block(f"run-{run}-{n}", chunk) for n, chunk in enumerate(_chunks(feed)))
    page = _page("".join(blocks))
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, page)
    return len(page)


def _chunks(feed: Feed) -> Iterator[str]:
    episodes = feed.episodes()
    while chunk := list(islice(episodes, _EPISODES_A_CHUNK)):
        yield base64.b64encode(gzip.compress(encode(chunk).encode(), 6, mtime=0)).decode()


def _block(name: str, data: str) -> str:
    inert = data.replace("<", "\\u003c")  # with no "<" in it, nothing can end the element
    return f'<script type="text/plain" id="{name}">{inert}</script>\n'


def _page(data: str) -> bytes:
    def read(name: str) -> str:
        return (files("patchgym.viewer") / "static" / name).read_text(encoding="utf-8")

    def digest(text: str) -> str:
        return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()

    style, script = read("style.css"), '"use strict";\n' + "\n".join(map(read, _SCRIPTS))
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest(script)}'; "
        f"style-src 'sha256-{digest(style)}'; connect-src 'self'; img-src data:"
    )
    return read("page.html").format(policy=policy, style=style, script=script, data=data).encode()
