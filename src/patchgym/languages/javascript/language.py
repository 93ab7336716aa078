"""JavaScript and TypeScript behind the `Language` protocol."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from patchgym.languages.javascript import environment, project, runner
from patchgym.languages.mutation import Mutation
from patchgym.languages.protocol import Function

if TYPE_CHECKING:
    from patchgym.languages.syntax import Syntax


class JavaScript:
    runners = ("node", "mocha", "jest", "vitest")
    manifests = ("package.json",)
    programs = (environment.NODE, environment.NPM)
    image = "node:22"
    recognise = staticmethod(project.find_plan)
    build = staticmethod(environment.build_environment)
    run = staticmethod(runner.run)
    is_test = staticmethod(project.is_test)

    def is_code(self, path: str) -> bool:
        return bool(project.CODE.fullmatch(path))

    def parses(self, path: str, data: bytes) -> bool:
        return not _syntax(path, data).root.has_error

    def functions(self, path: str, data: bytes) -> Sequence[Function]:
        return _syntax(path, data).functions()

    def mutations(self, path: str, data: bytes) -> Sequence[Mutation]:
        return _syntax(path, data).mutations()


def _syntax(path: str, data: bytes) -> "Syntax":
    from patchgym.languages.javascript.grammar import JavaScriptSyntax  # grading needs no parser

    return JavaScriptSyntax(path, data)
