"""Reads a diff, however a tool or an editor wrote it."""

import codecs
import os
import re
from collections import deque
from dataclasses import replace

from patchgym.patches.diffs import CONTEXT, FilePatch, Hunk, PatchError, split_lines

_HUNK = re.compile(rb"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
_NOT_TEXT = re.compile(rb"GIT binary patch|Binary files |(new|index).* 1[26]0000$")


def parse_patch(patch: bytes) -> list[FilePatch]:
    """Read git's format or plain `diff -u`. Text around the diffs is passed over."""
    lines = deque(split_lines(patch.removeprefix(codecs.BOM_UTF8)))
    total, files = len(lines), []
    try:
        while lines:
            if lines[0].startswith(b"diff --git ") or _at_names(lines):
                files.append(_read_file(lines))
            elif _HUNK.match(lines[0]):
                raise PatchError("a hunk has no `---` and `+++` lines before it")
            else:
                lines.popleft()
    except PatchError as error:
        raise PatchError(f"line {total - len(lines) + 1}: {error}") from None
    if not files and patch.removeprefix(codecs.BOM_UTF8).strip():
        raise PatchError("it holds no unified diff")
    return files


def _unquote(name: bytes) -> str:
    if quoted := re.match(rb'"((?:[^"\\]|\\[0-3][0-7]{2}|\\[abtnvfr"\\])*)"', name):
        return os.fsdecode(quoted[1].decode("unicode_escape").encode("latin-1"))
    return os.fsdecode(name.partition(b"\t")[0].rstrip())


def _at_names(lines: deque[bytes]) -> bool:
    return len(lines) > 1 and lines[0].startswith(b"--- ") and lines[1].startswith(b"+++ ")


def _read_file(lines: deque[bytes]) -> FilePatch:
    file = _read_git_header(lines) if lines[0].startswith(b"diff") else FilePatch(None, None)
    ending = b"\n"
    if _at_names(lines):
        ending = b"\r\n" if lines[0].endswith(b"\r\n") else b"\n"
        old, new = (_unquote(lines.popleft()[4:]) for _ in range(2))
        if file.old_path == file.new_path or None in (file.old_path, file.new_path):
            named = old if new == "/dev/null" else new
            # Git's header has both names, so it shows any prefix, also of a new file.
            path = file.path if named.endswith("/" + file.path) else _without_prefix(old, new)
            old_path, new_path = (None if name == "/dev/null" else path for name in (old, new))
            file = replace(file, old_path=old_path, new_path=new_path)
    if not file.path or "" in (file.old_path, file.new_path):
        raise PatchError("a diff names no file")
    hunks = []
    while lines and (header := _HUNK.match(lines[0])):
        hunks.append(_read_hunk(header, lines, ending))
        while lines and not lines[0].strip():
            lines.popleft()
    return replace(file, hunks=tuple(hunks))


def _read_git_header(lines: deque[bytes]) -> FilePatch:
    names = lines.popleft().removeprefix(b"diff --git ").rstrip()
    middle = len(names) // 2  # the two names differ only in a rename, which states them again
    path = _without_prefix(_unquote(names[:middle]), _unquote(names[middle + 1 :]))
    file = FilePatch(path, path)
    while lines and not lines[0].startswith((b"diff --git ", b"--- ", b"@@ ")):
        line = lines.popleft().rstrip()
        if moved := re.match(rb"(rename|copy) (from|to) (.+)", line):
            name, file = _unquote(moved[3]), replace(file, is_copy=moved[1] == b"copy")
            file = (
                replace(file, new_path=name) if moved[2] == b"to" else replace(file, old_path=name)
            )
        elif line.startswith(b"new file"):
            file = replace(file, old_path=None)
        elif line.startswith(b"deleted file"):
            file = replace(file, new_path=None)
        if _NOT_TEXT.match(line):
            file = replace(file, is_text=False)
    return file


def _without_prefix(old: str, new: str) -> str:
    """The path that `a/x` and `b/x`, `before/x` and `after/x`, or `x.orig` and `x` speak of."""
    if "/dev/null" in (old, new):
        return re.sub(r"^([ab]|\.)/", "", old if new == "/dev/null" else new)
    (old_top, _, old_rest), (new_top, _, new_rest) = old.partition("/"), new.partition("/")
    prefixed = old_top != new_top and new_rest and (old_rest == new_rest or new_top == "b")
    return (new_rest if prefixed else new).removeprefix("./")


def _read_hunk(header: re.Match[bytes], lines: deque[bytes], ending: bytes) -> Hunk:
    lines.popleft()
    olds, news = int(header[2] or 1), int(header[4] or 1)
    starts = int(header[1]) - bool(olds), int(header[3]) - bool(news)
    body: list[bytes] = []
    while lines and (olds > 0 or news > 0 or (body and lines[0][:1] == b"\\")):
        if lines[0][:1] not in b" -+\\\r\n":
            break
        line = lines.popleft()
        if line[:1] == b"\\":
            body[-1:] = [last.removesuffix(ending) for last in body[-1:]]
            continue
        line = line if line[:1] in b" -+" else b" " + line  # an editor trimmed a blank line
        body.append(line if line.endswith(b"\n") else line + ending)
        olds, news = olds - (line[:1] != b"+"), news - (line[:1] != b"-")
    more = lines and lines[0][:1] in b"+-" and lines[0].rstrip() != b"--" and not _at_names(lines)
    if more or olds != news or not 0 <= olds <= CONTEXT:  # trailing context may be trimmed
        raise PatchError("a hunk has other line counts than its `@@` line gives")
    return Hunk(*starts, tuple(body))
