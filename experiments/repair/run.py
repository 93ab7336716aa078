"""Trains the bundled adapter, and scores it beside two baselines. docs/result.md has the method.

Whatever has been made is kept, so the same command resumes, and an edited recipe needs a new --out.
"""

import argparse
import logging
from pathlib import Path

import data
from commands import patchgym, sets
from lessons import Copies, join, join_lessons
from report import report

from patchgym.tasks.store import TaskFile

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The most lessons from each source.
LESSONS = {
    "examples/mbpp/*.jsonl": 3400,
    "examples/algorithmic/*.jsonl": 4200,
    "examples/general/*.jsonl": 2400,
    "examples/releases/*.jsonl": 300,
    "tasks/train/mbpp.jsonl": 320,
}
# The untrained model cannot write the agent's diffs, so it judges every edit by naturalness alone.
UNTRAINED = {
    "agent.reply_weight": 0, "agent.naturalness": 1, "agent.prior": 1, "agent.shortlist": 96,
    "agent.samples": 0, "sampling.max_tokens": 1,
}  # fmt: skip
ATTEMPTS = {"humanevalfix": 16, "planted": 4, "mined": 4}


def train(out: Path, public: Path) -> Path:
    if not ((run := out / "sft") / "model").exists():
        data.make_examples(out / "examples", public / "mbpp.jsonl")
        data.make_mbpp_tasks(out / "tasks", public / "mbpp.jsonl")
        sources = [(sorted(out.glob(pattern)), most) for pattern, most in LESSONS.items()]
        copies = Copies(TaskFile(make_tasks("humanevalfix", out, public, [])))
        join_lessons(lessons := out / "lessons.jsonl", sources, copies)
        recipe = Path(__file__).with_name("sft.toml")
        patchgym(run, "train", recipe, "--resume", *sets({"tasks.path": lessons}))
    return run


def make_tasks(test: str, out: Path, public: Path, histories: list[Path]) -> Path:
    if not (file := out / f"{test}.jsonl").exists():
        if test == "humanevalfix":
            patchgym(file, "tasks", "import", public / "humanevalpack-python.jsonl")
        elif test == "planted":
            join(file, data.plant_in_projects(out / "tasks" / test))
        else:
            join(file, data.mine(out / "tasks" / test, histories))
    return file


def score(tasks: Path, model: str | Path, out: Path, attempts: int) -> None:
    contenders = {
        "search": ["--agent", "search"],
        "trained": ["--model", model],
        "untrained": ["--model", BASE, "--recipe", model, *sets(UNTRAINED)],
    }
    for name, flags in contenders.items():
        told = f"--attempts {attempts} --hint none --show-tests --resume".split()
        patchgym(out / name, "eval", tasks, *flags, *told)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds mbpp.jsonl and humanevalpack-python.jsonl")
    parser.add_argument("--out", type=Path, default=Path("runs/repair"))
    parser.add_argument("--model", help="score this model, such as bundled, and train none")
    parser.add_argument("--test", action="append", choices=list(ATTEMPTS), help="score only these")
    parser.add_argument("--history", action="append", type=Path, help="a clone to mine fixes from")
    given = parser.parse_args()
    tests = given.test or [test for test in ATTEMPTS if test != "mined" or given.history]
    if ("mined" in tests) != bool(given.history):
        parser.error("--history and the test `mined` need each other")
    if seen := [clone for clone in given.history or () if data.is_trained_on(clone)]:
        parser.error(f"{seen[0]} is trained on, and its releases hold its fixes; name another")
    out = given.out.absolute()
    model = given.model or train(out, given.data)
    for test in tests:
        tasks = make_tasks(test, out, given.data, given.history)
        score(tasks, model, out / "scores" / test, ATTEMPTS[test])
        print(report(out / "scores" / test), flush=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main()
