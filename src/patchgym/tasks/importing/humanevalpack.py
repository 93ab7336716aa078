"""HumanEvalPack rows: a function with a bug that a person wrote, its fix, and tests.

A row becomes a project of one module and its tests, which are adapted so that they need no package.
As in the published HumanEvalFix, the agent sees the tests, and not the function's docstring.
"""

import re
from collections.abc import Callable
from typing import Protocol

from patchgym.patches import make_patch
from patchgym.records import Task, TestPlan
from patchgym.tasks.importing.fields import Fields
from patchgym.tasks.importing.locations import locate_change
from patchgym.tasks.importing.programs import import_line, parse_python, toolchain
from patchgym.tasks.importing.reasons import Skip

STATEMENT = "A test of this project fails. Repair the source code so that it passes."
CPU_S, TIMEOUT_S = 10, 120  # some of the bugs loop forever


class _Project(Protocol):
    source_path: str
    test_path: str
    runner: str
    test_id: str
    other_files: dict[str, str]

    def source(self, solution: str) -> str: ...
    def tests(self, code: str) -> str: ...


class HumanEvalPackRow:
    def __init__(self, fields: Fields) -> None:
        fields.require("task_id", "declaration", "canonical_solution", "buggy_solution", "test")
        self._fields = fields
        self.id = fields.text("task_id").strip()
        if not (found := re.fullmatch(r"(\w+)/([0-9]{1,18})", self.id)):
            raise Skip("malformed", f"task_id must be like Python/0, not {self.id!r:.40}")
        self._language, self._module = found[1].lower(), f"program_{found[2]}"
        self.repo = f"humanevalpack-{self._language}"

    def task(self) -> Task:
        fields = self._fields
        if self._language not in _PROJECTS:
            raise Skip("unsupported_runner", f"{self.id} is not Python, JavaScript or Go")
        project = _PROJECTS[self._language](self._module, fields)
        buggy, right = (fields.code(name) for name in ("buggy_solution", "canonical_solution"))
        if buggy.strip() == right.strip():
            raise Skip("bad_patch", "buggy_solution is the same as canonical_solution")
        path = project.source_path
        tests = project.tests(fields.code("test"))
        files = {path: project.source(buggy), project.test_path: tests, **project.other_files}
        tree = {name: text.encode() for name, text in files.items()}
        fixed = project.source(right).encode()
        # Go's fix may change the imports too, and that is not where the bug is.
        head, found, tail = tree[path].rpartition(buggy.strip().encode())
        repaired = head + right.strip().encode() + tail if found else fixed
        return Task(
            id=self.id,
            repo=self.repo,
            split="test",
            statement=STATEMENT,
            location=locate_change(path, tree[path], repaired, self._language),
            bug_kind=fields.text("bug_type").replace(" ", "_"),
            environment=toolchain(self._language),
            files=tree,
            fix=make_patch(path, tree[path], fixed),
            tests=TestPlan(
                runner=project.runner,
                fail_to_pass=(project.test_id,),
                visible=True,
                cpu_s=CPU_S,
                timeout_s=TIMEOUT_S,
            ),
        )


class _Python:
    runner = "pytest"

    def __init__(self, module: str, fields: Fields) -> None:
        self._module, self._head = module, fields.code("declaration")
        self._right = self.source(fields.code("canonical_solution"))
        self.source_path, self.test_path = f"{module}.py", f"test_{module}.py"
        self.test_id = f"{self.test_path}::test_program"
        self.other_files: dict[str, str] = {}

    def source(self, solution: str) -> str:
        return _tidy(self._head + solution)

    def tests(self, code: str) -> str:
        helpers, _, call = code.strip().rpartition("\n")
        if not call.startswith("check("):
            raise Skip("malformed", "its tests do not end with a call of check")
        imports = import_line(self._module, self._right, parse_python(code, "a test"))
        return f"{imports}\n\n\n{helpers.strip()}\n\n\ndef test_program():\n    {call}\n"


class _JavaScript:
    runner = "node"
    _MD5 = "(data) => require('node:crypto').createHash('md5').update(data).digest('hex')"

    def __init__(self, module: str, fields: Fields) -> None:
        self._head = fields.code("declaration")
        names = re.findall(r"(?m)^(?:const|let|var|function) (\w+)", self._head)
        self._exports = f"{{ {', '.join(names)} }}"
        self.source_path, self.test_path = f"{module}.js", f"{module}.test.js"
        self.test_id = f"{self.test_path}::program"
        self.other_files = {"package.json": '{ "scripts": { "test": "node --test" } }\n'}

    def source(self, solution: str) -> str:
        code = _tidy(self._head + solution).replace("require('js-md5')", self._MD5)
        return f"{code}\nmodule.exports = {self._exports}\n"

    def tests(self, code: str) -> str:
        """`console.assert` only prints, so with it every test would pass."""
        if "console.assert(" not in code:
            raise Skip("malformed", "its tests assert nothing")
        return (
            "const assert = require('node:assert')\n"
            "const { test } = require('node:test')\n"
            f"const {self._exports} = require('./{self.source_path}')\n\n"
            f"test('program', () => {{\n{_tidy(code).replace('console.assert(', 'assert(')}}})\n"
        )


class _Go:
    """The tests are in a package of their own, where a patch cannot redefine `true` or `len`."""

    runner = "go"
    _STANDARD = (
        "bytes", "crypto/md5", "fmt", "math", "math/rand", "reflect", "regexp", "sort", "strconv",
        "strings", "testing", "time", "unicode",
    )  # fmt: skip
    _ASSERT = """
// The two calls of testify that these tests make.
type assertions struct{ t *testing.T }

var assert assertions

func (assertions) New(t *testing.T) assertions { return assertions{t} }

func (a assertions) Equal(expected, actual interface{}, _ ...interface{}) {
	a.t.Helper()
	if !reflect.DeepEqual(expected, actual) {
		a.t.Errorf("expected %#v, got %#v", expected, actual)
	}
}
"""

    def __init__(self, module: str, fields: Fields) -> None:
        fields.require("prompt")  # `declaration` lacks the helper functions of four rows
        imports_and_comments = r'(?m)^import\s*(\([^)]*\)|"[^"]*")|^//.*\n'
        self._head = re.sub(imports_and_comments, "", fields.code("prompt"))
        self.source_path, self.test_path = f"{module}.go", f"{module}_test.go"
        if not (found := re.search(r"(?m)^func (Test\w+)\(", fields.code("test"))):
            raise Skip("malformed", "test declares no test function")
        self.test_id = found[1]
        self.other_files = {"go.mod": "module program\n\ngo 1.18\n"}

    def source(self, solution: str) -> str:
        return self._file("program", _tidy(self._head + solution))

    def tests(self, code: str) -> str:
        return self._file("program_test", _tidy(code) + self._ASSERT, '. "program"')

    def _file(self, package: str, code: str, *imports: str) -> str:
        """Go refuses a missing import and an unused one, and the rows have many of both."""
        bare = re.sub(r"""//.*|'(\\.|[^'\\\n])+'|"(\\.|[^"\\\n])*"|`[^`]*`""", "", code)
        used = set(re.findall(r"(?<![\w.])(\w+)\.[A-Z]", bare))
        standard = [f'"{path}"' for path in self._STANDARD if path.rpartition("/")[2] in used]
        lines = "".join(f"\t{line}\n" for line in (*standard, *imports))
        return f"package {package}\n\n" + (f"import (\n{lines})\n\n" if lines else "") + code


_PROJECTS: dict[str, Callable[[str, Fields], _Project]] = {
    "python": _Python,
    "javascript": _JavaScript,
    "go": _Go,
}


def _tidy(code: str) -> str:
    return code.lstrip("\n").rstrip() + "\n"
