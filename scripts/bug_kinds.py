"""Counts real fixes by the kind of planted bug that they undo: the weights in `tasks/bugs.py`.

    python scripts/bug_kinds.py EXAMPLES...

The files come from `patchgym tasks examples REPO --from history`, for Python projects.
"""

import json
import re
import sys
import textwrap
from collections import Counter
from difflib import SequenceMatcher
from itertools import chain

from patchgym.languages.python.bugs.finder import find_mutations
from patchgym.languages.python.functions import find_functions
from patchgym.patches import apply_patch, parse_patch
from patchgym.records import Task
from patchgym.tasks.examples.files import buggy_files
from patchgym.tasks.prose import code_lines
from patchgym.tasks.store import TaskFile

TOKEN = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\w+|[<>=!+*/-]+|[^\s\\(),]""")
Edits = list[tuple[int, int, tuple[str, ...]]]


def tokens(code: str) -> list[str]:
    return TOKEN.findall("\n".join(code_lines("a.py", code).values()).replace("'", '"'))


def edits(right: list[str], wrong: list[str]) -> Edits:
    opcodes = SequenceMatcher(None, right, wrong, autojunk=False).get_opcodes()
    return [(a, b, tuple(wrong[c:d])) for tag, a, b, c, d in opcodes if tag != "equal"]


def shape(changes: Edits) -> tuple[tuple[int, int, bool], ...]:
    """Which tokens go, and whether any come in their place."""
    return tuple((start, stop, bool(new)) for start, stop, new in changes)


def function_in(data: bytes, name: str) -> str:
    """Alone, since its bugs are then found many times as fast."""
    function = next(each for each in find_functions("a.py", data) if each.name == name)
    lines = data.splitlines(keepends=True)[function.first - 1 : function.last]
    return textwrap.dedent(b"".join(lines).decode(errors="replace"))


def only_adds(example: Task) -> bool:
    """The bug is an omission: its fix removes no token."""
    files, path = buggy_files(example), example.location.file
    versions = files[path], apply_patch(parse_patch(example.fix), files)[path]
    wrong, right = (tokens(function_in(data, example.location.function)) for data in versions)
    rest = iter(right)
    return all(token in rest for token in wrong)


def kinds_of(example: Task) -> tuple[str, set[str]]:
    """How well the bugs that could be planted in the fixed function match, and their kinds."""
    files, place = buggy_files(example), example.location
    fixed = function_in(apply_patch(parse_patch(example.fix), files)[place.file], place.function)
    right = tokens(fixed)
    real = edits(right, tokens(function_in(files[place.file], place.function)))
    bugs = find_mutations("a.py", fixed.encode())
    planted = [(bug.kind, edits(right, tokens(bug.buggy_text()))) for bug in bugs]
    planted = [(kind, changes) for kind, changes in planted if changes]
    if kinds := {kind for kind, changes in planted if changes == real}:
        return "the same bug", kinds
    if kinds := {kind for kind, changes in planted if shape(changes) == shape(real)}:
        return "the same place", kinds
    places = set(shape(real))
    parts = (shape(changes) for _, changes in planted if places.issuperset(shape(changes)))
    if places and set(chain.from_iterable(parts)) == places:
        return "several places", {"several_places"}
    return "none", set()


def main(paths: list[str]) -> None:
    matches: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    omissions = 0
    for example in chain.from_iterable(map(TaskFile, paths)):
        match, kinds = kinds_of(example)
        matches[match] += 1
        omissions += only_adds(example)
        for kind in kinds:
            counts[kind] += 1 / len(kinds)
    fixes = {kind: round(count) for kind, count in counts.most_common()}
    print(json.dumps({"matches": matches, "omissions": omissions, "fixes": fixes}))


if __name__ == "__main__":
    main(sys.argv[1:])
