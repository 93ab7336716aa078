"""Finds what a project's tests need, from wherever the project declares it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from patchgym.files import encoding_of
from patchgym.languages.python.project import Project
from patchgym.languages.python.requirements import checked
from patchgym.languages.python.tables import read_ini, read_toml

_TEST = ("test", "tests", "testing")
_DEV = ("dev", "develop", "development")
# These check style, measure, or reorder and rerun tests: none helps to decide a task.
_TOOLS = re.compile(
    r"(black|build|codecov|coverage|coveralls|flake8.*|isort|mypy|nox|pre-commit|py(lint|right)"
    r"|pycodestyle|ruff|sphinx.*|tox.*|twine|types-.*|pytest-(black|checkdocs|cov|enabler|flake8"
    r"|flakes|isort|mypy|pep8|pylint|random.*|rerunfailures|ruff|runner|sugar|xdist))"
)


def requirements_of(
    root: Path, project: Project, python: str, chosen: Sequence[str] | None
) -> list[str]:
    """The project's own dependencies, pytest, and `chosen` or else the test dependencies.

    A package that is named in `chosen` is installed as it says there, whatever the project says.
    """
    if chosen is None:
        tests = _test_requirements(root, project, python)
    else:
        tests = _resolve(checked(chosen), project, python)
    own = project.requires if project.name else _requirements_file(root / "requirements.txt", root)
    overridden = set() if chosen is None else set(map(_name, tests))
    needs = tests + [
        need for need in _resolve(own, project, python) if _name(need) not in overridden
    ]
    return sorted({*map(str, needs), *(() if "pytest" in map(_name, needs) else ("pytest",))})


def _test_requirements(root: Path, project: Project, python: str) -> list[Requirement]:
    imported = _imported_by_tests(root)

    def is_imported(need: Requirement) -> bool:
        name = _name(need)
        return not imported.isdisjoint({name, name.removeprefix("python-").removeprefix("py")})

    needs = [
        need
        for need in _resolve(_declared(root, project, _TEST), project, python)
        if is_imported(need) or not _TOOLS.fullmatch(_name(need))
    ]
    # Other extras and lists for development hold much else: take only what the tests import.
    others = _resolve(_declared(root, project, _DEV), project, python)
    known = {"pytest", *map(_name, needs)}
    return needs + [need for need in others if is_imported(need) and _name(need) not in known]


def _name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def _resolve(
    lines: Iterable[str], project: Project, python: str, extras: tuple[str, ...] = ()
) -> list[Requirement]:
    """Those that apply here. The project itself stands for the extras that are asked of it."""
    here = {"python_version": python.rpartition(".")[0], "python_full_version": python}
    found = []
    for line in lines:
        try:
            need = Requirement(line)
        except InvalidRequirement:
            continue  # an option of pip, a path or a substitution of tox
        if extras and "extra" not in str(need.marker):
            continue
        if need.marker and not need.marker.evaluate({**here, "extra": "".join(extras[-1:])}):
            continue
        need.marker = None
        if _name(need) != canonicalize_name(project.name):
            found.append(need)
            continue
        for extra in sorted(need.extras - set(extras)):
            found += _resolve(project.requires, project, python, (*extras, extra))
    return found


def _declared(root: Path, project: Project, names: tuple[str, ...]) -> Iterator[str]:
    pyproject = root / "pyproject.toml"
    yield f"{project.name}[{','.join(names)}]"
    for name in names:
        yield from _group(read_toml(pyproject, "dependency-groups"), name)
        yield from read_toml(pyproject, "tool", "poetry", "group", name, "dependencies")
        patterns = (f"requirements[-_/]{name}", f"{name}[-_/]requirements")
        for path in sorted((*root.glob("*.txt"), *root.glob("*/*.txt"))):
            if re.fullmatch("|".join(patterns), str(path.relative_to(root).with_suffix(""))):
                yield from _requirements_file(path, root)
    if names == _TEST:
        tox = read_ini(root / "tox.ini", "testenv")
        yield from _requirement_lines(tox.get("deps", "").replace("{toxinidir}/", ""), root, root)
        extras = re.findall(r"[\w.-]+", tox.get("extras", ""))
        yield f"{project.name}[{','.join(extras)}]"
    else:
        extras = re.findall(r"""extra\s*==\s*["']([\w.-]+)""", " ".join(project.requires))
        yield f"{project.name}[{','.join(extras)}]"
        yield from _requirements_file(root / "requirements.txt", root)
        yield from read_toml(pyproject, "tool", "poetry", "dev-dependencies")


def _group(groups: dict[str, list[str | dict[str, str]]], name: str) -> Iterator[str]:
    others = {key: items for key, items in groups.items() if key != name}  # so that cycles end
    for item in groups.get(name, ()):
        yield from [item] if isinstance(item, str) else _group(others, item["include-group"])


def _requirements_file(path: Path, root: Path, depth: int = 0) -> list[str]:
    if depth > 5 or not path.is_file() or not path.resolve().is_relative_to(root.resolve()):
        return []
    data = path.read_bytes()
    return list(
        _requirement_lines(data.decode(encoding_of(data), "replace"), path.parent, root, depth)
    )


def _requirement_lines(text: str, folder: Path, root: Path, depth: int = 0) -> Iterator[str]:
    for line in text.splitlines():
        line = re.sub(r"(^|\s)(#|--hash).*|\\$", "", line).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", line):
            yield from _requirements_file(folder / included[1], root, depth + 1)
        else:
            yield line


def _imported_by_tests(root: Path) -> set[str]:
    statement = re.compile(rb"^\s*(?:from|import)\s+(\w+)", re.MULTILINE)
    return {
        canonicalize_name(name.decode())
        for path in root.rglob("*.py")
        if "test" in str(path.relative_to(root)) and path.is_file()
        for name in statement.findall(path.read_bytes())
    }
