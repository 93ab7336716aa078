"""Builds the environment of a Go module: its tree, its modules, and those already compiled."""

import json
import logging
import re
import shlex
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

from patchgym.environments.cache import cached, key_of, link_or_copy
from patchgym.environments.prepared import Prepared
from patchgym.environments.sources import clean_tree, source_name
from patchgym.environments.tools import run_tool
from patchgym.languages.toolchains import Program, mounts_of
from patchgym.records import Environment, SandboxSpec

log = logging.getLogger(__name__)

GO = Program("go", "run: sudo apt-get install golang-go, or get a newer one at https://go.dev/dl")
_USUAL = ["testing/internal/testdeps", "testing", "math/rand", "regexp", "crypto/md5"]
_DEPENDENCIES = (
    "{{if not .Error}}{{if or .Standard (and .Module (not .Module.Main))}}"
    "{{.ImportPath}}{{end}}{{end}}"
)
# Go must be able to write to its cache, so each sandbox gets links to the one that is shared.
_GO = """\
#!/bin/sh
export GOCACHE="${{TMPDIR:-/tmp}}/go-build"
if [ ! -d "$GOCACHE" ]; then
  cp -Rs {compiled} "$GOCACHE" && date +%s >"$GOCACHE/trim.txt" || exit
fi
exec {go} "$@"
"""


def build_environment(environment: Environment) -> Prepared:
    assert environment.source is not None
    name = source_name(environment.source)
    tree = clean_tree(environment.source, environment.tree_digest)
    root = _as_module(tree.path, tree.digest)
    # Asked in the tree, since go.mod may name another toolchain.
    asked = run_tool([GO.find(), "env", "-json"], failure=f"go cannot read {name}", cwd=root)
    goroot, version = (json.loads(asked.stdout)[key] for key in ("GOROOT", "GOVERSION"))
    go = Path(goroot, "bin/go")
    failure = f"{version} cannot get the modules of {name}. If it is too old, {GO.remedy}"
    declared = [path.read_bytes() for path in sorted(root.glob("go.*")) if path.is_file()]

    def download(draft: Path) -> None:
        if (root / "go.mod").exists() and not (root / "vendor").is_dir():
            copy = shutil.copytree(root, draft / "tree", symlinks=True)  # go may add to go.sum
            env = {"GOMODCACHE": str(draft), "GOFLAGS": "-modcacherw", "GOTOOLCHAIN": "local"}
            run_tool([go, "mod", "download"], failure=failure, cwd=copy, env=env)
            shutil.rmtree(copy)

    modules = cached("go-modules", key_of(declared), download)
    env = {"GOMODCACHE": str(modules), "GOPROXY": "off", "GOTOOLCHAIN": "local", "GOFLAGS": ""}
    key = key_of(goroot, version, modules)

    def compile_into(folder: Path, packages: list[str]) -> None:
        """What fails here only costs time later."""
        here = env | {"GOCACHE": str(folder), "GOENV": "off"}
        run_tool([go, "build", *packages], failure=None, cwd=root, env=here)

    def compile_dependencies(draft: Path) -> None:
        """Never the project's own packages, which would show an agent the fix."""
        log.info("building the environment of %s", name)
        usual = cached("go-builds", key_of(goroot, version), partial(compile_into, packages=_USUAL))
        shutil.copytree(usual, draft / "compiled", copy_function=link_or_copy)
        if (root / "go.mod").exists():
            listing = ["list", "-e", "-deps", "-test", "-f", _DEPENDENCIES, "./..."]
            found = run_tool([go, *listing], failure=failure, cwd=root, env=env).stdout.decode()
            compile_into(draft / "compiled", re.findall(r"(?m)^\S+$", found))
        (draft / "compiled/trim.txt").unlink(missing_ok=True)
        compiled = shlex.quote(str(cached("go-builds", key) / "compiled"))
        (draft / "go").write_text(_GO.format(compiled=compiled, go=shlex.quote(str(go))))
        (draft / "go").chmod(0o755)

    builds = cached("go-builds", key, compile_dependencies)
    spec = SandboxSpec(
        environment.workdir,
        tree=root,
        mounts=mounts_of(Path(goroot), modules, builds),
        env=env | {"PATH": f"{builds}:{go.parent}"},
    )
    return Prepared(spec, spec, key_of(tree.digest, version, environment.workdir))


def _as_module(root: Path, digest: str) -> Path:
    """A tree from before modules gets a go.mod, with the path that it or its README imports."""
    if (root / "go.mod").exists() or not any(root.rglob("*.go")):
        return root

    def add(draft: Path) -> None:
        shutil.copytree(root, draft, symlinks=True, copy_function=link_or_copy, dirs_exist_ok=True)
        files = filter(Path.is_file, sorted([*root.rglob("*.go"), *root.glob("README*")]))
        texts = (path.read_text(errors="replace") for path in files)
        paths = Counter(
            module
            for text in texts
            for module, inner in re.findall(r'"(\w+\.\w+/[\w.-]+/[\w.-]+)/?([\w./-]*)"', text)
            if any((root / inner).glob("*.go"))
        )
        module = max(paths, key=paths.__getitem__, default="project")
        (draft / "go.mod").write_text(f"module {module}\n\ngo 1.16\n")

    return cached("go-trees", digest, add)
