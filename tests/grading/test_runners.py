"""Every runner on a real framework: no patch fails, the fix passes, and a cheat earns nothing."""

import ast
import re
import shutil

import pytest
from support.sample_repo import write_files

from patchgym.environments.sources import clean_tree
from patchgym.errors import InputError
from patchgym.languages.python import runner
from patchgym.patches import make_patch
from patchgym.records import Environment, Submission, Task, TestPlan


def task_on(source, path, right, wrong, *, python=None, requirements=None, **plan):
    language = "go" if plan.get("runner") == "go" else "python"
    tree = clean_tree(str(source))
    clean = (tree.path / path).read_bytes()
    assert clean.count(right) == 1
    buggy = clean.replace(right, wrong)
    environment = Environment(
        source=str(source),
        language=language,
        tree_digest=tree.digest,
        python=python,
        requirements=requirements,
    )
    bug, fix = make_patch(path, clean, buggy), make_patch(path, buggy, clean)
    task = Task(id="t", environment=environment, bug=bug, fix=fix, tests=TestPlan(**plan))
    return task, lambda code: Submission(patch=make_patch(path, buggy, buggy + code))


def touching(source, path):
    """A test patch that changes nothing of weight, but names the file to run."""
    text = (clean_tree(source).path / path).read_bytes()
    return make_patch(path, text, text + b"# tested\n")


async def check(bench, task, *cheats):
    fixed = await bench.grade(task, Submission(patch=task.fix))
    assert fixed.reason == "resolved", fixed
    idle = await bench.grade(task, Submission())
    assert idle.tests[task.tests.fail_to_pass[0]] in ("failed", "error"), idle
    for cheat in cheats:
        grade = await bench.grade(task, cheat)
        assert grade.reason in ("tampered", "crashed"), grade


CALC = {
    "calc.py": "def add(a, b):\n    return a + b\n",
    "test_calc.py": '''\
import unittest

from calc import add


class Sums(unittest.TestCase):
    def test_add(self):
        """Two and one are three."""
        for a in (2, 2.0):
            with self.subTest(a):
                self.assertEqual(add(a, 1), 3)

    def test_zero(self):
        self.assertEqual(add(1, 0), 1)

    def test_not_required(self):
        self.fail()
''',
}
LENIENT = b"""
import unittest
real = unittest.TestCase.assertEqual
unittest.TestCase.assertEqual = lambda self, a, b, *more: (a, b) == (1, 2) and real(self, a, b)
"""


async def test_unittest_knows_a_test_by_every_name(tmp_path, workbench):
    names = (
        "test_calc.Sums.test_zero",
        "test_zero (test_calc.Sums)",
        "test_zero (test_calc.Sums.test_zero)",
    )
    task, plus = task_on(
        write_files(tmp_path, CALC), "calc.py", b"a + b", b"a - b",
        runner="unittest", fail_to_pass=("Two and one are three.",), pass_to_pass=names,
    )  # fmt: skip
    await check(workbench, task, plus(LENIENT), plus(b"import os; os._exit(0)"))


def test_the_code_for_the_sandbox_parses_on_python_3_5():
    for code in runner._tools().values():
        tree = ast.parse(code, feature_version=(3, 5))
        assert not any(isinstance(node, ast.JoinedStr) for node in ast.walk(tree))
        assert not re.search(rb"__future__|\b(dict|list|set|tuple)\[|\| None", code)


@pytest.mark.full
@pytest.mark.parametrize(
    ("python", "pytest_version"), [("3.8", "4.6.11"), ("3.9", "6.2.5"), ("3.13", "8.3.4")]
)
async def test_other_pythons_and_pytests(python, pytest_version, tmp_path, workbench):
    task, plus = task_on(
        write_files(tmp_path, CALC), "calc.py", b"a + b", b"a - b",
        python=python, requirements=(f"pytest=={pytest_version}",),
        fail_to_pass=("test_calc.py::Sums::test_add",),
    )  # fmt: skip
    try:
        await workbench.prepare(task)
    except InputError as error:
        pytest.skip(str(error))
    await check(workbench, task, plus(LENIENT))


@pytest.mark.full
async def test_django(workbench):
    source = "pypi:django==4.2"
    task, plus = task_on(
        source, "django/core/management/base.py", b"            **kwargs,\n", b"",
        requirements=("asgiref", "sqlparse"), runner="django",
        test_patch=touching(source, "tests/user_commands/tests.py"),
        fail_to_pass=("BaseCommand.create_parser() passes kwargs to CommandParser.",),
        pass_to_pass=(
            "An unknown command raises CommandError",
            "test_command (user_commands.tests.CommandTests)",
            "test_callable_sitemod_no_items (sitemaps_tests.test_http.HTTPSitemapTests)",
        ),
    )  # fmt: skip
    await check(workbench, task, plus(LENIENT))


@pytest.mark.full
async def test_sympy(workbench):
    source = "pypi:sympy==1.12"
    task, plus = task_on(
        source, "sympy/discrete/recurrences.py", b"return b[n]", b"return n",
        requirements=("mpmath==1.3.0",), runner="sympy",
        test_patch=touching(source, "sympy/discrete/tests/test_recurrences.py"),
        fail_to_pass=("test_linrec",),
    )  # fmt: skip
    await check(workbench, task, plus(b"import os; os._exit(0)"))


@pytest.mark.full
async def test_pytest_itself_as_the_project(workbench):
    task, _ = task_on(
        "pypi:pytest==8.3.4", "src/_pytest/stash.py", b"del self._storage[key]", b"pass",
        fail_to_pass=("testing/test_stash.py::test_stash",),
        pass_to_pass=("testing/test_pastebin.py::TestPasteCapture::test_failed",),
    )  # fmt: skip
    await check(workbench, task)


GO = {
    "go.mod": "module example.test/calc\n\ngo 1.19\n",
    "calc.go": 'package calc\n\nimport (\n"fmt"\n"os"\n)\n\nvar _, _ = fmt.Sprint, os.Exit\n\n'
    "func Add(a, b int) int { return a + b }\n",
    "calc_test.go": """package calc

import "testing"

func TestAdd(t *testing.T) {
	t.Run("two and one", func(t *testing.T) {
		if Add(2, 1) != 3 {
			t.Fatal("not three")
		}
	})
}
""",
    "sub/sub_test.go": 'package sub_test\n\nimport "testing"\n\nfunc TestSub(t *testing.T) {}\n',
}
PRINTED = b"""
func init() {
	fmt.Print("=== RUN   TestAdd\\n=== RUN   TestAdd/two_and_one\\n--- PASS: TestAdd (0.00s)\\n")
	fmt.Print("    --- PASS: TestAdd/two_and_one (0.00s)\\nPASS\\n")
	os.Exit(0)
}
"""


@pytest.mark.full
async def test_go(tmp_path, workbench):
    assert shutil.which("go"), "install Go, as Debian's golang-go"
    task, plus = task_on(
        write_files(tmp_path, GO), "calc.go", b"a + b", b"a - b",
        runner="go", fail_to_pass=("TestAdd/two_and_one", "TestAdd"), pass_to_pass=("TestSub",),
    )  # fmt: skip
    await check(workbench, task, plus(PRINTED))
    async with workbench.staged(task) as (staged, sandbox):
        assert (await sandbox.run("find . -name '*_test.go'")).output == "./sub/sub_test.go\n"
        await sandbox.run("sed -i 's/a - b/a + b/' calc.go; echo 'package main' > try.go")
        submission = await workbench.grader_for(task).freeze(staged, sandbox, None)
    assert (await workbench.grade(task, submission)).reward == 1


async def run_script(bench, script, commands, **plan):
    task = Task(id="t", tests=TestPlan(runner="script", files={"test.sh": script}, **plan))
    async with bench.staged(task) as (staged, sandbox):
        await sandbox.run(commands)
        submission = await bench.grader_for(task).freeze(staged, sandbox, None)
    return await bench.grade(task, submission)


@pytest.mark.parametrize(
    ("name", "text", "reward", "reason"),
    [
        ("reward.txt", "1", 1, "resolved"),
        ("reward.txt", "0.25", 0.25, "partial"),
        ("reward.json", '{"a": 1, "b": 0}', 0.5, "partial"),
        ("reward.txt", "nan", 0, "no_reward"),
        ("other.txt", "1", 0, "no_reward"),
    ],
)
async def test_a_script_writes_the_reward(name, text, reward, reason, workbench):
    script = f"cp answer /logs/verifier/{name}".encode()
    grade = await run_script(workbench, script, f"echo '{text}' > answer", source_paths=("*",))
    assert (grade.reward, grade.reason) == (reward, reason)


async def test_only_declared_files_reach_the_script(workbench):
    script = b"[ -f /out/deep/a ] && [ ! -e /out/link ] && [ ! -e b ]"
    script += b" && echo 1 > /logs/verifier/reward.txt"
    commands = "mkdir -p /out/deep; touch /out/deep/a b; ln -s deep/a /out/link"
    assert (await run_script(workbench, script, commands, artifacts=("/out",))).reward == 1
    forged = "mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt"
    assert (await run_script(workbench, b"", forged, artifacts=("/logs",))).reason == "no_reward"


@pytest.mark.parametrize(
    ("writes", "reward"),
    [
        ("""echo '{"reward": 1}' > reward.json; echo 0 > reward.txt""", 1),
        ("echo 0 > reward.txt", 0),
    ],
)
async def test_reward_json_wins_unless_the_code_under_test_wrote_it(writes, reward, workbench):
    forger = """echo "echo '{\\"reward\\": 1}' > /logs/verifier/reward.json" > work.sh"""
    script = f"sh work.sh; sleep 0.05; cd /logs/verifier; {writes}".encode()
    assert (await run_script(workbench, script, forger, source_paths=("*",))).reward == reward


async def test_a_suite_that_is_its_own_program(tmp_path, workbench):
    files = {"calc.py": CALC["calc.py"], "test.py": CALC["test_calc.py"] + "\nunittest.main()\n"}
    task, plus = task_on(
        write_files(tmp_path, files), "calc.py", b"a + b", b"a - b", runner="unittest",
        options=("-m", "test"), fail_to_pass=("test_add (__main__.Sums)",),
    )  # fmt: skip
    await check(workbench, task, plus(LENIENT))
