"""The experiment's tasks and examples. Each source has a file of its own, so a stop loses one."""

import ast
import json
import re
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commands import patchgym, sets

from patchgym.concurrency import cores

PROJECTS = tomllib.loads(Path(__file__).with_name("projects.toml").read_text())
# Kinds whose fix follows from the function alone, and so can be learned without a test.
SMALL_KINDS = (
    "operator,comparison,constant,inverted_condition,swapped_operands,wrong_variable,"
    "wrong_argument,wrong_call,wrong_index,wrong_bound,missing_term,extra_term,extra_call"
)
# The rest of the kinds that are not mutation testing's classic ones.
NEW_KINDS = (
    "wrong_variable,wrong_argument,wrong_attribute,wrong_string,wrong_call,wrong_exception,"
    "wrong_index,wrong_bound,wrong_condition,swapped_arguments,swapped_branches,missing_argument,"
    "missing_term,extra_term,missing_guard,extra_guard,missing_call,extra_call,"
    "misplaced_statement,several_places"
)
# MBPP's rows by their use, and the flags that plant tested bugs in them.
_MBPP = {
    "held_out": (slice(0, 110), "--bugs 3 --validation 0 --test 1"),
    "sft": (slice(110, 270), "--bugs 3"),
    "rl": (slice(270, 400), "--bugs 2"),
}
HELD_OUT_PROGRAMS = _MBPP["held_out"][0].stop
_ALL_TEST = {"validation": 0, "test": 1}


def make_examples(out: Path, mbpp: Path, only: str = "") -> None:
    """Bugs that no test has run: planted ones, and what changed between releases."""
    jobs: dict[str, list[object]] = {}

    def plant(name: str, source: object, limit: int, per_function: int) -> None:
        rules = {"max_function_lines": 16, "validation": 0, "test": 0}
        for kinds, share in (("small", 1), ("any", 3)):
            own = sets(rules | {"per_function": -(-per_function // share)})
            own += ["--kind", SMALL_KINDS] * (kinds == "small")
            jobs[f"{name}.{kinds}"] = [source, "--limit", limit // share, *own]

    plant("mbpp/programs", _programs(out / "mbpp", mbpp), 9000, 7)
    for group, limit, per_function in (("algorithmic", 600, 4), ("general", 120, 1)):
        for pin in PROJECTS[group]:
            plant(f"{group}/{pin}", f"pypi:{pin}", limit, per_function)
    rules = {"releases": 6, "max_changed_lines": 3, "max_function_lines": 20}
    for pin in PROJECTS["releases"]:
        own = sets(rules | {"validation": 0.15, "test": 0})
        jobs[f"releases/{pin}"] = [f"pypi:{pin}", "--from", "releases", *own]

    def make(name: str) -> None:
        if not (file := out / f"{name}.jsonl").exists():
            patchgym(file, "tasks", "examples", *jobs[name])

    names = [name for name in jobs if name.startswith(only)]
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(make, sorted(names, key=lambda name: name.endswith(".any"))))


def make_mbpp_tasks(out: Path, mbpp: Path, use: str) -> Path:
    """Bugs that tests catch."""
    rows, flags = _MBPP[use]
    out.mkdir(parents=True, exist_ok=True)
    lines = mbpp.read_text().splitlines(keepends=True)[rows]
    (source := out / f"mbpp.{use}.rows.json").write_text("".join(lines))
    return _once(out / f"mbpp.{use}.jsonl", "tasks", "import", source, *flags.split())


def plant_in_projects(out: Path) -> list[Path]:
    rules = {"tests": "related", "max_function_lines": 20, "per_function": 1} | _ALL_TEST
    flags = ["--limit", 16, "--kind", NEW_KINDS, *sets(rules)]
    return [
        _once(out / f"{pin}.jsonl", "tasks", "make", f"pypi:{pin}", *flags)
        for pin in PROJECTS["test"]
    ]


def is_trained_on(clone: Path) -> bool:
    """By the folder's name, and by those in the files that describe the package."""
    files = (clone / name for name in ("pyproject.toml", "setup.cfg", "setup.py"))
    text = "\n".join(file.read_text(errors="replace") for file in files if file.is_file())
    names = [clone.resolve().name, *re.findall(r"\bname *= *[\"']?([\w.-]+)", text)]
    pins = (pin for group in ("algorithmic", "general", "releases") for pin in PROJECTS[group])
    return not {_bare(pin.partition("==")[0]) for pin in pins}.isdisjoint(map(_bare, names))


def _bare(name: str) -> str:
    return re.sub(r"^python|[-_.]", "", name.lower())


def mine(out: Path, histories: list[Path]) -> list[Path]:
    flags = ["--limit", 20, *sets({"features": False} | _ALL_TEST)]
    return [
        _once(out / f"{clone.resolve().name}.jsonl", "tasks", "mine", clone, *flags)
        for clone in histories
    ]


def _once(file: Path, *arguments: object) -> Path:
    if not file.exists() or Path(f"{file}.progress").exists():
        patchgym(file, *arguments, "--resume")
    return file


def training_programs(mbpp: Path) -> dict[int, str]:
    """By their ids, and in one style."""
    rows = map(json.loads, mbpp.read_text().splitlines()[HELD_OUT_PROGRAMS:])
    return {row["task_id"]: ast.unparse(ast.parse(row["code"])) for row in rows}


def _programs(out: Path, mbpp: Path) -> Path:
    (tree := out / "programs").mkdir(parents=True, exist_ok=True)
    for number, code in training_programs(mbpp).items():
        (tree / f"program_{number}.py").write_text(f"{code}\n")
    return tree
