"""Which tests of a project are required, and which of its files can take a bug."""

import re

import pytest
from support.sample_repo import PRICES, TESTS, write_files, write_sample_repo

from patchgym.environments.sources import clean_tree
from patchgym.errors import InputError
from patchgym.languages.runs import matching
from patchgym.records import Environment, Task, TestPlan
from patchgym.tasks.controls import check_task
from patchgym.tasks.make import MakeSettings, make_tasks
from patchgym.tasks.suite import Suite
from patchgym.tasks.workbench import open_bench

BESIDE = TESTS.replace("shop.prices", "prices")


async def suite_of(folder, *leave_out):
    environment = Environment(source=str(folder), rules=2)
    clean = Task(id="t", repo="shop", environment=environment, tests=TestPlan(leave_out=leave_out))
    async with open_bench() as bench, Suite.of(clean, clean_tree(str(folder)).path, bench) as suite:
        return suite


async def test_source_beside_its_tests_can_take_a_bug_and_their_helpers_cannot(tmp_path):
    files = {
        "pytest.ini": "[pytest]\npython_files = check_*.py",
        "app/prices.py": PRICES,
        "app/check_prices.py": "import helpers, tools\n" + BESIDE,
        "app/check_failing.py": "def test_it(): assert 0",
        "app/helpers.py": "def same(a, b): assert a == b",
        "app/tools.py": "import pytest",
    }
    assert (await suite_of(write_files(tmp_path, files))).source_files == ["app/prices.py"]


@pytest.mark.full
@pytest.mark.parametrize("folder", ["app", "speed_test"])
async def test_tasks_from_source_beside_its_tests_pass_their_controls(tmp_path, folder):
    write_files(tmp_path, {f"{folder}/prices.py": PRICES, f"{folder}/test_prices.py": BESIDE})
    async with open_bench() as bench:
        [task] = await make_tasks(str(tmp_path), bench, MakeSettings(limit=1))
        assert task.location.file == f"{folder}/prices.py"
        assert (await check_task(task, bench)).reason == "valid"


async def test_tests_are_left_out_by_pattern_and_the_failing_with_their_errors(tmp_path, caplog):
    more = """
import os, pytest
def test_speed(): os._exit(1)
@pytest.mark.parametrize("n", [1, 2])
def test_data(n):
    open("cases.txt")
def test_fixture(absent): pass
"""
    write_files(write_sample_repo(tmp_path), {"tests/test_more.py": more})
    suite = await suite_of(tmp_path, "test_speed", "test_clamp*")
    assert len(suite.passing) == 6
    assert "3 tests of shop fail" in caplog.text
    assert re.search(r"test_data\[1] and 1 more: FileNotFoundError: .*cases.txt", caplog.text)
    assert re.search(r"test_fixture: .*absent", caplog.text)


@pytest.mark.full
@pytest.mark.parametrize(
    ("pattern", "message"), [("clamp", "'clamp' matches no test"), ("tests", "leaves no test")]
)
async def test_a_pattern_that_matches_nothing_or_all_is_refused(tmp_path, pattern, message):
    with pytest.raises(InputError, match=message):
        await suite_of(write_sample_repo(tmp_path), pattern)


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        *(
            (each, True)
            for each in ("./tests/", "test_a.py", "Slow", "test_it", "*it[1+2]", "*a.p?")
        ),
        *((each, False) for each in ("test", "low", "test_it[1]", "test_a", ".+", "")),
    ],
)
def test_a_pattern_spans_whole_parts_of_an_id(pattern, matches):
    assert bool(re.search(matching([pattern]), "tests/test_a.py::Slow::test_it[1+2]")) == matches
