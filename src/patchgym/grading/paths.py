"""Decides which changes count. It is an allow-list: what is not known to be source is dropped."""

import io
import re
import sys
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from posixpath import basename, dirname, splitext

from patchgym.languages.python.paths import HARNESS, TEST_FILE, TEST_FOLDER
from patchgym.languages.registry import language_named, language_of
from patchgym.languages.runs import files_of
from patchgym.patches import Changes, parse_patch, touched_paths
from patchgym.records import Task

_CODE = {".py", ".pyi", ".pyx", ".pxd", ".go", ".c", ".h", ".cc", ".cpp", ".hpp", ".rs"}
_BUILT = re.compile(r"(build|dist|vendor)/|(.*/)?(\.[^/]+|site-packages|node_modules)/")
_TAKEN_NAMES = sys.stdlib_module_names | {"pytest", "_pytest", "pluggy", "py", "iniconfig"}


def folders_of(path: str) -> list[str]:
    """`a/b/c.py` is in `a/b` and in `a`."""
    return [path[:end] for end in range(len(path) - 1, 0, -1) if path[end] == "/"]


def is_plain_path(path: str) -> bool:
    """Relative, inside the tree, and printable, with names short enough to take a suffix."""
    parts = path.split("/")
    return (
        path.isprintable()
        and "\\" not in path
        and len(path) < 1000
        and all(part not in ("", ".", "..") and len(part.encode()) < 240 for part in parts)
    )


def doctest_modules(task: Task) -> set[str]:
    """Python files whose required tests are all doctests, which are named after the module."""
    doctests: set[str] = set()
    others: set[str] = set()
    for test in (*task.tests.fail_to_pass, *task.tests.pass_to_pass):
        if found := re.fullmatch(r"Doctest: ([\w.]+)", test):  # unittest's, which names no file
            stems = folders_of(found[1].replace(".", "/") + "/")
            doctests |= {stem + end for stem in stems for end in (".py", "/__init__.py")}
            continue
        path, _, name = test.partition("::")
        module = basename(path.removesuffix("/__init__.py").removesuffix(".py"))
        is_doctest = path.endswith(".py") and module in name.partition("[")[0].split(".")
        is_function = name.startswith("test") and "." not in name.partition("[")[0]
        (doctests if is_doctest and not is_function else others).add(path)
    return doctests - others


def files_of_targets(task: Task) -> set[str]:
    """The files of the failing tests, as far as their ids tell."""
    plan = task.tests
    files = files_of(plan.fail_to_pass)
    for test in plan.fail_to_pass if plan.runner == "unittest" else ():
        if found := re.fullmatch(r"(\w+) \(([\w.]+?)\.\w+(\.\1)?\)", test):
            module = "".join(plan.options[1:2]) if found[2] == "__main__" else found[2]
            files.add(module.replace(".", "/") + ".py")
    return files - doctest_modules(task)


class SourcePaths:
    """Sorts the paths of one task's tree into source, tests and the rest."""

    def __init__(self, task: Task, files: Collection[str], links: Collection[str] = ()) -> None:
        plan = task.tests
        self._files, self._links, self._plan = set(files), set(links), plan
        self._language = language_of(task)
        self._is_python = self._language is language_named("python")
        innermost = {path.rpartition("/")[0] + "/" for path in files}
        self._folders = {folder for path in innermost for folder in folders_of(path)}
        self._fixed = touched_paths(parse_patch(task.fix))
        self._named_tests = (
            files_of((*plan.fail_to_pass, *plan.pass_to_pass)) - doctest_modules(task)
            | touched_paths(parse_patch(plan.test_patch))
            | set(plan.files)
        )
        # A folder that the trusted fix changes is source, even if it is called `django/test`.
        fix_folders = {folder for path in self._fixed for folder in folders_of(path)}
        self._test_folders = {
            folder
            for folder in self._folders - fix_folders
            if TEST_FOLDER.fullmatch(basename(folder))
        } | {dirname(path) for path in self._named_tests if self._is_suite(dirname(path))}
        self._test_folders -= fix_folders
        self._packages = {dirname(path) for path in self._fixed} | {
            dirname(path) for path in files if path.endswith(("/__init__.py", ".go"))
        }

    def _is_suite(self, folder: str) -> bool:
        """Holds required tests, and is neither the root nor a package of the project."""
        return bool(folder) and self._is_python and f"{folder}/__init__.py" not in self._files

    def is_test(self, path: str) -> bool:
        """A test, its helper, its data or its configuration."""
        if path in self._named_tests or HARNESS.search(path):
            return True
        if path in self._fixed:
            return False
        if not self._is_python and self._language.is_test(path):
            return True
        return not self._test_folders.isdisjoint(folders_of(path)) or (
            path in self._files and bool(TEST_FILE.fullmatch(basename(path)))
        )

    def is_source(self, path: str) -> bool:
        """Whether a change here can count. A new file may also have to be used: see `select`."""
        if not is_plain_path(path) or not self._links.isdisjoint([path, *folders_of(path)]):
            return False
        if self.is_test(path) or self._shadows(path):
            return False
        if patterns := self._plan.source_paths:
            places = [path, *folders_of(path)]
            return any(fnmatchcase(at, glob.rstrip("/")) for at in places for glob in patterns)
        if path in self._fixed:
            return True
        if _BUILT.match(path):
            return False
        is_code = splitext(path)[1] in _CODE or self._language.is_code(path)
        return self._plan.runner == "script" or is_code or self._in_package(path)

    def sources(self) -> set[str]:
        return self._files_that(self.is_source)

    def tests(self) -> set[str]:
        return self._files_that(self.is_test)

    def _files_that(self, holds: Callable[[str], bool]) -> set[str]:
        """Tasks of one tree mostly differ only in the files that they name, so share the rest."""
        plan, named = self._plan, self._files & (self._named_tests | self._fixed)
        folders = map(frozenset, (self._test_folders, self._packages, self._links))
        asked, found = _answers(
            holds.__name__, self._language, plan.runner, plan.source_paths, *folders
        )
        new = self._files - asked - named
        found |= set(filter(holds, new))
        asked |= new
        return (found & self._files) - named | set(filter(holds, named))

    def select(self, changes: Changes) -> Changes:
        """The changes that count."""
        allowed = {path: data for path, data in changes.items() if self.is_source(path)}
        kept: Changes = {}
        while used := self.in_use([path for path in allowed if path not in kept], kept, allowed):
            kept |= {path: allowed[path] for path in used}
        return {path: kept[path] for path in sorted(kept) if not self._collides(path, kept)}

    def in_use(
        self, paths: list[str], kept: Changes, contents: Mapping[str, bytes | None] = {}
    ) -> list[str]:
        """Those that are surely no scratch files, or else those that the `kept` changes name."""
        sure = [path for path in paths if not self._may_be_scratch(path, contents.get(path))]
        if sure or not paths:
            return sure
        names = {word for path in paths for word in _name_of(path)}
        lines = (line for data in kept.values() for line in io.BytesIO(data or b""))
        words = {word for line in lines for word in _words(line) & names}
        return [path for path in paths if _name_of(path) <= words]

    def _in_package(self, path: str) -> bool:
        return not self._packages.isdisjoint(folders_of(path))

    def _shadows(self, path: str) -> bool:
        """Whether `import` could find a new file in place of the standard library or pytest."""
        top = re.match(r"((?:src|lib)/)?(\w+)(\.py$|/.*\.py$)", path)
        if top is None or top[2] not in _TAKEN_NAMES or path in self._files or path in self._fixed:
            return False
        return f"{top[1] or ''}{top[2]}/__init__.py" not in self._files

    def _may_be_scratch(self, path: str, data: bytes | None) -> bool:
        if path in self._files or path in self._fixed:
            return False
        if self._plan.source_paths or self._plan.runner == "script":
            return False
        if path.endswith(".go"):  # a whole folder is compiled, and a stray program breaks that
            return bool(re.search(rb"(?m)^(package main\b|func main\()", data or b""))
        if self._plan.runner == "junit":  # its build may take in a whole folder
            return not self._language.is_code(path)
        is_module = splitext(path)[1] in _CODE and not TEST_FILE.fullmatch(basename(path))
        new_tests = any(
            TEST_FOLDER.fullmatch(basename(folder))
            for folder in folders_of(path)
            if folder not in self._folders
        )
        return new_tests or not (is_module and self._in_package(path))

    def _collides(self, path: str, kept: Changes) -> bool:
        """A file cannot stand where a folder does, nor the other way round."""
        return path in self._folders or any(
            kept[folder] is not None if folder in kept else folder in self._files
            for folder in folders_of(path)
        )


@lru_cache(maxsize=16)
def _answers(*question: object) -> tuple[set[str], set[str]]:
    """The files of which it was asked, and those of which it holds."""
    return set(), set()


def _words(text: bytes) -> set[bytes]:
    return set(re.findall(rb"\w+", text))


def _name_of(path: str) -> set[bytes]:
    """The words by which source would import this module, or open this file."""
    module = re.sub(r"/(__init__\.py|index\.[cm]?[jt]sx?)$", "", path)
    return _words(splitext(basename(module))[0].encode())
