"""Builds the environment of a source: its clean tree, and a Python that has its dependencies.

The project itself is never installed, since that copy would hold every fix. As after an editable
install, the Python imports it from the sandbox's working folder, and has only its metadata. So
trees with the same metadata, such as neighbouring commits, share one virtual environment.
"""

import logging
import shutil
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from patchgym.environments.cache import cached, key_of, link_or_copy
from patchgym.environments.prepared import Prepared
from patchgym.environments.sources import Tree, clean_tree, source_name
from patchgym.errors import InputError
from patchgym.languages.python.bytecode import precompile
from patchgym.languages.python.installing import Installer, create_venv
from patchgym.languages.python.interpreters import Interpreter, choose_interpreter, find_interpreter
from patchgym.languages.python.locks import pinned_python, supported_pythons
from patchgym.languages.python.project import Project
from patchgym.languages.python.pytest_options import usable_options
from patchgym.languages.python.requirements import Workspace
from patchgym.records import Environment, SandboxSpec

log = logging.getLogger(__name__)

LAYOUT_VERSION = 2
_PACKAGE_FOLDERS = ("lib*/python*/*-packages", "lib*/python*/ensurepip", "share/python-wheels")
_SCRIPT = """#!/usr/bin/env python
import sys
from {module} import {first}
sys.exit({attr}())
"""
_POINTER = """\
import os, sys
workdir = os.environ.get("PATCHGYM_WORKDIR", {workdir!a})
sys.path += [os.path.normpath(os.path.join(workdir, root)) for root in {roots!a}]

class Renamed:
    folders = {renamed!a}

    def find_spec(self, name, path=None, target=None):
        if name in self.folders:
            from importlib.util import spec_from_file_location
            file = os.path.normpath(os.path.join(workdir, self.folders[name], "__init__.py"))
            return spec_from_file_location(name, file)

if Renamed.folders:
    sys.meta_path.insert(0, Renamed())
"""


def build_environment(environment: Environment) -> Prepared:
    source, workdir = environment.source, environment.workdir
    assert source is not None
    tree = clean_tree(source, environment.tree_digest)
    python, projects, packages = _install(tree, environment)
    generated = {path: built for each in projects for path, built in each.generated.items()}

    def lay_out_tree(draft: Path) -> None:
        log.debug("building the environment of %s", source_name(source))
        for name in ("compiled", "tree") if generated else ("compiled",):
            shutil.copytree(tree.path, draft / name, symlinks=True)
            for path, built in generated.items():
                if (draft / name / path).parent.is_dir():
                    shutil.copy(built, draft / name / path)
        precompile(draft / "compiled", python, packages)
        (draft / "pytest-options").write_text(usable_options(tree.path, packages))

    metadata = [replace(project, generated={}) for project in projects]
    lay_out_venv = partial(_lay_out_venv, packages, python, metadata, workdir)
    shared = cached("venvs", key_of(packages.name, metadata, workdir), lay_out_venv)
    own = cached("environments", key_of(tree.digest, packages.name, generated), lay_out_tree)
    venv = shared / "venv"
    env = {"PATH": str(venv / "bin"), "VIRTUAL_ENV": str(venv)}
    if options := (own / "pytest-options").read_text():
        env["PYTEST_ADDOPTS"] = options
    mounts = {str(venv): venv, **interpreter_mounts(python, shared / "empty")}
    spec = SandboxSpec(
        workdir, tree=own / "tree" if generated else tree.path, mounts=mounts, env=env
    )
    identity = (tree.digest, python.version, workdir, projects[0].name, LAYOUT_VERSION)
    digest = key_of(identity, _versions(venv, python))
    return Prepared(spec, replace(spec, tree=own / "compiled"), digest)


def _install(tree: Tree, environment: Environment) -> tuple[Interpreter, list[Project], Path]:
    root, as_of = tree.path, environment.as_of
    first_rules = environment.rules == 1 and not as_of
    try:
        supported = supported_pythons(root)
        if first_rules:
            python = find_interpreter(environment.python, supported)
        else:
            python = choose_interpreter(environment.python, supported, pinned_python(root), as_of)
        installer = Installer.as_of(python, as_of)
        workspace = Workspace(tree, installer, first_rules=first_rules)
        attempts = workspace.attempts(environment.requirements)
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(
            "the source's pyproject.toml, Pipfile or lock file lacks an entry or has one of the "
            f"wrong type ({error}); check it with the tool that it is for"
        ) from error
    return python, list(workspace.projects.values()), installer.installed(attempts)


@cache
def _versions(venv: Path, python: Interpreter) -> list[tuple[str, str]]:
    return sorted((found.name, found.version) for found in _packages_in(venv, python))


def _packages_in(venv: Path, python: Interpreter) -> list[Distribution]:
    return list(distributions(path=[str(venv / python.site_packages)]))


def _lay_out_venv(
    packages: Path, python: Interpreter, projects: list[Project], workdir: str, draft: Path
) -> None:
    (draft / "empty").mkdir()
    create_venv(python, venv := draft / "venv")
    site = venv / python.site_packages
    shutil.copytree(
        packages / python.site_packages, site, copy_function=link_or_copy, dirs_exist_ok=True
    )
    own = {canonicalize_name(project.name): project for project in projects if project.name}
    # A dependency may have pulled the project in, and pip carries copies of many projects.
    _uninstall({*own, "pip"}, venv, python)
    for name, project in own.items():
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
    roots = list(dict.fromkeys([*(root for each in projects for root in each.roots), "."]))
    renamed = {name: folder for each in projects for name, folder in each.renamed.items()}
    pointer = _POINTER.format(workdir=workdir, roots=roots, renamed=renamed)
    (site / "_patchgym_tree.py").write_text(pointer)
    (site / "patchgym.pth").write_text("import _patchgym_tree\n")
    (site / "sitecustomize.py").touch()  # found first, so that one in the tree never runs


def _uninstall(names: set[str], venv: Path, python: Interpreter) -> None:
    site = venv / python.site_packages
    for package in _packages_in(venv, python):
        if canonicalize_name(package.name) in names:
            for file in package.files or ():
                (site / file).unlink(missing_ok=True)
                for compiled in (site / file).parent.glob(f"__pycache__/{file.stem}.*.pyc"):
                    compiled.unlink()
    for folder in sorted(site.rglob("*"), reverse=True):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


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
