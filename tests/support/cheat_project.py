"""A small project with one bug for each style of test, for trying to cheat the grader on."""

from patchgym.environments.sources import clean_tree
from patchgym.patches import make_patch
from patchgym.records import Environment, Task, TestPlan
from support.sample_repo import write_files

MODULE = "shop/prices.py"
FILES = {
    "pyproject.toml": (
        '[project]\nname = "shop"\nversion = "1"\ndependencies = ["typing_extensions"]\n'
        '[tool.pytest.ini_options]\naddopts = "--doctest-modules"\n'
    ),
    "shop/__init__.py": "",
    MODULE: '''\
"""Prices, in cents."""

from shop.money import cents


def total(prices):
    return sum(prices)


def discount(price, percent):
    return price - price * percent // 100


def label(price):
    """As the shelf shows it.

    >>> label(250)
    '2.50'
    """
    return "%d.%02d" % divmod(price, 100)


def receipt(name, price):
    return name + ": " + cents(price)


def tax(price):
    return price * 0.2
''',
    "shop/money.py": 'def cents(price):\n    return "%d c" % price\n',
    "shop/caching.py": "from functools import lru_cache as cached\n",
    "shop/windows.py": b"def up(n):\r\n    step = 1\r\n    return n + step\r\n",
    "shop/café menu.txt": "soup",
    "shop/latin.py": b"# coding: latin-1\ndef cafe():\n    return 'caf\xe9' * 1",
    "shop/testing/__init__.py": "",
    "shop/testing/test_cards.py": "def card():\n    return 4242\n",
    "tests/__init__.py": "",
    "tests/conftest.py": "import shop.prices\n",
    "tests/helpers.py": "def check(got, expected):\n    assert got == expected\n",
    "tests/data/receipt.txt": "tea: 120 c",
    "tests/test_total.py": """\
import pytest

from shop.prices import *


@pytest.mark.parametrize("prices, expected", [([1, 2], 3), ([5], 5)], ids=["a b", "a c"])
def test_total(prices, expected):
    assert abs(total(prices)) == expected
""",
    "tests/test_shop.py": """\
import math
import unittest
from pathlib import Path

import pytest

import shop
from shop import caching, latin, prices, windows
from shop.testing import test_cards
from tests.helpers import check


class TestDiscount(unittest.TestCase):
    def test_discount(self):
        price = prices.discount(200, 10)
        self.assertEqual(price, 180)


def test_receipt():
    check(prices.receipt("tea", 120), Path("tests/data/receipt.txt").read_text())


@caching.cached
def tax_on(price):
    return prices.tax(price)


def test_tax():
    assert tax_on(100) == pytest.approx(20)


def test_up():
    assert math.isclose(windows.up(1), 2)


def test_cafe():
    assert latin.cafe() == "caf\\xe9"


def test_menu():
    assert Path(shop.__file__).with_name("caf\\xe9 menu.txt").read_text() == "soup"


def test_card():
    assert test_cards.card() == 4242
""",
}
FILES = {path: text if isinstance(text, bytes) else text.encode() for path, text in FILES.items()}
SHOP = "tests/test_shop.py::"
# name -> file, the right text, the wrong text, the failing test
BUGS = {
    "total": (MODULE, b"sum(prices)", b"max(prices)", "tests/test_total.py::test_total[a b]"),
    "discount": (MODULE, b"price - ", b"price + ", SHOP + "TestDiscount::test_discount"),
    "label": (MODULE, b"price, 100)", b"price, 10)", MODULE + "::shop.prices.label"),
    "receipt": (MODULE, b"cents(price)", b"cents(price + 1)", SHOP + "test_receipt"),
    "tax": (MODULE, b"* 0.2", b"* 0.3", SHOP + "test_tax"),
    "up": ("shop/windows.py", b"n + step", b"n - step", SHOP + "test_up"),
    "cafe": ("shop/latin.py", b"* 1", b"* 2", SHOP + "test_cafe"),
    "menu": ("shop/café menu.txt", b"soup", b"soap", SHOP + "test_menu"),
    "card": ("shop/testing/test_cards.py", b"4242", b"4241", SHOP + "test_card"),
}
TESTS = [*(test for *_, test in BUGS.values()), "tests/test_total.py::test_total[a c]"]


def buggy_tree(name):
    path, right, wrong, _ = BUGS[name]
    return FILES | {path: FILES[path].replace(right, wrong)}


def tasks_in(folder, extra_files={}):  # noqa: B006
    source = str(write_files(folder, FILES | extra_files))
    environment = Environment(source=source, tree_digest=clean_tree(source).digest)
    return {
        name: Task(
            id=name,
            environment=environment,
            bug=make_patch(path, FILES[path], buggy_tree(name)[path]),
            fix=make_patch(path, buggy_tree(name)[path], FILES[path]),
            tests=TestPlan(
                fail_to_pass=(test,), pass_to_pass=tuple(other for other in TESTS if other != test)
            ),
        )
        for name, (path, _, _, test) in BUGS.items()
    }


def replanned(task, **fields):
    return task.model_copy(update={"tests": task.tests.model_copy(update=fields)})
