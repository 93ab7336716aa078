"""Matches the ids that a task requires to the tests that ran. Both sides of the sandbox use it."""

import re
from typing import Dict, Iterable, List, Mapping, Sequence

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

    def find(wanted: str) -> List[str]:
        if wanted not in named and wanted.count("[") > wanted.count("]"):
            return [test for test in names if test.startswith(wanted)]
        return named.get(wanted, [])

    return {wanted: find(wanted) for wanted in required}
