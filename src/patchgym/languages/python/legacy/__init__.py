"""Edition 1 of the rules, which tasks files that name no edition were validated under.

Other rules could give those tasks other packages. So nothing here changes, and no new task uses it.
"""

from dataclasses import replace
from pathlib import Path

from patchgym.environments.sources import Tree
from patchgym.languages.python.interpreters import Interpreter, find_interpreter
from patchgym.languages.python.legacy.installing import installed
from patchgym.languages.python.legacy.project import import_roots, read_project, supported_pythons
from patchgym.languages.python.legacy.requirements import requirements_of
from patchgym.languages.python.project import Project
from patchgym.records import Environment


def install(tree: Tree, environment: Environment) -> tuple[Interpreter, list[Project], Path]:
    python = find_interpreter(environment.python, supported_pythons(tree.path))
    project = replace(read_project(tree, python), roots=import_roots(tree.path))
    requirements = requirements_of(tree.path, project, python.version, environment.requirements)
    return python, [project], installed(python, requirements)
