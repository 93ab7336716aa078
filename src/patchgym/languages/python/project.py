"""What a project's build backend says of it: its name, dependencies and package roots."""

import hashlib
import json
import logging
import re
import shutil
import tempfile
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import PathDistribution
from pathlib import Path

from patchgym.environments.cache import cached, key_of
from patchgym.environments.sources import Tree
from patchgym.errors import InputError
from patchgym.languages.python import poetry
from patchgym.languages.python.installing import Installer
from patchgym.languages.python.tables import read_toml

log = logging.getLogger(__name__)

_BUILD_FILE = re.compile(
    r"(.*/)?(pyproject\.toml|setup\.(py|cfg)|PKG-INFO|[^/]*req[^/]*(/[^/]*)?\.(txt|in)|VERSION.*)"
)
_VERSION_LINE = re.compile(rb"(?im)^\w*version\w*\s*[:=].*")
# A clean tree has no tags to take a version from.
_VERSION_VARIABLES = (
    "SETUPTOOLS_SCM_PRETEND_VERSION",
    "PDM_BUILD_SCM_VERSION",
    "PBR_VERSION",
    "POETRY_DYNAMIC_VERSIONING_BYPASS",
    "UV_DYNAMIC_VERSIONING_BYPASS",
)
_failed_builds: set[str] = set()  # of this process only, since the cause may be mended


@dataclass(frozen=True)
class Project:
    """Its paths are relative to the tree's root."""

    name: str = ""
    version: str = "0"
    requires: list[str] = field(default_factory=list)
    """As in a wheel's metadata: those of an extra carry a marker."""
    entry_points: str = ""
    roots: list[str] = field(default_factory=list)
    """The folders that an editable install would put on the path."""
    renamed: dict[str, str] = field(default_factory=dict)
    """Package -> its folder, where that has another name."""
    generated: dict[str, Path] = field(default_factory=dict)
    """Path -> a file that only a build makes, such as `_version.py` or an extension module."""


def read_project(tree: Tree, folder: Path, installer: Installer) -> Project:
    """The project in this folder of the tree. Commits that build alike share one build."""
    if _has_backend(tree.path / folder):
        key = key_of(_build_inputs(tree.path), folder, installer.python.version)
        try:
            if key not in _failed_builds:
                project = _built(tree, folder, installer, key)
                if any("version" not in Path(path).name for path in project.generated):
                    return _built(tree, folder, installer, key_of(key, tree.digest))
                return project
        except InputError as error:
            _failed_builds.add(key)
            log.warning("%s", error)
    return _declared(tree.path, folder)


def _is_missing(target: Path) -> bool:
    """Whether a built file belongs here. A compiled copy of a module would hold its fix."""
    source = target.with_name(target.name.partition(".")[0] + ".py")
    return target.parent.is_dir() and not target.exists() and not source.exists()


def _has_backend(folder: Path) -> bool:
    pyproject = read_toml(folder / "pyproject.toml")
    tool = pyproject.get("tool", {})
    if False in (tool.get("uv", {}).get("package"), tool.get("poetry", {}).get("package-mode")):
        return False
    return (
        (folder / "setup.py").is_file()
        or "build-system" in pyproject
        or "setuptools" in tool
        or "dynamic" in pyproject.get("project", {})
    )


def _build_inputs(root: Path) -> str:
    """A digest of what decides metadata and layout: build files, versions and package folders."""
    digest = hashlib.sha256()
    for name, path in _files(root).items():
        if _BUILD_FILE.fullmatch(name):
            digest.update(bytes(Path(name)) + path.read_bytes())
        elif name.endswith(".py"):
            digest.update(b"".join(_VERSION_LINE.findall(path.read_bytes())))
            if path.name == "__init__.py" or name.removeprefix("src/") == path.name:
                digest.update(bytes(Path(name)))
    return digest.hexdigest()


def _files(root: Path) -> dict[str, Path]:
    return {str(path.relative_to(root)): path for path in sorted(root.rglob("*")) if path.is_file()}


def _built(tree: Tree, folder: Path, installer: Installer, key: str) -> Project:
    def build(draft: Path) -> None:
        log.info("building the project, to learn its dependencies and layout")
        with tempfile.TemporaryDirectory() as scratch:
            copy, wheel = Path(scratch, "tree"), Path(scratch, "wheel")
            shutil.copytree(tree.path, copy, symlinks=True)
            released = (copy / folder / "PKG-INFO").exists()
            installer.uv_pip(
                *("install", "--no-deps", "--link-mode=copy", "--target", wheel, copy / folder),
                *("--python", installer.python.executable),
                failure="the project does not build, so its tests run on the plain tree",
                env={} if released else dict.fromkeys(_VERSION_VARIABLES, "0.0"),
            )
            project = _from_wheel(wheel, tree.path, folder)
            for number, built in enumerate(project.generated.values()):
                shutil.copy(built, draft / str(number))
        (draft / "project.json").write_text(json.dumps(asdict(project), default=str))

    kept = cached("projects", key, build)
    project = Project(**json.loads((kept / "project.json").read_text()))
    generated = {path: kept / str(number) for number, path in enumerate(project.generated)}
    return replace(project, generated=generated)


def _from_wheel(wheel: Path, root: Path, folder: Path) -> Project:
    """Whatever the backend, each package of the wheel is where the tree has most of its files."""
    info = PathDistribution(next(wheel.glob("*.dist-info")))
    twins = defaultdict(list)
    for path in (root / folder).rglob("*.py"):
        if path.is_file():
            twins[path.name, path.read_bytes()].append(path.relative_to(root))
    roots, renamed = [], {}
    generated: dict[str, Path] = {}
    for top in sorted(wheel.iterdir()):
        if top.name == "bin":
            continue  # scripts
        modules = [top] if top.suffix == ".py" else sorted(top.rglob("*.py"))
        votes = Counter(
            (twin, *twin.parents)[len(inner.parts)]
            for module in modules
            for inner in [module.relative_to(top)]
            for twin in sorted(twins[module.name, module.read_bytes()])
            if twin.parts[len(twin.parts) - len(inner.parts) :] == inner.parts
        )
        if votes:
            home = max(votes, key=lambda at: (votes[at], at.name == top.name, -len(at.parts)))
            if home.name == top.name:
                roots.append(str(home.parent))
            else:
                renamed[top.name] = str(home)
            built = (*modules, *top.rglob("*.so"))
            generated |= {str(home / path.relative_to(top)): path for path in built}
    roots = list(dict.fromkeys(roots)) or ([] if renamed else _usual_roots(root, folder))
    for path in (*wheel.glob("*.py"), *wheel.glob("*.so")):
        if path.suffix == ".so" or not twins[path.name, path.read_bytes()]:
            generated[str(Path(*roots[:1], path.name))] = path
    generated = {name: path for name, path in generated.items() if _is_missing(root / name)}
    entry_points = info.read_text("entry_points.txt") or ""
    # A dependency on another folder of the tree names the copy that was built.
    requires = [line.replace(str(wheel.parent), "") for line in info.requires or ()]
    return Project(info.name, info.version, requires, entry_points, roots, renamed, generated)


def _usual_roots(root: Path, folder: Path) -> list[str]:
    """Where no backend says, the default of them all."""
    return [
        str(at)
        for at in (folder / "src", folder / "lib")
        if any((root / at).rglob("*.py")) and not (root / at / "__init__.py").exists()
    ] or [str(folder)]


def _declared(root: Path, folder: Path) -> Project:
    """From a release's metadata, or else from `pyproject.toml` alone."""
    roots = _usual_roots(root, folder)
    eggs = [egg for at in (*roots, str(folder)) for egg in (root / at).glob("*.egg-info/PKG-INFO")]
    if eggs and (root / folder / "PKG-INFO").is_file():
        info = PathDistribution(eggs[0].parent)
        entry_points = info.read_text("entry_points.txt") or ""
        return Project(info.name, info.version, info.requires or [], entry_points, roots)
    pyproject = root / folder / "pyproject.toml"
    table = read_toml(pyproject, "tool", "poetry") | read_toml(pyproject, "project")
    requires = table.get("dependencies", [])
    requires = poetry.requirements(requires) if isinstance(requires, dict) else list(requires)
    for extra, lines in table.get("optional-dependencies", {}).items():
        for line in lines:
            requirement, _, marker = line.partition(";")
            condition = f"({marker}) and " if marker else ""
            requires.append(f"{requirement} ; {condition}extra == '{extra}'")
    name, version = table.get("name", ""), table.get("version", "0")
    return Project(name, version, requires, _declared_entry_points(root / folder), roots)


def _declared_entry_points(folder: Path) -> str:
    table = read_toml(folder / "pyproject.toml", "project")
    groups = {"console_scripts": table.get("scripts", {}), **table.get("entry-points", {})}
    return "".join(
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
        for group, points in groups.items()
    )
