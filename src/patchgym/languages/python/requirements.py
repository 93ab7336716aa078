"""Decides what to install, from what the projects of a tree declare and lock."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from patchgym.environments.sources import Tree
from patchgym.errors import InputError, without_credentials
from patchgym.languages.python import locks
from patchgym.languages.python.declarations import Declarations
from patchgym.languages.python.installing import Installer, Wanted
from patchgym.languages.python.project import Project, read_project
from patchgym.languages.python.pytest_options import configuration_of
from patchgym.languages.python.tables import read_toml

log = logging.getLogger(__name__)

_FOR_TESTS = re.compile(r"main|(unit[-_]?|py)?test(s|ing)?|dev(el(op(ment)?)?)?")
# These are large, and serve no test. The plugins among them would turn style checks into tests.
_TOOLS = re.compile(
    r"black|build|codecov|coveralls|flake8.*|furo|ipdb|ipython|isort|jupyter.*|mkdocs.*|mypy|nox"
    r"|bump.*|pdoc3?|pip-tools|portray"
    r"|pre-commit.*|(based)?pyright|pylint|pyrefly|ruff|.*sphinx.*|tox(-.*)?|twine|ty|types-.*|uv"
    r"|pytest-(black|checkdocs|enabler|flake8|flakes|isort|mypy|pep8|pylint|pycodestyle|ruff|sugar)"
)
# Tasks files that name no edition of the rules were validated with less, and with no lock file.
_FIRST_FOR_TESTS = re.compile(r"test(s|ing)?")
_FIRST_TOOLS = re.compile(
    rf"{_TOOLS.pattern}|coverage|pycodestyle|pytest-(cov|random.*|rerunfailures|runner|xdist)"
)
_LOCAL = re.compile(r"(\./[^[]*)(\[.*])?")
_IMPORT = re.compile(rb"""(?m)(?:^\s*(?:from|import)\s+|importorskip\(['"])(\w+)""")


def checked(requirements: Iterable[str]) -> list[str]:
    """Requirements as pip's grammar has them, so that none can be an option or a path."""
    lines = []
    for line in requirements:
        if (shown := without_credentials(line)) != line:  # tasks store their requirements
            raise InputError(f"{shown} has credentials in its URL; use git's credential helper")
        try:
            lines.append(str(Requirement(line)))
        except InvalidRequirement:
            raise InputError(
                f"{line!r} is not a requirement; write it as name or name==version"
            ) from None
    return lines


class Workspace:
    """The project at a tree's root, and those in the tree that it depends on."""

    def __init__(self, tree: Tree, installer: Installer, *, first_rules: bool = False) -> None:
        self._root, self._python = tree.path, installer.python.version
        self._first_rules = first_rules
        self.projects: dict[Path, Project] = {}
        self._declared: dict[Path, Declarations] = {}
        folders = [Path()]
        for folder in folders:
            if folder not in self.projects:
                self.projects[folder] = read_project(tree, folder, installer)
                found = self._declared[folder] = Declarations(tree.path, folder)
                lines = (*found.members, *self._listed(folder, for_tests=True))
                folders += [Path(local[1]) for line in lines if (local := _LOCAL.fullmatch(line))]
        self._by_name = {canonicalize_name(each.name): each for each in self.projects.values()}
        if any(found.has_index for found in self._declared.values()):
            _warn_of_index()

    def attempts(self, chosen: Sequence[str] | None) -> dict[str, Wanted]:
        """All that is declared, and then ever less of it. Each is named for what it gives up.

        `chosen` replaces the test dependencies, and wins over the project's own of the same name.
        """
        own = self._expand(line for each in self.projects.values() for line in each.requires)
        uv = read_toml(self._root / "pyproject.toml", "tool", "uv")
        limits = [line for found in self._declared.values() for line in found.constraints]
        limits += [*uv.get("constraint-dependencies", ()), *locks.sources(self._root)]
        constraints, overrides = (
            self._expand(limits),
            self._expand(uv.get("override-dependencies", ())),
        )
        locked = locks.locked_versions(self._root)
        if self._first_rules:
            locked, constraints, overrides = [], [], []
        if not self.projects[Path()].name and (self._first_rules or chosen is not None):
            own += self._expand(self._declared[Path()].lists["main"])

        def pinned(needs: list[Requirement]) -> Wanted:
            return Wanted(
                _with_pytest(map(str, needs)), locked, _lines(constraints), _lines(overrides)
            )

        if chosen is not None:
            tests = self._expand(checked(chosen))
            named = set(map(_name, tests))
            own, constraints, overrides = (
                [need for need in needs if _name(need) not in named]
                for needs in (own, constraints, overrides)
            )
            return {"": pinned(own + tests)}
        tests, essential = self._test_requirements()
        return {
            "": pinned(own + tests),
            "with only those test dependencies that the tests import": pinned(own + essential),
            "without the project's lock file and the pins of its test dependencies": Wanted(
                _with_pytest([*map(str, own), *map(_name, essential)])
            ),
        }

    def _test_requirements(self) -> tuple[list[Requirement], list[Requirement]]:
        """All of them, and those among them that are plugins of pytest or that the tests import."""
        imported = _imported_by_tests(self._root)

        def is_imported(need: Requirement) -> bool:
            name = _name(need)
            return not imported.isdisjoint({name, name.removeprefix("python-").removeprefix("py")})

        plugins = configuration_of(self._root).get("required_plugins", [])
        lines = plugins.split() if isinstance(plugins, str) else list(plugins)
        lines += [line for at in self.projects for line in self._listed(at, for_tests=True)]
        tools = _FIRST_TOOLS if self._first_rules else _TOOLS
        needs = [
            need
            for need in self._expand(lines)
            if is_imported(need) or not tools.fullmatch(_name(need))
        ]
        # Other lists are for docs, benchmarks and optional features, which tests may cover.
        known = {*map(_name, needs), *["pytest"] * self._first_rules}
        for folder in self.projects:
            for need in self._expand(self._listed(folder, for_tests=False)):
                if is_imported(need) and _name(need) not in known:
                    known.add(_name(need))
                    needs.append(need)
        return needs, [need for need in needs if is_imported(need) or "pytest" in _name(need)]

    def _listed(self, folder: Path, *, for_tests: bool) -> Iterator[str]:
        """The lines of the project's extras and other lists."""
        project = self.projects[folder]
        extras = re.findall(r"""extra\s*==\s*["']([\w.-]+)""", " ".join(project.requires))
        lists = [(extra, [f"./{folder}[{extra}]"]) for extra in sorted(set(extras))]
        names = _FIRST_FOR_TESTS if self._first_rules else _FOR_TESTS
        for name, lines in (*lists, *self._declared[folder].lists.items()):
            if bool(names.fullmatch(name)) == for_tests:
                yield from lines

    def _expand(self, lines: Iterable[str], extras: tuple[str, ...] = ()) -> list[Requirement]:
        """Those that apply here. A project of the tree stands for the extras that are asked of it.

        `extras` are those that led here, each as `project:extra`.
        """
        here = {
            "python_version": self._python.rpartition(".")[0],
            "python_full_version": self._python,
            "extra": extras[-1].partition(":")[2] if extras else "",
        }
        found = []
        for need in self._parsed(lines):
            if need.marker and not need.marker.evaluate(here):
                continue
            need.marker = None
            if (project := self._by_name.get(canonicalize_name(need.name))) is None:
                found.append(need)
                continue
            for extra in sorted({f"{project.name}:{name}" for name in need.extras} - set(extras)):
                optional = [line for line in project.requires if "extra" in line.partition(";")[2]]
                found += self._expand(optional, (*extras, extra))
        return found

    def _parsed(self, lines: Iterable[str]) -> Iterator[Requirement]:
        for line in lines:
            if local := _LOCAL.fullmatch(line):
                line = self.projects.get(Path(local[1]), Project()).name + (local[2] or "")
            try:
                yield Requirement(line)
            except InvalidRequirement:  # an option of pip, or a substitution of tox
                log.debug("%r is no requirement", line)


@cache
def _warn_of_index() -> None:
    log.warning(
        "the source names a package index, which is not used; add it to pip's configuration"
    )


def _name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def _lines(requirements: Iterable[Requirement]) -> list[str]:
    return sorted(set(map(str, requirements)))


def _with_pytest(lines: Iterable[str]) -> list[str]:
    return sorted({*lines, "pytest"})


def _imported_by_tests(root: Path) -> set[str]:
    return {
        canonicalize_name(name.decode())
        for path in root.rglob("*.py")
        if "test" in str(path.relative_to(root)) and path.is_file()
        for name in _IMPORT.findall(path.read_bytes())
    }
