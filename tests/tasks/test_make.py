import pytest
from support.sample_repo import MODULE, PRICES, TESTS, write_files, write_sample_repo

from patchgym.errors import InputError
from patchgym.records import Location, Task
from patchgym.tasks.controls import check_task
from patchgym.tasks.make import MakeSettings, make_tasks
from patchgym.tasks.splits import SplitSettings, split_of
from patchgym.tasks.workbench import open_bench


async def make(folder, **settings):
    async with open_bench() as bench:
        return await make_tasks(str(folder), bench, MakeSettings(**settings))


def project(folder, code, tests):
    return write_files(folder, {"calc.py": code, "test_calc.py": "from calc import *\n" + tests})


@pytest.mark.full
async def test_made_tasks_pass_their_controls_and_do_not_depend_on_the_workers(tmp_path):
    tasks = await make(write_sample_repo(tmp_path), limit=3, seed=1, workers=3)
    assert await make(tmp_path, limit=3, seed=1, workers=1) == tasks
    assert len({task.cluster for task in tasks}) == 3
    async with open_bench() as bench:
        for task in tasks:
            assert (await check_task(task, bench)).valid
            assert len(task.tests.fail_to_pass + task.tests.pass_to_pass) == 8
            assert "prices.py" not in task.statement


@pytest.mark.full
async def test_tasks_follow_the_seed_and_not_the_cache(tmp_path, monkeypatch):
    repo = write_sample_repo(tmp_path / "shop")
    tasks = await make(repo, limit=4)
    assert await make(repo, limit=4, seed=5) != tasks
    monkeypatch.setenv("PATCHGYM_CACHE", str(tmp_path / "cache"))
    assert await make(repo, limit=4) == tasks


async def test_settings_narrow_the_bugs_and_the_required_tests(tmp_path):
    write_files(write_sample_repo(tmp_path), {"tests/test_other.py": "def test_other(): pass"})
    settings = {"kinds": ["comparison"], "max_function_lines": 2, "tests": "related"}
    (task,) = await make(tmp_path, hint="line", **settings)
    place = Location(file=MODULE, function="is_free", function_lines=(15, 16), lines=(16, 16))
    assert task.location == place
    assert task.tests.fail_to_pass == ("tests/test_prices.py::test_is_free",)
    assert len(task.tests.pass_to_pass) == 7
    assert task.brief.endswith(f"The bug is in {MODULE}, in is_free, at line 16.")


async def test_a_crlf_latin_1_file_makes_valid_tasks(tmp_path):
    code = ("# coding: latin-1\n# caf\xe9\n" + PRICES).replace("\n", "\r\n").encode("latin-1")
    (task,) = await make(write_files(write_sample_repo(tmp_path), {MODULE: code}), limit=1)
    async with open_bench() as bench:
        assert (await check_task(task, bench)).valid


async def test_tests_that_fail_on_the_clean_tree_are_not_required(tmp_path, caplog):
    broken = {"tests/test_prices.py": TESTS + "def test_broken(): assert total([1]) == 2"}
    (task,) = await make(write_files(write_sample_repo(tmp_path), broken), limit=1)
    assert len(task.tests.fail_to_pass + task.tests.pass_to_pass) == 8
    assert "test_broken" in caplog.text


async def test_uncaught_and_endless_bugs_are_dropped(tmp_path):
    code = "def down(n):\n    while n > 0:\n        n -= 1\n    return n * 1\n"
    project(tmp_path, code, "def test_down(): assert down(3) == 0\ndef test_other(): pass")
    with pytest.raises(InputError, match="1 endless, 1 not caught"):
        await make(tmp_path, kinds=["operator"])


async def test_a_flaky_bug_is_dropped(tmp_path):
    # With the bug, each of these tests fails by the toss of a coin.
    tests = (
        "import os, pytest\n@pytest.mark.parametrize('n', range(40))\n"
        "def test_zero(n): assert zero(os.urandom(1)[0] % 2) == 0"
    )
    with pytest.raises(InputError, match="1 flaky"):
        await make(project(tmp_path, "def zero(n):\n    return n - n\n", tests), kinds=["operator"])


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("", "finds no tests"),
        ("import absent_package", "absent_package.*--require"),
        ("def test_nothing(): pass", "no line that can take a bug"),
    ],
)
async def test_a_useless_suite_is_explained(tmp_path, tests, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        await make(project(tmp_path, "def f(): return 1", tests))


@pytest.mark.parametrize("split_by", ["function", "repo"])
def test_splits_keep_their_unit_whole_and_have_their_shares(split_by):
    settings = SplitSettings(validation=0.2, test=0.3, split_by=split_by)

    def split(unit, variant):
        function = f"f{unit if split_by == 'function' else variant}"
        repo = f"r{unit if split_by == 'repo' else ''}"
        task = Task(
            id=f"{unit}.{variant}", repo=repo, location=Location(file="a", function=function)
        )
        return split_of(task, settings)

    splits = [split(unit, 0) for unit in range(2000)]
    assert splits == [split(unit, 1) for unit in range(2000)]
    assert splits.count("validation") == pytest.approx(400, abs=60)
    assert splits.count("test") == pytest.approx(600, abs=60)


@pytest.mark.full
async def test_by_default_no_bug_breaks_most_of_the_suite(tmp_path):
    tests = "".join(f"def test_{n}(): assert both([1], [2]) == [1, 2]\n" for n in range(6))
    project(tmp_path, "def both(a, b):\n    return a + b\n", tests + "def test_other(): pass")
    with pytest.raises(InputError, match="4 too destructive"):
        await make(tmp_path)
    assert await make(tmp_path, limit=1, max_failing=1)
    assert await make(tmp_path, limit=1, kinds=["operator"])


@pytest.mark.full
async def test_each_place_of_a_bug_is_caught_alone(tmp_path):
    tests = "def test_f(): assert f() == (1, 3)\ndef test_other(): pass"
    project(tmp_path, "def f():\n    unused = 1\n    return 1, 3\n", tests)
    with pytest.raises(InputError, match=r"\(4 not caught\)"):
        await make(tmp_path, kinds=["several_places"])
    project(tmp_path, "def f():\n    a = 1\n    return a, 3\n", tests)
    [task] = await make(tmp_path, kinds=["several_places"], limit=1)
    assert task.location.lines == (2, 3)
