"""Reads the lists of dependencies that a project keeps beside its metadata, in any tool's place."""

import ast
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from patchgym.languages.python import poetry
from patchgym.languages.python.tables import read_ini, read_text, read_toml

log = logging.getLogger(__name__)

_FILE_NAME = re.compile(r"(?:(\w+)[-_./])?requirements(?:[-_./](\w+))?\.txt")
_INDEX = re.compile(r"(-i|-f|--(extra-)?index-url|--find-links)\b.*")


class Declarations:
    """Of one folder. A line is a requirement, or else a path in the tree: `./folder[extras]`."""

    def __init__(self, root: Path, folder: Path) -> None:
        self.lists: dict[str, list[str]] = defaultdict(list)
        """By name, such as `test` or `dev`. `main` is for a project that has no metadata."""
        self.constraints: list[str] = []
        self.has_index = False
        self._root, self._here = root, root / folder
        self._read: set[Path] = set()
        self._pyproject = read_toml(self._here / "pyproject.toml")
        self._groups = self._pyproject.get("dependency-groups", {})
        self.members: list[str] = list(self._local_sources())
        """The paths of other projects in the tree, which this one depends on."""
        for name, lines in (*self._in_pyproject(), *self._in_tox(), *self._in_other_files()):
            self.lists[name.lower()] += self._lines(lines, self._here)
        for path in sorted((*self._here.glob("*.txt"), *self._here.glob("*/*.txt"))):
            if named := _FILE_NAME.fullmatch(str(path.relative_to(self._here))):
                self.lists[(named[2] or named[1] or "main").lower()] += self._file(path)
        self.has_index |= bool(self._tool("uv", "index") or self._tool("poetry", "source"))

    def _tool(self, *keys: str) -> Any:
        value = self._pyproject.get("tool", {})
        for key in keys:
            value = value.get(key, {})
        return value

    def _in_pyproject(self) -> Iterator[tuple[str, Iterable[str]]]:
        defaults = self._tool("uv", "default-groups")
        for name in self._groups:
            yield name, _group(self._groups, name)
            if defaults == "all" or name in defaults:
                yield "dev", _group(self._groups, name)
        yield "dev", self._tool("uv", "dev-dependencies")
        yield "dev", self._tool("rye", "dev-dependencies")
        yield "dev", poetry.requirements(self._tool("poetry", "dev-dependencies"))
        for name, group in self._tool("poetry", "group").items():
            yield name, poetry.requirements(group.get("dependencies", {}))
        yield from self._tool("pdm", "dev-dependencies").items()
        environments = self._tool("hatch", "envs") | read_toml(self._here / "hatch.toml", "envs")
        for name, table in environments.items():
            lines = [*table.get("dependencies", ()), *table.get("extra-dependencies", ())]
            lines.append(f".[{','.join(table.get('features', ()))}]")
            yield {"default": "dev", "hatch-test": "test"}.get(name, name), lines

    def _in_tox(self) -> Iterator[tuple[str, Iterable[str]]]:
        ini = read_ini(self._here / "tox.ini", "testenv")
        table = (
            {key: re.split(r"\n" if key == "deps" else r"[\n,]", ini[key]) for key in ini}
            or read_toml(self._here / "tox.toml", "env_run_base")
            or self._tool("tox", "env_run_base")
        )
        deps, extras, groups = (
            # A line with a condition, as in `py27: mock`, is for other environments.
            [
                line.strip()
                for line in table.get(key, ())
                if isinstance(line, str) and ": " not in line
            ]
            for key in ("deps", "extras", "dependency_groups")
        )
        yield "test", [re.sub(r"\{(toxinidir|tox_root)}", ".", line) for line in deps]
        yield "test", [f".[{extra}]" for extra in extras]
        yield "test", [line for name in groups for line in _group(self._groups, name)]

    def _in_other_files(self) -> Iterator[tuple[str, Iterable[str]]]:
        for name, key in (("main", "packages"), ("dev", "dev-packages")):
            yield name, poetry.requirements(read_toml(self._here / "Pipfile", key))
        setup_cfg = read_ini(self._here / "setup.cfg", "options")
        yield "test", setup_cfg.get("tests_require", "").splitlines()
        # No metadata holds these, and setuptools has stopped reading them.
        setup = read_text(self._here / "setup.py")
        if found := re.search(r"(?s)\btests?_requires?\s*=\s*(\[(?:\[.*?]|[^[])*?])", setup):
            with suppress(ValueError, SyntaxError):
                yield "test", list(map(str, ast.literal_eval(found[1])))

    def _local_sources(self) -> Iterator[str]:
        workspace = self._tool("uv", "workspace")
        members, excluded = (
            {path for pattern in workspace.get(key, ()) for path in self._matching(pattern)}
            for key in ("members", "exclude")
        )
        groups = [group.get("dependencies", {}) for group in self._tool("poetry", "group").values()]
        tables = [self._tool("poetry", key) for key in ("dependencies", "dev-dependencies")]
        paths = [
            self._here / place["path"]
            for table in (self._tool("uv", "sources"), *tables, *groups)
            for place in table.values()
            if isinstance(place, dict) and "path" in place
        ]
        for path in (*sorted(members - excluded), *paths):
            yield from self._local(path)

    def _matching(self, pattern: str) -> list[Path]:
        found = self._here.glob(os.path.join(os.path.normpath(pattern), "pyproject.toml"))
        return [path.parent for path in found]

    def _local(self, path: Path, extras: str = "") -> Iterator[str]:
        inner = os.path.relpath(path.resolve(), self._root.resolve())
        if path.is_dir() and not inner.startswith(".."):
            yield f"./{inner}{extras}"
        else:
            log.warning("the source depends on %s, which is no folder of it; try --require", inner)

    def _file(self, path: Path) -> list[str]:
        path = path.resolve()
        if not path.is_relative_to(self._root.resolve()):
            outside = os.path.relpath(path, self._root.resolve())
            log.warning("the source's requirements include %s, which is not in it", outside)
            return []
        if path in self._read:
            return []
        self._read.add(path)  # so that cycles end
        lines = list(
            self._lines(re.sub(r"\\\r?\n", " ", read_text(path)).splitlines(), path.parent)
        )
        self._read.remove(path)
        return lines

    def _lines(self, lines: Iterable[str], folder: Path) -> Iterator[str]:
        """pip's grammar. It finds included files from their own folder, and projects from ours."""
        for line in lines:
            line = re.sub(r"^(-e|--editable)[\s=]*|(^|\s)(#|--hash).*", "", line.strip()).strip()
            line = re.sub(r"^(\S+ @ )?(file:///\$\{PROJECT_ROOT}|\{root:uri})|^file:\.", ".", line)
            if included := re.fullmatch(r"(-[rc]|--requirement|--constraint)[\s=]*(.+)", line):
                found = self._file(folder / included[2])
                if included[1] in ("-r", "--requirement"):
                    yield from found
                else:
                    self.constraints += found
            elif _INDEX.fullmatch(line):
                self.has_index = True
            elif named := re.fullmatch(r"([\w+]+://[^#]+)#egg=([\w.-]+).*", line):
                yield f"{named[2]} @ {named[1]}"
            elif path := re.fullmatch(r"(\.[^[;#]*|[\w.-]+/[\w./-]*)(\[.*?])?([;#].*)?", line):
                yield from self._local(self._here / path[1].strip(), path[2] or "")
            elif line:
                yield line


def _group(groups: Mapping[str, Any], name: str) -> Iterator[str]:
    others = {key: items for key, items in groups.items() if key != name}  # so that cycles end
    for item in groups.get(name, ()):
        yield from [item] if isinstance(item, str) else _group(others, item["include-group"])
