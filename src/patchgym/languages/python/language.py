"""Python behind the `Language` protocol."""

from pathlib import Path

from patchgym.languages.python import environment, functions, paths, runner
from patchgym.languages.python.bugs.finder import find_mutations
from patchgym.records import TestPlan


class Python:
    build = staticmethod(environment.build_environment)
    run = staticmethod(runner.run)
    is_test = staticmethod(paths.is_test)
    functions = staticmethod(functions.find_functions)
    mutations = staticmethod(find_mutations)

    def recognise(self, root: Path) -> TestPlan | None:
        return TestPlan(runner="pytest") if any(root.rglob("*.py")) else None

    def is_code(self, path: str) -> bool:
        return path.endswith((".py", ".pyi", ".pyx", ".pxd"))
