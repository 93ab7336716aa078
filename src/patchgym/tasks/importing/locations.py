"""Where an imported task's bug is: in the first file that its fix changes.

With the clean tree, that is exact down to the method. A patch alone shows only the top-level
function or class.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from patchgym.languages.registry import language_named
from patchgym.patches import (
    FilePatch,
    Hunk,
    PatchError,
    apply_patch,
    make_patch,
    parse_patch,
    touched_paths,
)
from patchgym.records import Location, Task
from patchgym.tasks.importing.reasons import Skip

_DEFINITION = re.compile(rb"(?:async def|def|class|func(?: \([^)]*\))?) (\w+)")
_HEADING = re.compile(rb"^@@ [^@]+ @@ ?(.*)", re.MULTILINE)


class _Edit(NamedTuple):
    line: int
    """In the buggy file: the line that is replaced, or the one that new lines follow."""
    text: bytes


def locate(task: Task, tree: Path | None) -> Location | None:
    """Raises Skip if the task's patches do not fit the tree."""
    files = [file for file in parse_patch(task.fix) if file.old_path and file.hunks]
    buggy, fixed = _versions(task, tree) if tree else ({}, {})
    if not files:
        return None
    file = files[0]
    if tree is None or file.path not in fixed:
        return _from_patch(file, task.bug or task.fix)
    before = buggy.get(file.old_path or "") or b""
    language = "go" if task.tests.runner == "go" else task.environment.language
    return locate_change(file.path, before, fixed[file.path], language)


def locate_change(path: str, buggy: bytes, fixed: bytes | None, language: str) -> Location | None:
    if buggy == fixed:
        return None
    (file,) = parse_patch(make_patch(path, buggy, fixed))
    edits, lines = _edits(file.hunks), buggy.split(b"\n")
    for name, first, last in language_named(language).functions(path, buggy) if edits else ():
        indent = _indent(b"".join(lines[first - 1 : first]))
        if all(_is_inside(edit, first, last, indent) for edit in edits):
            span = (edits[0].line, edits[-1].line)
            return Location(file=path, function=name, function_lines=(first, last), lines=span)
    return Location(file=path, lines=_first_span(file))


def _versions(task: Task, tree: Path) -> tuple[dict[str, bytes | None], dict[str, bytes | None]]:
    """The buggy files, and what the fix makes of them."""
    bug, fix, tests = (parse_patch(patch) for patch in (task.bug, task.fix, task.tests.test_patch))
    try:
        clean = {path: _read(tree, path) for path in touched_paths([*bug, *fix, *tests])}
        buggy = clean | apply_patch(bug, clean)
        apply_patch(tests, buggy)
        return buggy, apply_patch(fix, buggy)
    except PatchError as error:
        raise Skip("patch_does_not_apply", str(error)) from None


def _read(tree: Path, name: str) -> bytes | None:
    return (tree / name).read_bytes() if (tree / name).is_file() else None


def _is_inside(edit: _Edit, first: int, last: int, indent: int) -> bool:
    """Code that is added behind the last line belongs to the function only if it is indented."""
    return first <= edit.line < last or (edit.line == last and _indent(edit.text) > indent)


def _indent(line: bytes) -> int:
    return len(line) - len(line.lstrip())


def _from_patch(file: FilePatch, original: bytes) -> Location:
    """Git heads each hunk with the last line before it that starts in the first column."""
    headings = _HEADING.findall(original.partition(f"+++ b/{file.path}".encode())[2])
    tops = set()
    for hunk, top in zip(file.hunks, headings, strict=False):
        for line in hunk.lines:
            if re.match(rb"[A-Za-z_@]", line[1:]):
                top = line[1:]
            if line[:1] != b" " and line[1:].strip():
                tops.add(found[1].decode() if (found := _DEFINITION.match(top)) else None)
    function = tops.pop() if len(tops) == 1 else None
    return Location(file=file.path, function=function, lines=_first_span(file))


def _first_span(file: FilePatch) -> tuple[int, int] | None:
    edits = _edits(file.hunks[:1])
    return (edits[0].line, edits[-1].line) if edits else None


def _edits(hunks: Iterable[Hunk]) -> list[_Edit]:
    """Blank lines are left out where anything else changes: they belong to no function."""
    edits = []
    for hunk in hunks:
        number = hunk.old_start
        for line in hunk.lines:
            number += line[:1] != b"+"
            if line[:1] != b" ":
                edits.append(_Edit(max(number, 1), line[1:]))
    return [edit for edit in edits if edit.text.strip()] or edits
