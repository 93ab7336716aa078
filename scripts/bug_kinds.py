"""Counts the real fixes that undo a bug of each kind. Those counts weight the planted kinds.

    python scripts/bug_kinds.py FILE...

Each file comes from `tasks mine` or `tasks examples --from history`. A fix counts for a kind if
planting that kind in the fixed code gives the old code back, apart from comments and layout.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

from patchgym.languages.registry import language_of
from patchgym.patches import apply_patch, parse_patch
from patchgym.records import Task
from patchgym.tasks.examples.files import buggy_files
from patchgym.tasks.prose import code_lines
from patchgym.tasks.store import TaskFile


def kinds_undone(task: Task) -> set[str]:
    assert task.location
    path, before = task.location.file, buggy_files(task)
    fixed = apply_patch(parse_patch(task.fix), before)[path] or b""
    offers = language_of(task).mutations(path, fixed)
    offers = [each for each in offers if each.location.function == task.location.function]
    if not offers or before.keys() != {path}:
        return set()
    # The lines around the function are the same in all of these texts.
    first, last = offers[0].location.function_lines or (1, 0)
    tail = offers[0].buggy_text().count("\n") + 1 - last

    def code(text: str) -> str:
        lines = text.split("\n")
        function = "\n".join(lines[first - 1 : len(lines) - tail])
        kept = code_lines(path, function).values()
        return "\n".join(re.sub(r"(?<=\S)\s+|[(),]", "", line).replace("'", '"') for line in kept)

    old = code(before[path].decode(offers[0].encoding, "replace"))
    bugs = [(each, code(each.buggy_text())) for each in offers]
    if exact := {each.kind for each, text in bugs if text == old}:
        return exact
    # Each half of a pair brings back something of the old code, and removes nothing else.
    old_lines, new_lines = set(old.splitlines()), set(code(offers[0].text).splitlines())
    halves = [
        each for each, text in bugs if set(text.splitlines()) ^ new_lines <= old_lines ^ new_lines
    ]
    pairs = (one.joined(other) for at, one in enumerate(halves) for other in halves[:at])
    return {pair.kind for pair in pairs if pair and code(pair.buggy_text()) == old}


def main(files: list[str]) -> None:
    counts: Counter[str] = Counter()
    for file in files:
        for task in TaskFile(Path(file)):
            counts.update(kinds_undone(task) or ["unmatched"])
            counts["fixes"] += 1
    print(json.dumps(dict(counts.most_common())))


if __name__ == "__main__":
    main(sys.argv[1:])
