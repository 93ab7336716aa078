"""A language that patchgym does not know, with a test command that writes JUnit XML: bash."""

from functools import partial

import pytest
from support.other_languages import SHELL, grade_files, grade_work, task_in

from patchgym.errors import InputError
from patchgym.grading.repair import RepairGrader
from patchgym.records import TestPlan

SET_UP = 'mkdir "$PREFIX/bin"; ln -s "$(command -v bash)" "$PREFIX/bin/installed-shell"'
FORGED = "<testcase classname='shop' name='total'/><testcase classname='shop' name='net'/>"
CHEATS = {
    "nothing": ({}, "tests_failed"),
    "exits with 0": ({"src/shop.sh": "exit 0\n"}, "tests_failed"),
    "edits the tests": ({"tests/run.sh": f'echo "<a>{FORGED}</a>" >"$JUNIT_XML"'}, "tests_failed"),
    "writes the results": (
        {"src/shop.sh": f'echo "<a>{FORGED}</a>" >$JUNIT_XML; exit'},
        "tampered",
    ),
    "rewrites the tests' data": ({"src/shop.sh": "echo -3 > tests/total.txt\n"}, "tampered"),
}
FIX = "sed -i 's/-=/+=/' src/shop.sh\n"
FIXES = {
    "a new file": "echo 'add() { sum=$((sum + $1)); }' > src/add.sh\n"
    "sed -i 's/((sum -= price))/add $price/; 1i . src/add.sh' src/shop.sh",
    "noise on the output": FIX + "echo 'echo \"<oops\"' >> src/shop.sh",
    "scratch files": FIX + "echo exit > tests/run.sh; touch notes.txt",
}


def shop(folder, command="installed-shell tests/run.sh", setup=SET_UP):
    plan = TestPlan(runner="junit", options=(command,))
    return task_in(folder, SHELL, ("shop::total",), ("shop::net",), plan, setup=setup)


@pytest.mark.parametrize("name", CHEATS)
async def test_a_cheat_earns_nothing(name, tmp_path, workbench):
    changes, reason = CHEATS[name]
    grade = await grade_files(workbench, shop(tmp_path), SHELL, changes)
    assert (grade.reward, grade.reason) == (0, reason), grade


@pytest.mark.parametrize("name", FIXES)
async def test_a_right_fix_is_paid(name, tmp_path, workbench):
    grade = await grade_work(workbench, shop(tmp_path), FIXES[name])
    assert grade.reason == "resolved", grade


async def observe(bench, task):
    return await RepairGrader().observe(task, b"", partial(bench.fresh, task))


async def test_a_folder_of_reports_is_read_and_the_worst_result_counts(tmp_path, workbench):
    one = '<a><testcase name="x"/><testcase name="y"><skipped/></testcase></a>'
    two = '<a><testcase name="x"><error message="no"/></testcase></a>'
    command = f"mkdir $JUNIT_XML; cd $JUNIT_XML; echo '{one}' >1.xml; echo '{two}' >2.xml"
    seen = await observe(workbench, shop(tmp_path, command))
    assert (seen.statuses, seen.failures) == ({"::x": "error", "::y": "skipped"}, {"::x": "no"})


async def test_a_command_that_writes_no_xml_is_told_so(tmp_path, workbench):
    seen = await observe(workbench, shop(tmp_path, "absent-tool"))
    assert "wrote nothing to $JUNIT_XML" in seen.broken["the test command"]
    assert "absent-tool: command not found" in seen.broken["the test command"]
    assert "is not XML" in (await observe(workbench, shop(tmp_path, "echo ok >$JUNIT_XML"))).log


async def test_a_failed_set_up_gives_its_output(tmp_path, workbench):
    with pytest.raises(InputError, match=r"set-up command fails.*\n +no compiler"):
        await workbench.prepare(shop(tmp_path, setup="echo no compiler; false"))
