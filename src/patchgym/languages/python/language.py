"""Python behind the `Language` protocol."""

import sys
from pathlib import Path

from patchgym.languages.python import environment, functions, paths, runner
from patchgym.languages.python.bugs.finder import find_mutations
from patchgym.records import TestPlan


class Python:
    runners = ("pytest", "unittest", "django", "sympy")
    manifests = ("pyproject.toml", "setup.py", "setup.cfg", "pytest.ini", "tox.ini")
    programs = ()
    image = f"python:3.{sys.version_info.minor}"
    build = staticmethod(environment.build_environment)
    run = staticmethod(runner.run)
    is_test = staticmethod(paths.is_test)
    parses = staticmethod(functions.parses)
    functions = staticmethod(functions.find_functions)
    mutations = staticmethod(find_mutations)

    def recognise(self, root: Path) -> TestPlan | None:
        return TestPlan(runner="pytest") if any(root.rglob("*.py")) else None

    def is_code(self, path: str) -> bool:
        return path.endswith((".py", ".pyi", ".pyx", ".pxd"))
