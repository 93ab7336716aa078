"""MBPP rows: short, right Python programs with a few asserts each, to plant bugs in."""

import ast
from textwrap import indent

from patchgym.records import Task, TestPlan
from patchgym.tasks.importing.fields import Fields
from patchgym.tasks.importing.programs import import_line, parse_python, toolchain
from patchgym.tasks.importing.reasons import Skip


class MbppRow:
    """Of the full dataset, or of the sanitized one, which names two fields differently."""

    repo = "mbpp"

    def __init__(self, fields: Fields) -> None:
        fields.require("task_id", "code", "test_list")
        self._fields = fields
        self._module = f"program_{fields.number('task_id')}"
        self.id = f"mbpp.{fields.number('task_id')}"

    def task(self) -> Task:
        """A pytest project with no bug yet, and the problem as its statement."""
        fields = self._fields
        program = fields.code("code").rstrip() + "\n"
        setup = "\n".join([*fields.texts("test_imports"), fields.code("test_setup_code")])
        checks = (*fields.texts("test_list"), *fields.texts("challenge_test_list"))
        if not checks:
            raise Skip("no_failing_tests", "test_list is empty, so nothing would catch a bug")
        tests = [
            f"def test_{number}():\n{self._body(program, setup, check)}\n"
            for number, check in enumerate(checks, 1)
        ]
        files = {f"{self._module}.py": program, f"test_{self._module}.py": "\n\n".join(tests)}
        return Task(
            id=self.id,
            repo=self.repo,
            statement=(fields.text("text") or fields.text("prompt")).strip(),
            environment=toolchain("python"),
            files=files,
            tests=TestPlan(visible=True),
        )

    def _body(self, program: str, setup: str, check: str) -> str:
        """The import is inside, or pytest would take a program's `test_distinct` for a test."""
        test = parse_python(f"{setup}\n{check.strip()}", "a test")
        return indent(f"{import_line(self._module, program, test)}\n{ast.unparse(test)}", "    ")
