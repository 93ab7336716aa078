"""Examples from PyPI: the functions that change a little from one release to the next."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path

from packaging.utils import canonicalize_name

from patchgym.environments.releases import releases_of
from patchgym.environments.sources import clean_tree
from patchgym.errors import InputError
from patchgym.records import Task
from patchgym.settings import suggest
from patchgym.tasks.examples.changes import Changed, Version, changed_functions
from patchgym.tasks.examples.settings import ExampleSettings
from patchgym.tasks.examples.trees import source_files
from patchgym.tasks.splits import split_of

log = logging.getLogger(__name__)

# A release that changes more of a file's functions than both of these rewrites or modernises it.
FEW_FUNCTIONS, SWEEP = 4, 0.5

_PACKAGE = re.compile(r"(?i)pypi:\s*([a-z0-9][\w.-]*)\s*(?:==\s*(\S+)\s*)?")
_OLD_STYLE = re.compile(r"""["']\s*%[\s(]|\.format\(|super\(\w|\bsix\.|\.iter(items|keys|values)""")
_TYPING = re.compile(r"(?m)\bcast\(|^\s*[\w.]+: [^=\n]+ = ")
_WORD = re.compile(r"[A-Za-z_]\w*")


def from_releases(source: str, settings: ExampleSettings, skipped: Counter[str]) -> Iterator[Task]:
    """Newest first. Nothing says which of these changes are fixes."""
    if not (package := _PACKAGE.fullmatch(source)):
        raise InputError("--from releases needs pypi:name, or pypi:name==version for the newest")
    name = canonicalize_name(package[1])
    blank = Task(
        id=f"{name}.release",
        kind="unvalidated",
        statement="Find the bug and fix it.",
        repo=name,
        hint=settings.hint,
        bug_kind="release",
    )
    for newer, older in pairwise(islice(_trees(name, package[2], skipped), settings.releases)):
        files = source_files(older, skipped)
        for path in sorted(files.keys() & source_files(newer, Counter()).keys()):
            old, new = (older / path).read_bytes(), (newer / path).read_bytes()
            if old != new:
                before, after = (Version(path, data, files[path]) for data in (old, new))
                yield from _between(before, after, blank, settings, skipped)


def _between(
    before: Version, after: Version, blank: Task, settings: ExampleSettings, skipped: Counter[str]
) -> Iterator[Task]:
    changes = list(changed_functions(before, after))
    if len(changes) > max(FEW_FUNCTIONS, len(before.functions) * SWEEP):
        skipped["sweep"] += len(changes)
        return
    for changed in changes:
        found = changed.example(blank, settings, None)
        if isinstance(found, str):
            skipped[found] += 1
        elif _follows_other_changes(changed):
            skipped["part_of_more"] += 1
        elif _modernises(changed):
            skipped["new_style"] += 1
        else:
            yield found.model_copy(update={"split": split_of(found, settings)})


def _trees(name: str, newest: str | None, skipped: Counter[str]) -> Iterator[Path]:
    versions = releases_of(name)
    if newest and newest not in versions:
        raise InputError(f"pypi:{name} has no release {newest}; {suggest(newest, versions)}")
    for version in versions[versions.index(newest) if newest else 0 :]:
        try:
            yield clean_tree(f"pypi:{name}=={version}").path
        except InputError as error:
            log.warning("%s", str(error).partition(". ")[0])
            skipped["release_without_source"] += 1


def _follows_other_changes(changed: Changed) -> bool:
    """It starts to use a name that is new in the rest of the file, or drops one that goes there."""
    sides = [(side, side.functions[changed.name]) for side in (changed.before, changed.after)]
    old, new = (_words(side.code_of(function).values()) for side, function in sides)
    old_rest, new_rest = (_words(side.code_around(function)) for side, function in sides)
    return bool((new - old) & (new_rest - old_rest) or (old - new) & (old_rest - new_rest))


def _modernises(changed: Changed) -> bool:
    old, new = (
        "\n".join(side.code_of(side.functions[changed.name]).values())
        for side in (changed.before, changed.after)
    )
    fewer_old = len(_OLD_STYLE.findall(new)) < len(_OLD_STYLE.findall(old))
    return fewer_old or len(_TYPING.findall(new)) != len(_TYPING.findall(old))


def _words(lines: Iterable[str]) -> set[str]:
    return set(_WORD.findall("\n".join(lines)))
