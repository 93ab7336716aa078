"""Matches the ids that a task requires to the tests that ran. Both sides of the sandbox use it."""

import re
from typing import Dict, Iterable, List, Mapping, Sequence, Set

PASSES = ("passed", "xpassed")
# From best to worst. A test that is reported more than once keeps its worst status.
STATUSES = (*PASSES, "xfailed", "skipped", "not_run", "missing", "error", "failed")


def worst(statuses: Iterable[str]) -> str:
    return max(statuses, key=STATUSES.index, default="missing")


def match(required: Iterable[str], names: Mapping[str, Sequence[str]]) -> Dict[str, List[str]]:
    """Required id -> every test that it stands for. `names` gives each test's other names."""
    named: Dict[str, List[str]] = {}
    for test, others in names.items():
        # Datasets made by reading pytest's output hold ids that are cut at the first blank.
        cut = re.split(r"\s", test)[:1] if "::" in test else []
        for name in {test, *cut, *others}:
            named.setdefault(name, []).append(test)

    rewritten: Dict[str, List[str]] = {}

    def find(wanted: str) -> List[str]:
        if wanted in named:
            return named[wanted]
        if wanted.count("[") > wanted.count("]"):
            begun = [test for test in names if test.startswith(wanted)]
            if begun:
                return begun
        if "::" not in wanted:  # a verbose line of unittest may have run on from the test before
            return named.get(wanted.rpartition(" ... ")[2], [])
        if not rewritten:
            for test in names:
                for name in _as_log_parsers_write(test):
                    rewritten.setdefault(name, []).append(test)
        return rewritten.get(wanted, [])

    return {wanted: find(wanted) for wanted in required}


def _as_log_parsers_write(test: str) -> Set[str]:
    """What the parsers of SWE-bench make of a pytest id."""
    test = test.replace("::()::", "::")  # before pytest 4, in the id but not in the log
    numbered = test.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3")
    uncoloured = " ".join(re.sub(r"\[\d+m", "", test).split())
    whole = {test, numbered, uncoloured}
    cut = {name.partition(" ")[0] for name in whole}
    # Nothing is kept after the last bracket, and of an absolute path only the last part.
    closed = re.sub(r"\][^\]]*$", "]", test.partition(" ")[0])
    shortened = re.sub(r"^([^\[]*\[)/(?!/)[^*]*(/[^*/]*\])$", r"\1\2", closed)
    return whole | cut | {shortened}
