"""Trains the bundled adapter, scores it beside two baselines, and tries RL. See docs/result.md.

Whatever has been made is kept, so the same command resumes, and an edited recipe needs a new --out.
"""

import argparse
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

import data
from commands import patchgym, sets
from lessons import Copies, Source, join, join_lessons, program_of, quick, unlike
from report import report
from rl_or_sft import Comparison
from tool_agent import train_tool_agent

from patchgym.tasks.store import TaskFile

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The most lessons from each source.
LESSONS = {
    "examples/mbpp/*.jsonl": 3400,
    "examples/algorithmic/*.jsonl": 4200,
    "examples/general/*.jsonl": 2400,
    "examples/releases/*.jsonl": 300,
    "tasks/mbpp.sft.jsonl": 320,
}
# The untrained model cannot write the agent's diffs, so it judges every edit by naturalness alone.
UNTRAINED = {
    "agent.reply_weight": 0, "agent.naturalness": 1, "agent.prior": 1, "agent.shortlist": 96,
    "agent.samples": 0, "sampling.max_tokens": 1,
}  # fmt: skip
ATTEMPTS = {"humanevalfix": 16, "planted": 4, "mined": 4}
STAGES = (*ATTEMPTS, "rl", "tool")
MBPP, HUMANEVAL, SWE_SMITH = "mbpp.jsonl", "humanevalpack-python.jsonl", "swesmith-shard.parquet"
NEEDS = {"humanevalfix": [HUMANEVAL], "rl": [MBPP, HUMANEVAL], "tool": [SWE_SMITH]}


def train(out: Path, public: Path) -> Path:
    if not ((run := out / "sft") / "model").exists():
        data.make_examples(out / "examples", public / MBPP)
        data.make_mbpp_tasks(out / "tasks", public / MBPP, "sft")
        sources = [Source(sorted(out.glob(pattern)), most) for pattern, most in LESSONS.items()]
        join_lessons(lessons := out / "lessons.jsonl", sources, copies_of(out, public))
        recipe = Path(__file__).with_name("sft.toml")
        patchgym(run, "train", recipe, "--resume", *sets({"tasks.path": lessons}))
    return run


def copies_of(out: Path, public: Path) -> Copies:
    return Copies(map(program_of, TaskFile(make_tasks("humanevalfix", out, public, []))))


def comparison(out: Path, public: Path, model: str | Path) -> Comparison:
    """On small bugs in MBPP's programs. With all kinds, nearly every group fails whole."""
    mbpp, copies, own = public / MBPP, copies_of(out, public), out / "rl"
    held_out, tested = (data.make_mbpp_tasks(out / "tasks", mbpp, at) for at in ("held_out", "rl"))
    data.make_examples(out / "examples", mbpp, only="mbpp")
    pattern = "examples/mbpp/*.jsonl"
    unseen = Source(sorted(out.glob(pattern)), 4000, skipped=LESSONS[pattern])
    own.mkdir(exist_ok=True)
    small = quick(data.SMALL_KINDS.split(","))
    files = [own / f"{name}.jsonl" for name in ("tested", "lessons", "held_out")]
    join_lessons(files[0], [Source([tested], 400)], copies, small)
    join_lessons(files[1], [Source([tested], 400), unseen], copies, small)
    trained_on = Copies(data.training_programs(mbpp).values())  # MBPP repeats itself
    join(files[2], [held_out], unlike(trained_on, small))
    return Comparison(own, model, *files)


def make_tasks(test: str, out: Path, public: Path, histories: list[Path]) -> Path:
    file = out / f"{test}.jsonl"
    if test == "mined":
        join(file, parts := data.mine(out / "tasks" / test, histories))
        if {task.id for part in parts for task in TaskFile(part)} != {t.id for t in TaskFile(file)}:
            sys.exit(f"{file} holds other fixes; give the same --history, or another --out")
    elif not file.exists():
        if test == "humanevalfix":
            patchgym(file, "tasks", "import", public / HUMANEVAL)
        else:
            join(file, data.plant_in_projects(out / "tasks" / test))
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


def objections(given: argparse.Namespace, stages: list[str]) -> Iterator[str]:
    """All are found at the start, and not hours into the run."""
    needed = [name for stage in stages for name in NEEDS.get(stage, ())]
    if not given.model and set(stages) != {"tool"}:
        needed += [MBPP, HUMANEVAL]
    for name in dict.fromkeys(needed):
        if not (given.data / name).is_file():
            yield f"there is no {given.data / name}; docs/result.md says where it is from"
    if given.model and given.model != "bundled" and not Path(given.model).is_dir():
        yield f"--model {given.model} is no folder; name a run, an export or `bundled`"
    if ("mined" in stages) != bool(given.history):
        yield "--history and the stage `mined` need each other"
    for clone in given.history or ():
        if not (clone / ".git").exists():
            yield f"--history {clone} is no git clone; name the root of one"
        elif data.is_trained_on(clone):
            yield f"{clone} is trained on, and its releases hold its fixes; name another"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public datasets")
    parser.add_argument("--out", type=Path, help="runs/repair, or with --model runs/scores")
    parser.add_argument("--model", help="score this model, such as bundled, and train none")
    parser.add_argument("--only", action="append", choices=STAGES, help="run only these stages")
    parser.add_argument("--history", action="append", type=Path, help="a clone to mine fixes from")
    given = parser.parse_args()
    stages = given.only or [stage for stage in STAGES if stage != "mined" or given.history]
    if found := list(objections(given, stages)):
        parser.error("\n".join(found))
    out = (given.out or Path("runs", "scores" if given.model else "repair")).absolute()
    for stage in stages:
        if stage == "tool":
            print(train_tool_agent(out / stage, given.data / SWE_SMITH), flush=True)
            continue
        model = given.model or train(out, given.data)
        if stage == "rl":
            print(comparison(out, given.data, model).run(), flush=True)
            continue
        tasks = make_tasks(stage, out, given.data, given.history)
        score(tasks, model, out / "scores" / stage, ATTEMPTS[stage])
        print(report(out / "scores" / stage), flush=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main()
