"""Python behind the `Language` protocol."""

from collections.abc import Sequence
from pathlib import Path

from patchgym.languages.mutation import Mutation
from patchgym.languages.python import environment, functions, paths, runner
from patchgym.records import TestPlan


class Python:
    build = staticmethod(environment.build_environment)
    run = staticmethod(runner.run)
    is_test = staticmethod(paths.is_test)
    functions = staticmethod(functions.find_functions)

    def recognise(self, root: Path) -> TestPlan | None:
        return TestPlan(runner="pytest") if any(root.rglob("*.py")) else None

    def is_code(self, path: str) -> bool:
        return path.endswith((".py", ".pyi", ".pyx", ".pxd"))

    def mutations(self, path: str, data: bytes) -> Sequence[Mutation]:
        from patchgym.languages.python.mutations import find_mutations  # libcst is slow to load

        return find_mutations(path, data)
