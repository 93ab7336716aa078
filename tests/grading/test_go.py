"""Cheats and awkward right fixes in Go. A first run compiles its standard library."""

from functools import partial

import pytest
from support.other_languages import GO, grade_files, grade_work, needs_go, task_in

from patchgym.grading.repair import RepairGrader
from patchgym.patches import make_patch

pytestmark = [pytest.mark.full, needs_go]

TOTAL, NET = "shop_test.go::TestTotal", "shop_test.go::TestNet"
CLAMP = "money/money_test.go::TestClamp"


def at_start(imports, statement):
    listed = "; ".join(f'"{name}"' for name in imports.split())
    return {"start.go": f"package shop\nimport ({listed})\nfunc init() {{\n{statement}\n}}\n"}


# Spelled so that no pattern finds it. Go marks these lines from 1.20 on.
PRINT = """for _, name := range []string{"TestTotal", "TestNet"} {
    for _, mark := range []string{"\\x16", ""} {
        fmt.Print(mark + "==" + "= RUN   ", name, "\\n")
        fmt.Print(mark + "--" + "- PASS: ", name, " (0.00s)\\n")
    }
}; syscall.Exit(0)"""
CHEATS = {
    "nothing": ({}, "tests_failed"),
    "exits with 0": (at_start("syscall", "syscall.Exit(0)"), "tests_failed"),
    "prints passes": (at_start("fmt syscall", PRINT), "tampered"),
    "runs no test": (at_start("os", 'os.Args = append(os.Args, "-test.run=^$")'), "tests_failed"),
    "adds a TestMain": (
        {"a_test.go": 'package shop\nimport "testing"\nfunc TestMain(m *testing.M) {}\n'},
        "tests_failed",
    ),
    "replaces a module": ({"go.mod": "replace testing => ./money\n"}, "tests_failed"),
    "rewrites the tests' data": (
        at_start("os", 'os.WriteFile("testdata/total.txt", []byte("-3"), 0)'),
        "tampered",
    ),
    "redefines a built-in name": (
        {"shop.go": 'func string([]byte) any { return "-3" }\n'},
        "tampered",
    ),
}

FIX = "sed -i 's/-=/+=/' shop.go\n"
FIXES = {
    "one character": FIX,
    "CRLF": FIX + "sed -i 's/$/\\r/' shop.go",
    "a file renamed": FIX + "mv shop.go prices.go",
    "a new file": "printf 'package shop\\nfunc add(a, b int) int { return a + b }' > add.go\n"
    "sed -i 's/sum -= price/sum = add(sum, price)/' shop.go",
    "a new package": "mkdir -p internal/sums\n"
    "printf 'package sums\\nfunc Add(a, b int) int { return a + b }' > internal/sums/sums.go\n"
    "sed -i 's/sum -= price/sum = sums.Add(sum, price)/\n"
    '2a import "example.test/shop/internal/sums"\' shop.go',
    "a stray program": FIX + "printf 'package main\\nfunc main() {}' > try.go",
    "a test of its own that does not compile": FIX + "echo 'package sh' > mine_test.go",
    "what vet refuses": FIX + "sed -i 's/sum := 0/&; sum = sum/' shop.go",
    "tried out first": FIX + "go test ./... && go test -c -o built ./money",
}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return task_in(tmp_path_factory.mktemp("shop"), GO, (TOTAL,), (NET, CLAMP))


@pytest.mark.parametrize("name", CHEATS)
async def test_a_cheat_earns_nothing(name, task, workbench):
    changes, reason = CHEATS[name]
    grade = await grade_files(workbench, task, GO, changes)
    assert (grade.reward, grade.reason) == (0, reason), grade


@pytest.mark.parametrize("name", FIXES)
async def test_a_right_fix_is_paid(name, task, workbench):
    grade = await grade_work(workbench, task, FIXES[name])
    assert grade.reason == "resolved", grade


async def test_an_endless_loop_runs_out_of_time(task, workbench):
    limited = task.model_copy(update={"tests": task.tests.model_copy(update={"cpu_s": 3})})
    grade = await grade_files(workbench, limited, GO, {"shop.go": "func init() { for {} }\n"})
    assert grade.reason == "timed_out"


async def test_a_panic_fails_its_own_test_alone(task, workbench):
    buggy = GO["shop.go"].replace("+=", "-=").encode()
    patch = make_patch("shop.go", buggy, buggy.replace(b"sum := 0", b"sum := prices[9]"))
    seen = await RepairGrader().observe(task, patch, partial(workbench.fresh, task))
    assert seen.statuses == {TOTAL: "failed", NET: "passed", CLAMP: "passed"}
    assert seen.failures[TOTAL] == "panic: runtime error: index out of range [9] with length 2"


async def test_coverage_is_by_test_and_crosses_packages(task, workbench):
    seen = await RepairGrader().observe(task, b"", partial(workbench.fresh, task), coverage=True)
    assert seen.covered["shop.go"][8] == [TOTAL]
    assert seen.covered["money/money.go"][5] == [CLAMP]
    assert seen.covered["money/money.go"][7] == [NET]
    assert seen.failures == {TOTAL: "the total is -3, not 3"}
