"""One small shop in each language other than Python, with a bug in `total`."""

import json
import shutil

import pytest

from patchgym.environments.sources import clean_tree
from patchgym.languages.registry import recognise
from patchgym.patches import make_patch
from patchgym.records import Environment, Submission, Task
from support.sample_repo import write_files

needs_go = pytest.mark.skipif(not shutil.which("go"), reason="go is not on the PATH")
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="node is not on the PATH")

GO = {
    "go.mod": "module example.test/shop\n\ngo 1.19\n",
    "shop.go": """\
package shop

import "example.test/shop/money"

func Total(prices []int) int {
	sum := 0
	for _, price := range prices {
		sum += price
	}
	return sum
}

func Net(price, rebate int) int {
	return money.Clamp(price - rebate)
}
""",
    "shop_test.go": """\
package shop

import (
	"os"
	"strconv"
	"testing"
)

func TestTotal(t *testing.T) {
	wanted, _ := os.ReadFile("testdata/total.txt")
	if got := strconv.Itoa(Total([]int{1, 2})); got != string(wanted) {
		t.Errorf("the total is %s, not %s", got, wanted)
	}
}

func TestNet(t *testing.T) {
	if Net(3, 1) != 2 {
		t.Error("no rebate")
	}
}
""",
    "testdata/total.txt": "3",
    "money/money.go": """\
package money

func Clamp(cents int) int {
	if cents < 0 {
		return 0
	}
	return cents
}
""",
    "money/money_test.go": """\
package money

import "testing"

func TestClamp(t *testing.T) {
	if Clamp(-1) != 0 {
		t.Error("below zero")
	}
}
""",
}

SHELL = {
    "src/shop.sh": """\
total() {
  sum=0
  for price; do ((sum += price)); done
  echo $sum
}
net() { echo $(($1 - $2)); }
""",
    "tests/run.sh": """\
. src/shop.sh
check() {
  [ "$2" = "$3" ] && failure= || failure="<failure message='$2 is not $3'/>"
  echo "<testcase classname='shop' name='$1'>$failure</testcase>"
}
exec >"$JUNIT_XML"
echo '<testsuite>'
check total "$(total 1 2)" "$(cat tests/total.txt)"
check net "$(net 3 1)" 2
echo '</testsuite>'
""",
    "tests/total.txt": "3",
}

_SHOP = """\
function total(prices) {
  let sum = 0;
  for (const price of prices) {
    sum += price;
  }
  return sum;
}

const net = (price, rebate) => Math.max(price - rebate, 0);

"""
_TESTS = """
describe("shop", () => {
  it("adds up", () => { assert.strictEqual(total([1, 2]), 3); });
  it("takes a rebate", () => { assert.strictEqual(net(3, 1), 2); });
});
"""
_REQUIRED = 'const assert = require("assert");\nconst { total, net } = require("../src/shop");\n'
_VERSIONS = {"mocha": "10.8.2", "jest": "29.7.0", "vitest": "2.1.9"}


def javascript(runner):
    """Under vitest it is a module in TypeScript."""
    manifest = {"name": "shop", "scripts": {"test": "node --test" if runner == "node" else runner}}
    if runner != "node":
        manifest["devDependencies"] = {runner: _VERSIONS[runner]}
    if runner == "vitest":
        imports = 'import assert from "node:assert";\nimport { describe, it } from "vitest";\n'
        typed = _SHOP.replace("(prices)", "(prices: number[]): number")
        files = {
            "src/shop.ts": typed + "export { total, net };\n",
            "test/shop.test.ts": imports + 'import { total, net } from "../src/shop";\n' + _TESTS,
        }
    else:
        globals_ = 'const { describe, it } = require("node:test");\n' if runner == "node" else ""
        files = {
            "src/shop.js": _SHOP + "module.exports = { total, net };\n",
            "test/shop.test.js": globals_ + _REQUIRED + _TESTS,
        }
    return files | {"package.json": json.dumps(manifest)}


def task_in(folder, files, fail_to_pass, pass_to_pass, plan=None, **environment):
    """The bug turns the one `+=` into `-=`."""
    tree = clean_tree(str(write_files(folder, files)))
    [path] = [path for path, text in files.items() if "+=" in text]
    right, wrong = files[path].encode(), files[path].replace("+=", "-=").encode()
    language, plan = ("command", plan) if plan else recognise(tree.path, "shop")
    return Task(
        id="shop",
        environment=Environment(
            source=str(folder), tree_digest=tree.digest, language=language, **environment
        ),
        bug=make_patch(path, right, wrong),
        fix=make_patch(path, wrong, right),
        tests=plan.model_copy(update={"fail_to_pass": fail_to_pass, "pass_to_pass": pass_to_pass}),
    )


async def grade_work(bench, task, commands):
    async with bench.staged(task) as (staged, sandbox):
        done = await sandbox.run(commands)
        assert done.status == 0, done.output
        submission = await bench.grader_for(task).freeze(staged, sandbox, None)
    return await bench.grade(task, submission)


async def grade_files(bench, task, files, changes):
    """A patch that no freezing has filtered. `changes` are added to the ends of the buggy files."""
    patch = b""
    for path, text in changes.items():
        before = files[path].replace("+=", "-=").encode() if path in files else None
        patch += make_patch(path, before, (before or b"") + text.encode())
    return await bench.grade(task, Submission(patch=patch))
