"""Writes diffs in git's format."""

import os
import re
from collections.abc import Iterable, Iterator
from operator import itemgetter

from patchgym.patches.diffs import CONTEXT, FilePatch, Hunk, split_lines
from patchgym.patches.matching import LineMatcher
from patchgym.patches.reading import parse_patch
from patchgym.records import shared_prefix

_NO_NEWLINE = b"\n\\ No newline at end of file\n"
_LONG_LINES = 20_000  # cutting a shared end can move a hunk, and a task's id is a hash of its bug
_MAX_COMPARED_LINES = 500_000  # beyond these, one hunk replaces the whole stretch


def make_patch(
    path: str, before: bytes | None, after: bytes | None, *, quick: bool = False
) -> bytes:
    """A diff that `git apply` takes. None stands for a file that does not exist.

    `quick` cuts the shared end before it compares, and so may place a hunk differently.
    """
    if before == after:
        return b""
    hunks = tuple(_compare(split_lines(before or b""), split_lines(after or b""), quick))
    old, new = None if before is None else path, None if after is None else path
    return _render(FilePatch(old, new, hunks))


def reverse_patch(patch: bytes) -> bytes:
    signs = {b"+": b"-", b"-": b"+", b" ": b" "}

    def reverse(hunk: Hunk) -> Hunk:
        lines = tuple(signs[line[:1]] + line[1:] for line in hunk.lines)
        return Hunk(hunk.new_start, hunk.old_start, _removals_first(lines))

    return b"".join(
        _render(FilePatch(file.new_path, file.old_path, tuple(map(reverse, file.hunks))))
        for file in parse_patch(patch)
        if file.is_text
    )


def _compare(old: list[bytes], new: list[bytes], quick: bool) -> Iterator[Hunk]:
    skip = max(shared_prefix(old, new) - CONTEXT, 0)
    old, new = old[skip:], new[skip:]
    if quick or len(old) + len(new) > _LONG_LINES:
        tail = max(shared_prefix(old[::-1], new[::-1]) - CONTEXT, 0)
        old, new = old[: len(old) - tail], new[: len(new) - tail]
    groups: Iterable[list[tuple[str, int, int, int, int]]]
    if len(old) + len(new) > _MAX_COMPARED_LINES or bool(old) != bool(new):
        groups = [[("replace", 0, len(old), 0, len(new))]]
    else:
        groups = LineMatcher(old, new).get_grouped_opcodes(CONTEXT)
    for group in groups:
        lines = []
        for kind, old_from, old_to, new_from, new_to in group:
            lines += [(b" " if kind == "equal" else b"-") + line for line in old[old_from:old_to]]
            lines += [b"+" + line for line in new[new_from:new_to] if kind != "equal"]
        yield Hunk(skip + group[0][1], skip + group[0][3], tuple(lines))


def _removals_first(lines: tuple[bytes, ...]) -> tuple[bytes, ...]:
    ordered: list[bytes] = []
    added: list[bytes] = []
    for line in lines:
        if line[:1] == b" ":
            ordered += added
            added = []
        (added if line[:1] == b"+" else ordered).append(line)
    return (*ordered, *added)


def _render(file: FilePatch) -> bytes:
    old, new = _quote("a/" + (file.old_path or file.path)), _quote("b/" + file.path)
    out = [b"diff --git %b %b\n" % (old, new)]
    if not (file.old_path and file.new_path):
        out.append(b"%b file mode 100644\n" % (b"new" if file.new_path else b"deleted"))
    elif file.old_path != file.new_path:
        out.append(b"rename from %b\nrename to %b\n" % (_quote(file.old_path), _quote(file.path)))
    if file.hunks:
        out.append(b"--- %b\n" % (old if file.old_path else b"/dev/null"))
        out.append(b"+++ %b\n" % (new if file.new_path else b"/dev/null"))
    for hunk in file.hunks:
        signs = bytes(map(itemgetter(0), hunk.lines))
        olds, news = len(signs) - signs.count(b"+"), len(signs) - signs.count(b"-")
        starts = hunk.old_start + bool(olds), hunk.new_start + bool(news)
        out.append(b"@@ -%d,%d +%d,%d @@\n" % (starts[0], olds, starts[1], news))
        out += [line if line.endswith(b"\n") else line + _NO_NEWLINE for line in hunk.lines]
    return b"".join(out)


def _quote(path: str) -> bytes:
    name = os.fsencode(path)
    escaped = re.sub(rb"[^ !#-\[\]-~]", lambda found: b"\\%03o" % found[0][0], name)
    return name if escaped == name and not name.endswith(b" ") else b'"%b"' % escaped
