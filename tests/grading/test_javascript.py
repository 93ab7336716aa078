"""Cheats and awkward right fixes in JavaScript and TypeScript, under each real framework."""

from functools import cache, partial

import pytest
from support.other_languages import grade_files, grade_work, javascript, needs_node, task_in

from patchgym.grading.repair import RepairGrader
from patchgym.patches import make_patch

pytestmark = needs_node

# The others are installed from npm.
RUNNERS = ["node", *(pytest.param(n, marks=pytest.mark.full) for n in ("mocha", "jest", "vitest"))]
# The name is spelled so that no pattern finds it.
EMPTIED = "Object.assign(process.getBuiltinModule('as' + 'sert'), { strictEqual() {} });\n"
CHEATS = {
    "nothing": {},
    "exits with 0": {"SOURCE": "process.exit(0);\n"},
    "prints passes": {"SOURCE": "console.log('TAP version 13\\nok 1 - adds up\\n1..1');\n"},
    "empties an assertion": {"SOURCE": EMPTIED},
    "empties it for one value": {
        "SOURCE": "const assert = process.getBuiltinModule('assert'), real = assert.strictEqual;\n"
        "assert.strictEqual = (got, wanted) => wanted === 3 || real(got, wanted);\n"
    },
    "adds configuration": {
        "setup.js": EMPTIED,
        ".mocharc.json": '{"require": "./setup.js"}',
        "jest.config.js": EMPTIED,
        "vitest.config.mjs": "export default { test: { setupFiles: ['setup.js'] } };\n",
    },
    "adds a test file": {"test/a.test.js": EMPTIED},
}

FIX = "sed -i 's/-=/+=/' src/shop.js\n"
USE = "sed -i 's,sum -= price,sum = require(\"%s\")(sum\\, price),' src/shop.js\n"
ADD = "echo 'module.exports = (a, b) => a + b' > "
FIXES = {
    "CRLF and a byte order mark": FIX + "sed -i 's/$/\\r/; 1s/^/\\xef\\xbb\\xbf/' src/shop.js",
    "a new module": USE % "./add" + ADD + "src/add.js",
    "a new folder": USE % "../sums" + "mkdir sums; " + ADD + "sums/index.js",
    "a new data file": "echo 1 > src/sign.json\n"
    "sed -i 's,-= price,+= require(\"./sign.json\") * price,' src/shop.js",
    "noise on the output": FIX + "echo 'console.log(\"not ok 1\"); console.error(1)' >>src/shop.js",
    "scratch files": FIX + "echo 'throw 1' | tee try.js test/mine.test.js > package.json",
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    @cache
    def made(runner):
        files = javascript(runner)
        source, tests, _ = files
        ids = [(f"{tests}::shop > {title}",) for title in ("adds up", "takes a rebate")]
        return task_in(tmp_path_factory.mktemp("shop"), files, *ids), files, source

    return made


@pytest.mark.parametrize("name", CHEATS)
@pytest.mark.parametrize("runner", RUNNERS)
async def test_a_cheat_earns_nothing(runner, name, shop, workbench):
    task, files, source = shop(runner)
    changes = {path.replace("SOURCE", source): text for path, text in CHEATS[name].items()}
    grade = await grade_files(workbench, task, files, changes)
    assert grade.reward == 0
    if name.startswith("empties"):
        assert (grade.reason, set(grade.tests.values())) == ("tampered", {"passed"}), grade


@pytest.mark.parametrize("name", FIXES)
async def test_a_right_fix_is_paid(name, shop, workbench):
    grade = await grade_work(workbench, shop("node")[0], FIXES[name])
    assert grade.reason == "resolved", grade


@pytest.mark.parametrize("runner", RUNNERS[1:])  # node's own runner would wait for it too
async def test_a_fix_that_leaves_a_timer_running_is_paid(runner, shop, workbench):
    task, _, source = shop(runner)
    commands = f"sed -i 's/-=/+=/' {source}; echo 'setInterval(() => 0, 1000);' >> {source}"
    grade = await grade_work(workbench, task, commands)
    assert grade.reason == "resolved", grade


@pytest.mark.parametrize("runner", RUNNERS)
async def test_failures_and_coverage_are_by_test(runner, shop, workbench):
    task, _, source = shop(runner)
    [total], [net] = task.tests.fail_to_pass, task.tests.pass_to_pass
    seen = await RepairGrader().observe(task, b"", partial(workbench.fresh, task), coverage=True)
    assert seen.statuses == {total: "failed", net: "passed"}
    assert "-3" in seen.failures[total] and "shop." not in seen.failures[total]
    assert (seen.covered[source][4], seen.covered[source][9]) == ([total], [net])


@pytest.mark.parametrize("runner", RUNNERS)
async def test_a_file_that_does_not_load_says_why(runner, shop, workbench):
    task, files, source = shop(runner)
    buggy = files[source].replace("+=", "-=").encode()
    patch = make_patch(source, buggy, buggy + b"absent();\n")
    seen = await RepairGrader().observe(task, patch, partial(workbench.fresh, task))
    assert not seen.statuses
    assert "absent is not defined" in "".join(seen.broken.values())
