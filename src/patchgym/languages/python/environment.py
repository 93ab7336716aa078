"""Builds the environment of a source: its clean tree, and a Python that has its dependencies.

The project itself is never installed, since that copy would hold every fix. As after an editable
install, the Python imports it from the sandbox's working folder, and has only its metadata.
"""

import logging
import shutil
from dataclasses import replace
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from patchgym.environments.cache import cached, key_of, link_or_copy
from patchgym.environments.prepared import Prepared
from patchgym.environments.sources import Tree, clean_tree, source_name
from patchgym.environments.tools import run_tool
from patchgym.languages.python.installing import create_venv, installed
from patchgym.languages.python.interpreters import Interpreter, find_interpreter
from patchgym.languages.python.project import Project, import_roots, read_project, supported_pythons
from patchgym.languages.python.pytest_options import usable_options
from patchgym.languages.python.requirements import requirements_of
from patchgym.records import Environment, SandboxSpec

log = logging.getLogger(__name__)

LAYOUT_VERSION = 2
_PACKAGE_FOLDERS = ("lib*/python*/*-packages", "lib*/python*/ensurepip", "share/python-wheels")
_SCRIPT = """#!/usr/bin/env python
import sys
from {module} import {first}
sys.exit({attr}())
"""
# pytest keeps its own bytecode of test modules. A version that can move it also checks its hash.
# Rewriting is slow, so a huge suite gets only a start.
_REWRITE_TESTS = """
import time
from pathlib import Path
from _pytest.assertion.rewrite import PYC_TAIL, _fix_code_filename, _rewrite_test, _write_pyc_fp
for path in sorted(Path().rglob("*test*.py")):
    if time.process_time() > 15:
        break
    if path.match("test_*") or path.match("*_test.py") or path.name == "conftest.py":
        rewritten = _rewrite_test(path, None)
        with open(path.parent / "__pycache__" / (path.stem + PYC_TAIL), "wb") as file:
            _write_pyc_fp(file, *rewritten)
"""


def build_environment(environment: Environment) -> Prepared:
    source = environment.source
    assert source is not None
    tree = clean_tree(source, environment.tree_digest)
    python = find_interpreter(environment.python, supported_pythons(tree.path))
    project = read_project(tree, python)
    requirements = requirements_of(tree.path, project, python.version, environment.requirements)

    def build(draft: Path) -> None:
        log.info("building the environment of %s", source_name(source))
        packages = installed(python, requirements)
        _lay_out_venv(draft / "venv", packages, python, project)
        _point_at_tree(draft / "venv" / python.site_packages, tree, environment.workdir)
        shutil.copytree(tree.path, draft / "tree", symlinks=True)
        if project.wheel:
            _add_generated_files(project.wheel, draft / "tree")
        _precompile(draft / "tree", draft / "compiled", packages)
        (draft / "pytest-options").write_text(usable_options(tree.path, packages))
        (draft / "empty").mkdir()

    identity = (tree.digest, python.version, environment.workdir, project.name, LAYOUT_VERSION)
    # One that was made while the project's build failed must not outlast that failure.
    parts = (identity, python.executable, requirements, *filter(None, [project.wheel]))
    folder = cached("environments", key_of(*parts), build)
    venv = folder / "venv"
    env = {"PATH": str(venv / "bin"), "VIRTUAL_ENV": str(venv)}
    if options := (folder / "pytest-options").read_text():
        env["PYTEST_ADDOPTS"] = options
    mounts = {str(venv): venv, **interpreter_mounts(python, folder / "empty")}
    spec = SandboxSpec(environment.workdir, tree=folder / "tree", mounts=mounts, env=env)
    pins = sorted((found.name, found.version) for found in _packages_in(venv, python))
    return Prepared(spec, replace(spec, tree=folder / "compiled"), key_of(identity, pins))


def _packages_in(venv: Path, python: Interpreter) -> list[Distribution]:
    return list(distributions(path=[str(venv / python.site_packages)]))


def _lay_out_venv(venv: Path, packages: Path, python: Interpreter, project: Project) -> None:
    create_venv(python, venv)
    site = venv / python.site_packages
    shutil.copytree(
        packages / python.site_packages, site, copy_function=link_or_copy, dirs_exist_ok=True
    )
    name = canonicalize_name(project.name)
    for package in _packages_in(venv, python):
        # A dependency may have pulled the project in, and pip carries copies of many projects.
        if canonicalize_name(package.name) in (name, "pip"):
            for file in package.files or ():
                (site / file).unlink(missing_ok=True)
    for folder in sorted(site.rglob("*"), reverse=True):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
    if name:
        info = site / f"{name.replace('-', '_')}-0.dist-info"
        info.mkdir()
        fields = ["Metadata-Version: 2.1", f"Name: {project.name}", f"Version: {project.version}"]
        fields += [f"Requires-Dist: {line}" for line in project.requires]
        (info / "METADATA").write_text("\n".join(fields) + "\n")
        (info / "entry_points.txt").write_text(project.entry_points)
    for package in _packages_in(venv, python):
        for point in package.entry_points.select(group="console_scripts"):
            script = venv / "bin" / Path(point.name).name
            if point.attr and not script.exists():
                first = point.attr.partition(".")[0]
                script.write_text(_SCRIPT.format(module=point.module, first=first, attr=point.attr))
                script.chmod(0o755)


def _point_at_tree(site: Path, tree: Tree, workdir: str) -> None:
    (site / "patchgym.pth").write_text(
        f"import os, sys; sys.path += [os.path.normpath(os.path.join("
        f"os.environ.get('PATCHGYM_WORKDIR', {workdir!a}), root)) "
        f"for root in {import_roots(tree.path)!a}]\n"
    )
    (site / "sitecustomize.py").touch()  # found first, so that one in the tree never runs


def _precompile(plain: Path, compiled: Path, packages: Path) -> None:
    """Bytecode that is checked against a hash of its source, and so can never be stale."""
    shutil.copytree(plain, compiled, symlinks=True)
    python = [str(packages / "bin/python"), "-I", "-B"]
    flags = ["-q", "--invalidation-mode", "checked-hash"]
    # Either may fail, as on files that are not meant to compile, which only costs time later.
    run_tool([*python, "-m", "compileall", *flags, "."], failure=None, cwd=compiled)
    run_tool([*python, "-c", _REWRITE_TESTS], failure=None, cwd=compiled)


def _add_generated_files(wheel: Path, tree: Path) -> None:
    """What only a build makes, such as `_version.py` and extension modules."""
    for root in import_roots(tree):
        for built in (*wheel.glob("*/**/*.py"), *wheel.rglob("*.so")):
            target = tree / root / built.relative_to(wheel)
            source = target.with_name(target.name.partition(".")[0] + ".py")
            if target.parent.is_dir() and not target.exists() and not source.exists():
                shutil.copy(built, target)


def interpreter_mounts(python: Interpreter, empty: Path) -> dict[str, Path]:
    """The interpreter at its own path, with every package of this machine covered up."""
    folders = [python.executable.parent, python.prefix / "lib", python.prefix / "lib64"]
    mounts = {
        str(folder): folder
        for folder in folders
        if folder.is_dir() and not folder.is_relative_to("/usr")
    }
    for prefix in (python.prefix, Path("/usr"), Path("/usr/local")):
        for packages in sorted(found for glob in _PACKAGE_FOLDERS for found in prefix.glob(glob)):
            if packages.resolve() == packages and packages.is_dir():
                mounts[str(packages)] = empty
    return mounts
