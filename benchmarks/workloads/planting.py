"""`tasks make` on toolz, against the release that is named below, and with mutmut beside them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.side import Bench, Result, now

SOURCE, TASKS, RELEASE = "pypi:toolz==1.2.0", 40, "851f6fe"
KINDS = ("operator", "comparison", "inverted_condition")  # that both have
_MUTMUT = """\
[mutmut]
paths_to_mutate=toolz/dicttoolz.py
tests_dir=toolz/tests/
"""


def _make(bench: Bench, name: str, variables: dict[str, str]) -> Result:
    """The whole command, once its environment is built."""
    command = [sys.executable, "-m", "patchgym", "tasks", "make", SOURCE]
    command += [f"--kind={kind}" for kind in KINDS]
    for limit, out in ((1, f"{name}.first"), (bench.tokens(TASKS), f"{name}.jsonl")):
        began = now()
        options = [f"--limit={limit}", f"--out={bench.path(out)}"]
        subprocess.run([*command, *options], env=os.environ | variables, check=True)
    return {"seconds": [(now() - began) / limit]}


def ours(bench: Bench) -> Result:
    return _make(bench, "ours", {})


def release(bench: Bench) -> Result:
    (folder := bench.path("release")).mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder / "src"]
    subprocess.run([*pip, "libcst"], check=True)  # which only that release needs
    variables = {"PYTHONPATH": str(folder / "src"), "PATCHGYM_CACHE": str(folder / "cache")}
    return _make(bench, "release", variables)


def mutmut(bench: Bench, tree: Path) -> float:
    """Mutants a second, by its own count. It runs only the tests that reach one, in no sandbox."""
    from benchmarks.installs import python_with

    folder = shutil.copytree(tree, bench.path("mutmut"))
    (folder / "toolz/tests/test_package.py").unlink()  # it asks for the installed version
    shutil.copytree(folder, folder / "mutants")  # it would copy only the file that it mutates
    (folder / "mutants/toolz/dicttoolz.py").unlink()
    (folder / "setup.cfg").write_text(_MUTMUT)
    python = python_with("mutmut==3.3.1", "pytest==8.3.4")  # it reads a later pytest wrongly
    command = [python, "-c", "from mutmut.__main__ import cli; cli()", "run"]
    printed = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if not (rate := re.search(r"([\d.]+) mutations/second", printed.stdout)):
        from benchmarks.compare import BenchError

        raise BenchError(f"mutmut failed:\n{printed.stdout[-1500:]}{printed.stderr[-1500:]}")
    return float(rate[1])


def measure(bench: Bench) -> dict[str, Any]:
    from benchmarks.compare import figures, require, run
    from patchgym.environments.sources import clean_tree
    from patchgym.tasks.store import TaskFile

    mine, theirs = run(ours, bench), run(release, bench)
    new, old = (
        {task.bug: task.tests.fail_to_pass for task in TaskFile(bench.path(f"{name}.jsonl"))}
        for name in ("ours", "release")
    )
    common = new.keys() & old.keys()
    require(len(new) == len(old) and bool(common), "they planted other bugs")
    require(all(new[bug] == old[bug] for bug in common), "a bug fails other tests")
    return figures(mine, {f"patchgym at {RELEASE}": theirs}, 0) | {
        "same_bugs": len(common),
        "bugs_per_s": round(1 / mine["seconds"][0], 2),
        "mutmut_mutants_per_s": mutmut(bench, clean_tree(SOURCE).path),
    }
