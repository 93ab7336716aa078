"""Builds the environment of a JavaScript project: its tree, with links to a shared install.

No script of the project or of a dependency is run.
"""

import calendar
import json
import logging
import os
import re
import shutil
from datetime import date
from pathlib import Path

from patchgym.environments.cache import cached, key_of, link_or_copy
from patchgym.environments.prepared import Prepared
from patchgym.environments.sources import clean_tree, source_name
from patchgym.environments.tools import run_tool
from patchgym.languages.javascript.project import CODE, read_manifest, table
from patchgym.languages.toolchains import Program, mounts_of
from patchgym.records import Environment, SandboxSpec

log = logging.getLogger(__name__)

NODE = Program("node", "get version 20 or later at https://nodejs.org/en/download")
NPM = Program("npm", "it comes with Node.js; or run: sudo apt-get install npm")
_NEEDS = ("dependencies", "devDependencies", "optionalDependencies", "peerDependencies")
_FIELDS = (
    *_NEEDS,
    "peerDependenciesMeta",
    "name",
    "workspaces",
    "overrides",
    "resolutions",
    "pnpm",
)
_LOCKS = ("package-lock.json", "npm-shrinkwrap.json", "yarn.lock", "pnpm-lock.yaml")
# Linters, and tools for coverage, documents and releases: often most of an install.
_NOT_FOR_TESTS = re.compile(
    r"@?(.*eslint|.*prettier|xo$|(semi|ts-)?standard$|js[hl]int|jscs|tslint|oxlint|biomejs|husky"
    r"|lint-staged|commitlint|commitizen|semantic-release|release-it|standard-version|changesets"
    r"|np$|coveralls|codecov|nyc$|c8$|istanbul$|typedoc|jsdoc$|documentation$|vitepress|karma"
    r"|size-limit|tsd$|zuul$)"
)
_FROM_GIT = re.compile(r"git|https?:|[\w-]+/")  # such a fork is often gone
_PNPM_OF_LOCK = {b"5": "pnpm@7", b"6": "pnpm@8"}


def build_environment(environment: Environment) -> Prepared:
    assert environment.source is not None
    name = source_name(environment.source)
    tree = clean_tree(environment.source, environment.tree_digest)
    asked = [str(NODE.find()), "-p", "process.version + ' ' + process.execPath"]
    version, _, path = run_tool(asked, failure="node fails").stdout.decode().strip().partition(" ")
    node, manifest = Path(path), read_manifest(tree.path / "package.json")
    files = _declarations(tree.path)
    before = None if files.keys() & _LOCKS else _end_of_month(environment.as_of)

    def install(draft: Path) -> None:
        log.info("building the environment of %s", name)
        for path, data in files.items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_bytes(data)
        if len(files) > 1 or any(table(manifest, key) for key in _NEEDS):
            failure = f"cannot install the dependencies of {name}"
            run_tool(_installer(files, before), failure=failure, cwd=draft, env={"CI": "1"})
        (draft / ".npmrc").unlink(missing_ok=True)  # it may hold a token

    installed = cached("node-modules", key_of(version, sorted(files.items()), before), install)

    def lay_out(draft: Path) -> None:
        shutil.copytree(
            tree.path, draft, symlinks=True, copy_function=link_or_copy, dirs_exist_ok=True
        )
        for folder in {Path(path).parent for path in files if path.endswith("package.json")}:
            _link_packages(installed, folder / "node_modules", draft)

    libraries, package = node.parents[1] / "lib", str(manifest.get("name"))
    mounts = mounts_of(installed, node.parent, *filter(Path.is_dir, [libraries]))
    if copies := [*_copies(installed, package), *_copies(libraries / "node_modules", package)]:
        mounts |= _covers(copies, tree.path, environment.workdir)
    spec = SandboxSpec(
        environment.workdir,
        tree=cached("node-trees", key_of(tree.digest, installed), lay_out),
        mounts=mounts,
        env={"PATH": f"{installed}/node_modules/.bin:{node.parent}", "NO_COLOR": "1"},
    )
    locks = [(installed / lock).read_bytes() for lock in _LOCKS if (installed / lock).exists()]
    return Prepared(spec, spec, key_of(tree.digest, version, environment.workdir, locks))


def _declarations(root: Path) -> dict[str, bytes]:
    """All that an install depends on and no more, so that many commits share one."""
    others = [*_LOCKS, ".npmrc", "pnpm-workspace.yaml"]
    found = [*(root / name for name in others), *root.glob("patches/*.patch")]
    files = {str(path.relative_to(root)): path.read_bytes() for path in found if path.is_file()}
    top = root / "package.json"
    has_members = "workspaces" in read_manifest(top) or "pnpm-workspace.yaml" in files
    members = [path for path in root.rglob("package.json") if has_members and path != top]
    code = b"".join(
        path.read_bytes()
        for path in root.rglob("[!.]*")
        if CODE.fullmatch(path.name) and ".conf" not in path.name and path.is_file()
    )
    imported = set(re.findall(rb"""(?:require\(|from )["']((?:@[\w.-]+/)?[\w.-]+)""", code))

    def is_needed(package: str, version: str) -> bool:
        is_doubtful = _NOT_FOR_TESTS.match(package) or _FROM_GIT.match(version)
        return not is_doubtful or package.encode() in imported

    for path in (top, *members):
        name = str(path.relative_to(root))
        if not re.search(r"node_modules|fixture", name):
            fields = _FIELDS if path == top else (*_FIELDS, "version")
            kept = {key: value for key, value in read_manifest(path).items() if key in fields}
            if tools := table(kept, "devDependencies"):
                kept["devDependencies"] = dict(tool for tool in tools.items() if is_needed(*tool))
            files[name] = json.dumps(kept).encode()
    return files


def _end_of_month(day: date | None) -> date | None:
    return day and day.replace(day=calendar.monthrange(day.year, day.month)[1])


def _installer(files: dict[str, bytes], before: date | None) -> list[str | Path]:
    npm = NPM.find()
    if lock := files.get("pnpm-lock.yaml"):
        version = re.search(rb"lockfileVersion: '?(\d+)", lock)
        pnpm = _PNPM_OF_LOCK.get(version[1] if version else b"", "pnpm@10")
        options = ["--ignore-scripts", "--ignore-pnpmfile", "--no-frozen-lockfile"]
        # Copies, because the cache sets modes, which the files of pnpm's store would share.
        options += ["--package-import-method=clone-or-copy", "--config.engine-strict=false"]
        return [npm, "exec", "--yes", "--ignore-scripts", "--", pnpm, "install", *options]
    # `--force` lets old projects have the conflicts among peers that npm once allowed.
    options = ["--ignore-scripts", "--force", "--include=dev", "--package-lock", "--no-audit"]
    return [npm, "install", *options, *([f"--before={before}T23:59:59Z"] if before else [])]


def _link_packages(installed: Path, folder: Path, tree: Path) -> None:
    """The folder itself stays writable, since runners keep files there."""
    if not (installed / folder).is_dir():
        return
    (tree / folder).mkdir(exist_ok=True)
    for entry in (installed / folder).iterdir():
        link, target = tree / folder / entry.name, entry.resolve()
        if entry.name.startswith("@"):
            _link_packages(installed, folder / entry.name, tree)
        elif not link.exists():
            # A member of the workspace is in the tree itself.
            is_member = "node_modules" not in os.path.relpath(target, installed.resolve())
            link.symlink_to(os.path.relpath(target, entry.parent.resolve()) if is_member else entry)


def _copies(folder: Path, name: str) -> list[Path]:
    """Releases of the project that its own tools depend on. They hold the fix."""
    places = (place for place, _, _ in os.walk(folder))
    return [Path(place) for place in places if place.endswith(f"/node_modules/{name}")]


def _covers(copies: list[Path], root: Path, workdir: str) -> dict[str, Path]:
    """Each copy is covered by a package that loads the tree, if the tree loads without a build."""
    main = str(read_manifest(root / "package.json").get("main", "index"))
    if not any(os.path.isfile(root / f"{main}{ending}") for ending in ("", ".js", "/index.js")):
        log.warning("an agent can read a release of the project, which %s holds", copies[0])
        return {}

    def write(draft: Path) -> None:
        (draft / "index.js").write_text(f"module.exports = require({json.dumps(workdir)})\n")

    return dict.fromkeys(map(str, copies), cached("node-covers", key_of(workdir), write))
