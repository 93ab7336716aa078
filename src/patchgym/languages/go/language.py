"""Go behind the `Language` protocol."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from patchgym.languages.go import environment, runner
from patchgym.languages.mutation import Mutation
from patchgym.languages.protocol import Function
from patchgym.records import TestPlan

if TYPE_CHECKING:
    from patchgym.languages.syntax import Syntax

_TEST = re.compile(
    r"_test\.go$|(^|/)(go\.(mod|sum|work|work\.sum)$|(testdata|test_?(utils?|helpers?))/)"
)


class Go:
    runners = ("go",)
    manifests = ("go.mod", "go.work")
    programs = (environment.GO,)
    image = "golang:1.25"
    build = staticmethod(environment.build_environment)
    run = staticmethod(runner.run)

    def recognise(self, root: Path) -> TestPlan | None:
        return TestPlan(runner="go") if any(root.rglob("*.go")) else None

    def is_test(self, path: str) -> bool:
        return bool(_TEST.search(path))

    def is_code(self, path: str) -> bool:
        return path.endswith(".go")

    def parses(self, path: str, data: bytes) -> bool:
        return not _syntax(path, data).root.has_error

    def functions(self, path: str, data: bytes) -> Sequence[Function]:
        return _syntax(path, data).functions()

    def mutations(self, path: str, data: bytes) -> Sequence[Mutation]:
        return _syntax(path, data).mutations()


def _syntax(path: str, data: bytes) -> "Syntax":
    from patchgym.languages.go.grammar import GoSyntax  # grading needs no parser

    return GoSyntax(path, data)
