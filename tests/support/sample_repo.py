"""A tiny project with a pytest suite, and tasks on it that take no time to make."""

import difflib
from pathlib import Path

from patchgym.environments.sources import clean_tree
from patchgym.records import Environment, Location, Task, TestPlan

MODULE = "src/shop/prices.py"
PRICES = '''\
"""Prices, in cents."""


def total(prices):
    amount = 0
    for price in prices:
        amount += price
    return amount


def discount(price, percent):
    return price - price * percent // 100


def is_free(price):
    return price == 0


def clamp(value, low, high):
    if value < low:
        return low
    return min(value, high)
'''
TESTS = """\
from shop.prices import clamp, discount, is_free, total


def test_total():
    assert total([1, 2, 3]) == 6


def test_total_of_one():
    assert total([7]) == 7


def test_total_of_nothing():
    assert total([]) == 0


def test_discount():
    assert discount(200, 10) == 180


def test_full_discount():
    assert discount(50, 100) == 0


def test_is_free():
    assert is_free(0)
    assert not is_free(5)


def test_clamp_low():
    assert clamp(-1, 0, 9) == 0


def test_clamp_high():
    assert clamp(12, 0, 9) == 9
"""
FILES = {
    "pyproject.toml": '[project]\nname = "shop"\nversion = "1.2.3"\n',
    "src/shop/__init__.py": "",
    MODULE: PRICES,
    "tests/test_prices.py": TESTS,
}
TEST_NAMES = [line[4:-3] for line in TESTS.splitlines() if line.startswith("def ")]

# function, its lines, the right text, the wrong text, split, failing tests
BUGS = [
    ("total", (4, 8), "amount += price", "amount -= price", "train", ["total", "total_of_one"]),
    (
        "discount",
        (11, 12),
        "price - price",
        "price + price",
        "train",
        ["discount", "full_discount"],
    ),
    ("is_free", (15, 16), "price == 0", "price != 0", "validation", ["is_free"]),
    ("clamp", (19, 22), "value < low", "value > low", "test", ["clamp_low", "clamp_high"]),
]


def write_files(folder, files) -> Path:
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(folder)


def write_sample_repo(folder) -> Path:
    """Write the project into `folder`, and return that."""
    return write_files(folder, FILES)


def diff(before, after, path=MODULE) -> bytes:
    lines = difflib.unified_diff(
        before.splitlines(keepends=True), after.splitlines(keepends=True), f"a/{path}", f"b/{path}"
    )
    return (f"diff --git a/{path} b/{path}\n" + "".join(lines)).encode()


async def sample_tasks(folder, bench=None) -> list[Task]:
    """Four valid tasks (`shop.total`, ...): two to train on, one to validate and one to test."""
    source = str(write_sample_repo(folder).resolve())
    environment = Environment(source=source, tree_digest=clean_tree(source).digest)
    tasks = [_task(environment, *bug) for bug in BUGS]
    if bench is not None:
        await bench.prepare(tasks[0])
    return tasks


def _task(environment, function, function_lines, right, wrong, split, failing):
    buggy = PRICES.replace(right, wrong)
    line = PRICES[: PRICES.index(right)].count("\n") + 1
    ids = {name: f"tests/test_prices.py::{name}" for name in TEST_NAMES}
    fail_to_pass = tuple(ids[f"test_{name}"] for name in failing)
    return Task(
        id=f"shop.{function}",
        statement=f"The test test_{failing[0]} fails. Repair the code.",
        repo="shop",
        split=split,
        hint="line",
        location=Location(
            file=MODULE, function=function, function_lines=function_lines, lines=(line, line)
        ),
        bug_kind="operator",
        environment=environment,
        bug=diff(PRICES, buggy),
        fix=diff(buggy, PRICES),
        tests=TestPlan(
            fail_to_pass=fail_to_pass,
            pass_to_pass=tuple(id for id in ids.values() if id not in fail_to_pass),
            timeout_s=120,
        ),
    )
