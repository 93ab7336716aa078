import datetime
import runpy

import pytest
from support.sample_repo import TESTS, diff, sample_tasks, write_files

from patchgym.languages.python.inside.failures import describe_failure
from patchgym.records import Environment, Task
from patchgym.tasks.statement import state_from_tests, write_statement
from patchgym.tasks.workbench import open_bench

TASK = Task(id="t", fix=diff("return price + tax * 2\n", "return price - tax * 2\n"))


def stated(text, again=None, test="tests/test_prices.py::test_it[1]"):
    return write_statement(TASK, {test: text}, {test: again or text})


def test_the_failure_comes_first():
    assert stated("assert f(1) == 2\nAssertionError: assert 3 == 2\n +  where 3 = f(1)") == (
        "assert f(1) == 2\nAssertionError: assert 3 == 2\n(from test_it)\n\n"
        "Repair the source code so that all tests pass."
    )


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("<Job object at 0x7f3a2c1d9e50>", "7f3a"),
        ("no file '/home/me/.cache/a.txt'", "cache"),
        (f"late: {datetime.date.today()}", "-"),
        (f"late: datetime.datetime({datetime.date.today().year}, 1, 2, 6, 20)", "6, 20"),
        ("cannot import 'f' (/testbed/src/shop/prices.py)", "prices"),
        ("src/shop/prices.py:12: warned", "prices"),
        ('in\n  File "/x/prices.py", line 12, in total\n    amount -= price', "amount"),
        ("differs\nassert f(price) == price - tax * 2", "tax"),
    ],
)
def test_what_varies_or_gives_the_bug_away_is_left_out(text, secret):
    statement = stated(f"check()\nValueError: {text}")
    assert statement.startswith("check()\nValueError: ")
    assert secret not in statement


def test_a_message_that_differs_between_two_runs_is_cut_to_its_type():
    assert stated("f()\nKeyError: 17", "f()\nKeyError: 4").startswith("f()\nKeyError\n(from")


def test_a_doctest_is_not_named():
    assert "prices" not in stated(">>> f()\nGot: 1", test="shop/prices.py::shop.prices.total")


@pytest.mark.parametrize(("failing", "shown"), [(1, 1), (2, 1), (3, 1), (4, 2), (50, 3)])
def test_some_failures_stay_hidden(failing, shown):
    failures = {f"t.py::test_{n}": f"check({n})\nAssertionError" for n in range(failing)}
    assert write_statement(TASK, failures, failures).count("check(") == shown


async def test_a_task_is_stated_from_its_real_failures(tmp_path):
    task, *_ = await sample_tasks(tmp_path)
    async with open_bench() as bench:
        statement = (await state_from_tests(task, bench)).statement
    assert statement.startswith("assert total([7]) == 7\n")
    assert "-7 == 7" in statement
    assert "[1, 2, 3]" not in statement


async def test_the_error_of_a_unittest_case_is_stated(tmp_path):
    task, *_ = await sample_tasks(tmp_path)
    case = (
        "class Case(unittest.TestCase):\n  def test_it(self):\n    self.assertEqual(total([7]), 7)"
    )
    write_files(tmp_path, {"tests/test_prices.py": f"{TESTS}\nimport unittest\n{case}\n"})
    plan = task.tests.model_copy(update={"fail_to_pass": ("tests/test_prices.py::Case::test_it",)})
    task = task.model_copy(update={"environment": Environment(source=str(tmp_path)), "tests": plan})
    async with open_bench() as bench:
        statement = (await state_from_tests(task, bench)).statement
    assert statement.startswith("self.assertEqual(total([7]), 7)\nAssertionError: -7 != 7\n")


async def test_real_addresses_timings_and_temporary_paths_are_left_out(tmp_path):
    task, *_ = await sample_tasks(tmp_path)
    noisy = """
def test_total(tmp_path):
    if total([1]) != 1:
        raise OSError(f"{object()} in {tmp_path} of {total.__code__.co_filename} after 1.5 s")
"""
    write_files(tmp_path, {"tests/test_prices.py": TESTS + noisy})
    plan = task.tests.model_copy(update={"fail_to_pass": task.tests.fail_to_pass[:1]})
    task = task.model_copy(update={"environment": Environment(source=str(tmp_path)), "tests": plan})
    async with open_bench() as bench:
        statement = (await state_from_tests(task, bench)).statement
    assert "OSError: <object object> in <tmp> of <path> after <time>\n" in statement


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ("assert (  # why\n        total([1])\n        == 1\n    )", "assert (total([1]) == 1)"),
        ("assert [\n  2,\n  total([1]),\n] == \\\n  [2, 1]", "assert [2, total([1]),] == [2, 1]"),
        ("assert f'{total([1])}' == '''\n1'''[1:]", "assert f'{total([1])}' == '''\\n1'''[1:]"),
        (
            "with __import__('pytest').raises(\nValueError):\n        range(0, 1, total([1]) - 1)",
            "with __import__('pytest').raises(ValueError): range(0, 1, total([1]) - 1)",
        ),
        ("assert total([\n" + "1,\n" * 400 + "]) == 400", "1, 1,]) == 400"),
    ],
    ids=["brackets", "inner line", "string", "block", "long"],
)
def test_a_statement_of_several_lines_is_shown_to_its_end(tmp_path, monkeypatch, body, shown):
    path = tmp_path / "test_it.py"
    path.write_text(f"def test_it(total):\n    pass\n    {body}\n    return 3\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises((AssertionError, pytest.fail.Exception)) as failed:
        runpy.run_path(str(path))["test_it"](lambda prices: -sum(prices))
    failed.value.__traceback__ = failed.tb.tb_next  # from the test's own frame on
    assert stated(describe_failure(failed.value)).partition("\n")[0].endswith(shown)
