"""Ids as the parsers of SWE-bench and SWE-smith left them in their rows."""

import pytest
from support.swe_rows import FAILING, bench_row, smith_row

from patchgym.languages.python.inside.ids import match
from patchgym.tasks.importing.fields import Fields
from patchgym.tasks.importing.swe import SweRow


@pytest.mark.parametrize(
    ("listed", "test"),
    [
        ("t.py::test_click[1-x]", "t.py::test_click[MouseButton.LEFT-x]"),
        ("t.py::test_read[/file.py]", "t.py::test_read[/testbed/pylint/file.py]"),
        ("t.py::Case::test_old", "t.py::Case::()::test_old"),
        ("test_a (m.Case) ... test_b (m.Case)", "test_b (m.Case)"),
    ],
)
def test_a_rewritten_id_finds_its_test_and_no_other(listed, test):
    names = dict.fromkeys([test, "t.py::test_click[2-x]", "t.py::test_read[/testbed/x.py]"], ())
    assert match([listed], names) == {listed: [test]}


def test_text_of_a_log_is_no_test_and_a_path_from_dev_is_the_trees():
    row = SweRow(Fields(bench_row(PASS_TO_PASS=["[100%]", "test_shop.py::test_area"])))
    assert row.task().tests.pass_to_pass == ("test_shop.py::test_area",)
    assert row.phantoms == ["[100%]"]
    moved = SweRow(Fields(smith_row(FAIL_TO_PASS=[f"../dev/{test}" for test in FAILING])))
    assert list(moved.task().tests.fail_to_pass) == FAILING


def test_a_docstring_that_ends_in_a_files_name_does_not_make_a_row_one_of_pytest():
    lists = {"FAIL_TO_PASS": ["test_a (m.Case)"], "PASS_TO_PASS": ["It is read by manage.py"]}
    assert SweRow(Fields(bench_row(repo="django/django", **lists))).task().tests.runner == "django"
