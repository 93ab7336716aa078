"""Small rows in the schemas of SWE-smith and SWE-bench, and Harbor folders, made up for tests."""

import json

from patchgym.patches import make_patch

CLEAN = b"""\
import math


class Cart:
    @staticmethod
    def total(prices):
        tax = 1
        return sum(prices) + tax

    def empty(self):
        return True


def area(radius):
    return math.pi * radius**2
"""
BUGGY = CLEAN.replace(b"+ tax", b"- tax")
FAILING = ["test_shop.py::test_total[a b]", "test_shop.py::test_total[it's]"]
PASSING = ["test_shop.py::test_area"]


def smith_row(name="1", buggy=BUGGY, **changes):
    return {
        "instance_id": f"lab__shop.0a1b2c3d.func_basic__{name}",
        "repo": "swesmith/lab__shop.0a1b2c3d",
        "patch": make_patch("shop.py", CLEAN, buggy).decode(),
        "FAIL_TO_PASS": FAILING,
        "PASS_TO_PASS": PASSING,
        "image_name": "lab/swesmith.x86_64.lab_1776_shop.0a1b2c3d",
        "problem_statement": "The total is too low.",
        **changes,
    }


def bench_row(**changes):
    return {
        "instance_id": "Lab__shop-7",
        "repo": "lab/shop",
        "base_commit": "0a" * 20,
        "patch": make_patch("shop.py", BUGGY, CLEAN).decode(),
        "test_patch": make_patch("test_shop.py", None, b"def test_total(): ...\n").decode(),
        "FAIL_TO_PASS": json.dumps(FAILING),
        "PASS_TO_PASS": json.dumps(PASSING),
        "problem_statement": "The total is too low.",
        **changes,
    }


def write_rows(path, rows):
    path.write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in rows))
    return path


HARBOR = {
    "instruction.md": "Write the greeting.\n",
    "task.toml": 'schema_version = "1.4"\n[verifier]\ntimeout_sec = 90\n',
    "environment/Dockerfile": "FROM base\nWORKDIR /srv\nWORKDIR app\n",
    "solution/solve.sh": "echo hello > greeting\n",
    "tests/test.sh": "grep -c hello greeting > /logs/verifier/reward.txt\n",
}


def write_folder(folder, files):
    """A file whose content is None is left out."""
    for name, content in files.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode())
    return folder
