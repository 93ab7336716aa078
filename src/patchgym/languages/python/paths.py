"""Tells tests from source, by name."""

import re

HARNESS = re.compile(
    r"""(^|/)(
        conftest\.py | \.?pytest\.(ini|toml) | tox\.ini | setup\.(cfg|py) | pyproject\.toml
        | noxfile\.py | (site|user)customize(\.py|/.*) | go\.(mod|sum|work) | [^/]*_test\.go
        | [^/]*\.(pth|pyc|pyo|pyd|so|egg-link)
        | (\.git|__pycache__|[^/]*\.(dist|egg)-info)(/.*)?
    )$""",
    re.VERBOSE | re.IGNORECASE,
)
TEST_FILE = re.compile(
    r"(test_.*|.*_tests?|tests?|runtests|pytest|_?testing|_?test_?(utils?|helpers?))\.py"
)
TEST_FOLDER = re.compile(
    r"(unit_?|.*[_-])?tests?|tests?[_-].*|_?testing|test(data|suite)|__snapshots__", re.IGNORECASE
)


def is_test(path: str) -> bool:
    *folders, name = path.split("/")
    return bool(HARNESS.search(path) or TEST_FILE.fullmatch(name)) or any(
        map(TEST_FOLDER.fullmatch, folders)
    )
