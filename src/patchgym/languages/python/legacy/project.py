"""What a tree says of itself: its name, version, dependencies and import roots."""

import logging
import shutil
import tempfile
import zipfile
from dataclasses import replace
from email import message_from_string
from importlib.metadata import PathDistribution
from pathlib import Path

from patchgym.environments.cache import cached, key_of
from patchgym.environments.sources import Tree
from patchgym.errors import InputError
from patchgym.languages.python.interpreters import Interpreter
from patchgym.languages.python.legacy.installing import pip
from patchgym.languages.python.project import Project, declared_entry_points, is_missing
from patchgym.languages.python.tables import read_ini, read_toml

log = logging.getLogger(__name__)


def supported_pythons(root: Path) -> str:
    released = message_from_string(PathDistribution(root).read_text("PKG-INFO") or "")
    return (
        read_toml(root / "pyproject.toml", "project", "requires-python")
        or read_ini(root / "setup.cfg", "options").get("python_requires")
        or released.get("Requires-Python", "")
    )


def import_roots(root: Path) -> list[str]:
    """The folders that an editable install would put on the path."""
    setuptools = read_toml(root / "pyproject.toml", "tool", "setuptools")
    packages = setuptools.get("packages")
    declared = [
        setuptools.get("package-dir", {}).get(""),
        *(packages.get("find", {}).get("where", []) if isinstance(packages, dict) else []),
        read_ini(root / "setup.cfg", "options.packages.find").get("where"),
    ]
    usual = [name for name in ("src", "lib") if not (root / name / "__init__.py").exists()]
    found = [name for name in (*declared, *usual) if name and any((root / name).rglob("*.py"))]
    return list(dict.fromkeys([*found, "."]))


def read_project(tree: Tree, python: Interpreter) -> Project:
    """From the tree's own files where they tell enough, since a build is slow and runs code."""
    root = tree.path
    declared = _from_sdist(root) or _from_pyproject(root)
    compiled = any(path.suffix in (".c", ".cpp", ".pyx", ".rs") for path in root.rglob("*"))
    pyproject = read_toml(root / "pyproject.toml")
    buildable = (root / "setup.py").is_file() or {"project", "build-system"} & pyproject.keys()
    if buildable and (compiled or not declared):
        key = key_of(tree.digest, python.version)
        try:
            wheel = cached("wheels", key, lambda draft: _build_wheel(root, python, draft))
            built = _from_metadata(next(wheel.glob("*.dist-info")))
            return replace(built, generated=_generated_files(wheel, root))
        except InputError as error:
            log.warning("%s", error)
    return declared or _from_pyproject(root, partly=True) or Project()


def _from_metadata(folder: Path) -> Project:
    found = PathDistribution(folder)
    entry_points = found.read_text("entry_points.txt") or ""
    return Project(found.name, found.version, found.requires or [], entry_points)


def _from_sdist(root: Path) -> Project | None:
    if not (root / "PKG-INFO").is_file():
        return None
    for info in (*root.glob("*.egg-info/PKG-INFO"), *root.glob("*/*.egg-info/PKG-INFO")):
        if PathDistribution(info.parent).name == PathDistribution(root).name:
            return _from_metadata(info.parent)
    found = _from_metadata(root)
    return Project(found.name, found.version, found.requires, declared_entry_points(root))


def _from_pyproject(root: Path, *, partly: bool = False) -> Project | None:
    table = read_toml(root / "pyproject.toml", "project")
    dynamic = {"version", "dependencies", "optional-dependencies"} & set(table.get("dynamic", ()))
    if "name" not in table or (dynamic and not partly):
        return None
    requires = list(table.get("dependencies", ()))
    for extra, lines in table.get("optional-dependencies", {}).items():
        for line in lines:
            requirement, _, marker = line.partition(";")
            condition = f"({marker}) and " if marker else ""
            requires.append(f"{requirement} ; {condition}extra == '{extra}'")
    return Project(table["name"], table.get("version", "0"), requires, declared_entry_points(root))


def _build_wheel(root: Path, python: Interpreter, draft: Path) -> None:
    log.info("building the project, to learn its dependencies")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        shutil.copytree(root, scratch / "tree", symlinks=True)
        pip(
            python,
            scratch / "venv",
            ["wheel", "--no-deps", "--wheel-dir", name, str(scratch / "tree")],
            failure="the project does not build, so its tests run on the plain tree",
            # A clean tree has no tags to take a version from.
            env={} if (root / "PKG-INFO").exists() else {"SETUPTOOLS_SCM_PRETEND_VERSION": "0.0"},
        )
        with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
            wheel.extractall(draft)


def _generated_files(wheel: Path, tree: Path) -> dict[str, Path]:
    return {
        str(root / built.relative_to(wheel)): built
        for root in map(Path, import_roots(tree))
        for built in (*wheel.glob("*/**/*.py"), *wheel.rglob("*.so"))
        if is_missing(tree / root / built.relative_to(wheel))
    }
