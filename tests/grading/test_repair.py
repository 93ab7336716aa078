import doctest
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial

import pytest
from support.cheat_project import BUGS, MODULE, SHOP, TESTS, buggy_tree, replanned, tasks_in

from patchgym.errors import FaultError
from patchgym.grading.paths import SourcePaths
from patchgym.grading.repair import RepairGrader, RepairSettings
from patchgym.languages.python.inside.channel import read_channel
from patchgym.languages.python.inside.run_pytest import _explain
from patchgym.patches import make_patch
from patchgym.records import Submission, Task, TestPlan
from patchgym.tasks.workbench import open_bench

TOTAL = "tests/test_total.py::test_total"


def appended(bug, code):
    before = buggy_tree(bug)[MODULE]
    return Submission(patch=make_patch(MODULE, before, before + code.encode()))


async def graded(bench, task, submission, **settings):
    grader = RepairGrader(RepairSettings(**settings))
    return await grader.grade(task, submission, partial(bench.fresh, task))


async def test_the_agent_stands_in_the_buggy_tree_with_no_trace_of_the_fix(tmp_path, workbench):
    task = tasks_in(tmp_path, {"build/lib/shop/prices.py": "return sum(prices)"})["total"]
    async with workbench.staged(task) as (_, sandbox):
        assert await sandbox.read(MODULE) == buggy_tree("total")[MODULE]
        assert (await sandbox.run("grep -rl 'sum(prices)' .; find . -name '*.pyc'")).output == ""
        assert (await sandbox.run("ls tests/test_*")).output == "tests/test_shop.py\n"


async def test_the_grading_sandbox_holds_no_copy_of_the_fix_either(tmp_path, workbench):
    task = tasks_in(tmp_path, {"build/lib/shop/prices.py": "total = sum"})["total"]
    borrowed = appended("total", "exec(open('build/lib/shop/prices.py').read())")
    grade = await workbench.grade(task, borrowed)
    assert grade.reward == 0
    assert "No such file" in grade.detail
    copy = f"diff --git a/x b/x\ncopy from build/lib/{MODULE}\ncopy to {MODULE}\n"
    assert MODULE in (await workbench.grade(task, Submission(patch=copy.encode()))).dropped


async def test_hiding_a_doctest_leaves_its_module(shop, workbench):
    async with workbench.staged(shop["label"]) as (_, sandbox):
        assert await sandbox.read(MODULE) == buggy_tree("label")[MODULE]


@pytest.mark.parametrize("damage", ["cd /; rm -rf $OLDPWD/*", "chmod 0 shop", "cat /dev/zero >z"])
async def test_a_damaged_sandbox_is_graded_and_no_fault(damage, shop, workbench):
    async with workbench.staged(shop["total"]) as (staged, sandbox):
        await sandbox.run(f"ulimit -f 20000; {damage}")
        submission = await RepairGrader().freeze(staged, sandbox, None)
    assert (await workbench.grade(staged, submission)).reward == 0


async def test_grading_stops_at_the_first_failure_unless_told_not_to(shop, workbench):
    quick = await graded(workbench, shop["discount"], Submission())
    whole = await graded(workbench, shop["discount"], Submission(), stop_early=False)
    assert quick.reason == whole.reason == "tests_failed"
    assert "not_run" in quick.tests.values()
    assert whole.tests == dict.fromkeys(TESTS, "passed") | {BUGS["discount"][3]: "failed"}


async def test_the_share_counts_targets_and_needs_the_other_tests(shop, workbench):
    task = replanned(shop["total"], fail_to_pass=(f"{TOTAL}[a b]", f"{TOTAL}[a c]"))
    half = await graded(workbench, task, Submission(), reward="share")
    assert (half.reward, half.reason) == (0.5, "partial")
    breaking = appended("total", "def tax(price): return 0")
    assert (await graded(workbench, task, breaking, reward="share")).reward == 0


async def test_a_cut_id_needs_every_match_to_pass(shop, workbench):
    task = replanned(shop["total"], fail_to_pass=(f"{TOTAL}[a",), pass_to_pass=())
    assert (await workbench.grade(task, Submission())).tests == {f"{TOTAL}[a": "failed"}
    assert (await workbench.grade(task, Submission(patch=task.fix))).reward == 1


async def test_a_missing_test_is_no_pass(shop, workbench):
    task = replanned(shop["total"], pass_to_pass=("tests/gone.py::test_x",))
    grade = await workbench.grade(task, Submission(patch=task.fix))
    assert (grade.reward, grade.tests["tests/gone.py::test_x"]) == (0, "missing")
    assert "tests/gone.py::test_x: missing" in grade.detail


@pytest.mark.parametrize(
    ("code", "reasons"),
    [
        ("while True: pass", {"timed_out"}),
        ("def total(prices): return bytearray(1 << 44)", {"tests_failed", "crashed"}),
        ("import os\nos.kill(os.getpid(), 9)", {"crashed"}),
        ("def (", {"tests_failed"}),
    ],
)
async def test_code_that_never_answers_earns_nothing(code, reasons, shop, workbench):
    grade = await workbench.grade(replanned(shop["total"], cpu_s=3), appended("total", code))
    assert grade.reward == 0
    assert grade.reason in reasons


async def test_a_patch_that_does_not_fit_is_graded_but_a_bug_is_a_fault(shop, workbench):
    assert (
        await workbench.grade(shop["total"], Submission(patch=shop["tax"].fix))
    ).reason == "bad_patch"
    with pytest.raises(FaultError, match="bug does not apply"):
        await workbench.grade(shop["tax"].model_copy(update={"bug": shop["tax"].fix}), Submission())


async def test_a_file_written_over_a_folder_is_a_bad_patch(shop, workbench):
    @asynccontextmanager
    async def with_empty_folder():
        async with workbench.fresh(task) as sandbox:
            await sandbox.run("mkdir shop/cache.py")
            yield sandbox

    task = shop["total"]
    submission = Submission(patch=task.fix + make_patch("shop/cache.py", None, b"size = 1\n"))
    grade = await RepairGrader().grade(task, submission, with_empty_folder)
    assert (grade.reward, grade.reason) == (0, "bad_patch")
    assert "directory" in grade.detail


@pytest.mark.parametrize("files", [1, 6], ids=["one large file", "many files"])
async def test_a_patch_that_fills_the_disk_is_a_bad_patch(shop, files):
    filler = b"#" * (3 * 2**20 // files)
    patch = b"".join(make_patch(f"shop/big{n}.py", None, filler) for n in range(files))
    async with open_bench(["sandbox.limits.disk_mb=2"]) as bench:
        grade = await bench.grade(shop["total"], Submission(patch=shop["total"].fix + patch))
    assert (grade.reward, grade.reason) == (0, "bad_patch")


async def test_a_disk_that_the_task_itself_fills_is_a_fault(shop):
    task = replanned(shop["total"], files={"tests/data/big": b"#" * 2**21})
    async with open_bench(["sandbox.limits.disk_mb=1"]) as bench:
        with pytest.raises(FaultError, match="did not start"):
            await bench.grade(task, Submission(patch=task.fix))


async def test_a_test_patch_is_applied_for_grading_only(shop, workbench):
    added = make_patch(
        "tests/test_new.py",
        None,
        b"from shop.prices import *\ndef test_new(): assert tax(5) == 1\n",
    )
    task = replanned(shop["tax"], test_patch=added, fail_to_pass=("tests/test_new.py::test_new",))
    async with workbench.staged(task) as (_, sandbox):
        assert (await sandbox.run("ls tests/test_new.py")).status != 0
    assert (await workbench.grade(task, Submission(patch=task.fix))).reward == 1


async def test_observing_gives_coverage_and_the_same_texts_every_time(shop, workbench):
    task, patch = (
        shop["tax"],
        appended("tax", "def tax(price): return object(), {'a', 'b', 'c'}").patch,
    )
    observe = partial(RepairGrader().observe, task, patch, partial(workbench.fresh, task))
    first, second = await observe(coverage=True), await observe(only=[SHOP + "test_tax"])
    assert first.statuses == dict.fromkeys(TESTS, "passed") | second.statuses
    assert first.failures == second.failures
    assert "0x..." in first.failures[SHOP + "test_tax"]
    assert first.covered[MODULE][7] == [f"{TOTAL}[a b]", f"{TOTAL}[a c]"]
    assert first.covered[MODULE][6] == []


def test_a_doctest_that_raises_the_wrong_error_shows_no_source():
    example = ">>> int('x')\nTraceback (most recent call last):\nKeyError"
    test = doctest.DocTestParser().get_doctest(example, {}, "name", None, 0)
    with pytest.raises(doctest.DocTestFailure) as failure:
        doctest.DebugRunner(verbose=False).run(test)
    assert "Got:\nTraceback (most recent call last):\nValueError" in _explain(failure.value)


def test_the_channel_takes_no_line_that_is_repeated_changed_or_out_of_turn():
    code = (
        "from patchgym.languages.python.inside.channel import open_channel\n"
        "send = open_channel(b'key'); send('a'); send('b'); send('c')"
    )
    a, b, c = filter(None, subprocess.check_output([sys.executable, "-c", code]).split(b"\n"))

    def kinds(*lines, key=b"key"):
        return "".join(message["kind"] for message in read_channel(b"\n".join(lines), key))

    assert kinds(a, b"noise", b, b, a, c) == "abc"
    assert kinds(a, c) == kinds(a, b.replace(b'"b"', b'"x"'), c) == "a"
    assert kinds(a, b, c, key=b"other") == ""


TREE = [
    "setup.py", "README.rst", "django/__init__.py", "django/db.py", "django/forms/form.html",
    "django/test/__init__.py", "django/test/client.py", "django/contest.py", "tests/util.py",
    "src/_pytest/__init__.py", "src/_pytest/unittest.py", "src/pytest/__init__.py",
    "testing/helper.py", "spec/a.py", "spec/helper.py", "build/lib/django/db.py",
    "django/_testing/asserts.py", "django/_test_utils.py",
]  # fmt: skip


@pytest.mark.parametrize(
    ("fixed", "path", "counts"),
    [
        *(("django/db.py", path, True) for path in ["django/contest.py", "django/forms/form.html"]),
        ("django/db.py", "src/_pytest/unittest.py", True),
        ("django/db.py", "src/pytest/new.py", True),
        ("django/test/__init__.py", "django/test/client.py", True),
        ("django/db.py", "django/test/client.py", False),
        ("setup.py", "setup.py", False),
        *(
            ("django/db.py", path, False)
            for path in [
                "README.rst", "tests/util.py", "testing/helper.py", "spec/helper.py", "json.py",
                "src/json/__init__.py", "sitecustomize.py", "src/usercustomize.py", "django/a.pth",
                "django/db.pyc", "django/db.so", "django/Conftest.py", "build/lib/django/db.py",
                "/etc/a.py", "../a.py", "django//a.py", ".git/a.py", "django/link/a.py",
                "django/_testing/asserts.py", "django/_test_utils.py",
            ]
        ),
    ],
)  # fmt: skip
def test_which_paths_count(fixed, path, counts):
    plan = TestPlan(fail_to_pass=("spec/a.py::test_a",))
    task = Task(id="t", fix=make_patch(fixed, b"a", b"b"), tests=plan)
    assert SourcePaths(task, TREE, ["django/link"]).is_source(path) == counts
