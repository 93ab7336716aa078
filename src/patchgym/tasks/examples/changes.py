"""Finds the functions whose code changes a little between two versions of a file."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from itertools import dropwhile
from typing import NamedTuple

from patchgym.environments.cache import key_of
from patchgym.languages.protocol import Function, Language
from patchgym.patches import make_patch
from patchgym.records import Location, Task
from patchgym.tasks.examples.settings import ExampleSettings
from patchgym.tasks.examples.trees import in_language
from patchgym.tasks.prose import code_lines

_STYLE = re.compile(r"""\bu(?=["'])|[\s"'\\(),;]""")  # all that a formatter would change
_OPENS_BODY = (":", "{")


class Version:
    """A file, read as Latin-1 so that every byte survives."""

    def __init__(self, path: str, data: bytes, language: Language) -> None:
        self.path, self.data, self.lines = path, data, data.splitlines(keepends=True)
        self.language = language
        self.code = code_lines(path, data.decode("latin-1"))
        functions = language.functions(path, data)
        names = Counter(function.name for function in functions)
        # A name that is defined twice, as by a property, cannot be matched with the other version.
        self.functions = {each.name: each for each in functions if names[each.name] == 1}

    def code_of(self, function: Function) -> dict[int, str]:
        numbers = range(function.first - 1, function.last)
        return {number: self.code[number] for number in numbers if number in self.code}

    def code_around(self, function: Function) -> list[str]:
        return [
            line for at, line in self.code.items() if not function.first <= at + 1 <= function.last
        ]


class Changed(NamedTuple):
    """One function, whose code differs by more than its style."""

    before: Version
    after: Version
    name: str

    def example(self, blank: Task, settings: ExampleSettings, commit: str | None) -> Task | str:
        """The old file, and a fix of this function's code alone. Or why that is no lesson."""
        before, after = self.before, self.after
        function = before.functions[self.name]
        old, new = before.code_of(function), after.code_of(after.functions[self.name])
        matcher = SequenceMatcher(None, list(old.values()), list(new.values()), autojunk=False)
        edits = [edit[1:] for edit in matcher.get_opcodes() if edit[0] != "equal"]
        size = sum(stop - start + end - begin for start, stop, begin, end in edits)
        body = list(dropwhile(lambda line: not line.endswith(_OPENS_BODY), old.values()))[1:]
        if edits[0][0] < len(old) - len(body):
            return "new_signature"
        if size > settings.max_changed_lines:
            return "too_large"
        if len(old) > (settings.max_function_lines or len(old)):
            return "function_too_long"

        olds, news, lines = list(old), list(new), list(before.lines)
        touched = []
        for start, stop, begin, end in reversed(edits):
            first = olds[start] if stop > start else olds[start - 1] + 1
            last = olds[stop - 1] + 1 if stop > start else first
            if not lines[first - 1].endswith((b"\n", b"\r")):
                lines[first - 1] += b"\n"
            added = after.lines[news[begin] : news[end - 1] + 1] if end > begin else []
            lines[first:last] = added
            touched += [min(first + 1, last), last]  # added code belongs next to the line above
        fix = make_patch(before.path, before.data, b"".join(lines))
        place = Location(
            file=before.path,
            function=self.name,
            function_lines=(function.first, function.last),
            lines=(min(touched), max(touched)),
            commit=commit,
        )
        # The same change has the same id, wherever in a history it is made again.
        change = key_of(self.name, *old.values(), "becomes", *new.values())[:10]
        update = {"id": f"{blank.id}.{change}", "location": place, "fix": fix}
        update["files"] = {before.path: before.data}
        return in_language(blank, before.language).model_copy(update=update)


def changed_functions(before: Version, after: Version) -> Iterator[Changed]:
    for name in sorted(before.functions.keys() & after.functions.keys()):
        old, new = (side.code_of(side.functions[name]).values() for side in (before, after))
        if _without_style(old) != _without_style(new):
            yield Changed(before, after, name)


def _without_style(lines: Iterable[str]) -> str:
    return _STYLE.sub("", "".join(lines))
