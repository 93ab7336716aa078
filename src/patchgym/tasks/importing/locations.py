"""Where an imported task's bug is: in the first file that its fix changes.

With the clean tree, that is exact down to the method. A patch alone shows only the top-level
function or class.
"""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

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
    exact = parse_patch(make_patch(file.path, before, fixed[file.path]))
    return _from_source(exact[0], before) if exact else None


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


def _from_source(file: FilePatch, source: bytes) -> Location:
    edits = _edits(file.hunks)
    for name, node in _functions(source):
        first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        last = node.end_lineno or first
        if all(_is_inside(edit, first, last, node.col_offset) for edit in edits):
            lines = (edits[0].line, edits[-1].line)
            return Location(
                file=file.path, function=name, function_lines=(first, last), lines=lines
            )
    return Location(file=file.path, lines=_first_span(file))


def _is_inside(edit: _Edit, first: int, last: int, indent: int) -> bool:
    """Code that is added behind the last line belongs to the function only if it is indented."""
    deeper = len(edit.text) - len(edit.text.lstrip()) > indent
    return first <= edit.line < last or (edit.line == last and deeper)


def _functions(source: bytes) -> Iterator[tuple[str, ast.FunctionDef | ast.AsyncFunctionDef]]:
    """Functions and methods. One that is nested in another counts as part of it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            pending: list[tuple[str, ast.AST]] = [("", ast.parse(source))]
    except (SyntaxError, ValueError, RecursionError):
        return
    for prefix, node in pending:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + node.name, node
        elif not isinstance(node, ast.expr):
            inner = f"{prefix}{node.name}." if isinstance(node, ast.ClassDef) else prefix
            pending += [(inner, child) for child in ast.iter_child_nodes(node)]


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
