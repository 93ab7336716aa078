"""Which files are source, and in which language, where no test run can tell."""

from collections import Counter
from functools import cache
from pathlib import Path

from patchgym.languages.protocol import Language
from patchgym.languages.registry import language_named, language_names
from patchgym.records import Task, TestPlan
from patchgym.tasks.mining.parts import matters

MAX_FILE_BYTES = 2**19  # a larger file was generated


def language_of_source(path: str) -> Language | None:
    """None for a test, for documentation, and for all else that is not the project's own code."""
    for language in map(language_named, _names()):
        if language.is_code(path):
            own = matters(path, language) and ".min." not in path
            return language if own and not language.is_test(path) else None
    return None


_names = cache(language_names)  # it reads the metadata of every installed package


def source_files(root: Path, skipped: Counter[str]) -> dict[str, Language]:
    found = {}
    for file in sorted(root.rglob("*")):
        path = file.relative_to(root).as_posix()
        if file.is_file() and not file.is_symlink() and (language := language_of_source(path)):
            if file.stat().st_size > MAX_FILE_BYTES:
                skipped["file_too_large"] += 1
            else:
                found[path] = language
    return found


def in_language(blank: Task, language: Language) -> Task:
    """A task's runner says what its language is, even where nothing runs."""
    return blank.model_copy(update={"tests": TestPlan(runner=language.runners[0])})
