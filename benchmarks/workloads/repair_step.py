"""A whole step of GRPO on real repair tasks: sample, run the project's tests, update."""

import asyncio
import json
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from types import SimpleNamespace
from typing import Any

from benchmarks import subject
from benchmarks.side import REPEATS, Bench, Result, is_enough

SOURCE, TAUGHT, TASKS, SAMPLES, NEW_TOKENS = "pypi:toolz==1.2.0", 40, 4, 8, 40


def _train(bench: Bench, tasks: str, out: str, **tables: Any) -> Any:
    from patchgym import train_recipe
    from patchgym.config.recipe import Recipe
    from patchgym.runs.folder import RunFolder

    common = {"tasks": {"path": str(bench.path(tasks))}, "agent": {"name": "editor"}}
    train_recipe(Recipe.check(common | tables, __name__), bench.path(out))
    return RunFolder(bench.path(out))


def prepare(bench: Bench) -> Result:
    """The tasks, and a short warm start on others, without which no reply would be a patch."""
    from patchgym.tasks.make import MakeSettings, make_tasks
    from patchgym.tasks.store import write_tasks
    from patchgym.tasks.workbench import open_bench

    async def make() -> None:
        kinds, limit = ("operator", "comparison", "inverted_condition"), TAUGHT + TASKS * REPEATS
        settings = MakeSettings(limit=limit, kinds=kinds, hint="line", validation=0, test=0)
        async with open_bench() as workbench:
            tasks = await make_tasks(SOURCE, workbench, settings)
            spec = await workbench.prepare(tasks[0])
        bench.path("repair.place").write_text(json.dumps([str(spec.tree), spec.env]))
        write_tasks(bench.path("taught.jsonl"), tasks[:TAUGHT])
        write_tasks(bench.path("repair.jsonl"), tasks[TAUGHT:])

    asyncio.run(make())
    warm = {"steps": 8, "batch_size": 5, "optimizer": {"learning_rate": 1e-3, "warmup_steps": 2}}
    model = subject.our_settings(bench) | {"name": bench.model}
    _train(bench, "taught.jsonl", "taught", model=model, warm_start=warm, train={"steps": 0})
    return {}


def ours(bench: Bench) -> Result:
    run = _train(
        bench,
        "repair.jsonl",
        "repair",
        model=subject.our_settings(bench) | {"name": str(bench.path("taught/model"))},
        sampling={"max_tokens": NEW_TOKENS},
        rollout={"cache_grades": False},  # or a second benchmark would find the first one's
        train={"steps": REPEATS, "batch_size": TASKS, "group_size": SAMPLES, "refills": 0},
        optimizer={"learning_rate": subject.LEARNING_RATE},
    )
    order = [group["task_id"] for step in run.events("step") for group in step["groups"]]
    bench.path("repair.order").write_text(json.dumps(order))
    times = [event["time"] for event in run.events("started") + run.events("step")]
    return {
        "seconds": [end - start for start, end in pairwise(times)],
        "steps": [row["values"] for row in run.metric_rows()],
    }


def _edit(bench: Bench, task: Any, reply: str) -> tuple[list[Any], bytes, bytes]:
    """The editor's prompt, and its file before and after this reply."""
    from patchgym.agents.editor import Editor
    from patchgym.patches import apply_patch, parse_patch

    tree, path = json.loads(bench.path("repair.place").read_text())[0], task.location.file
    clean = {path: Path(tree, path).read_bytes()}
    seen = {"before": apply_patch(parse_patch(task.bug), clean)[path]}

    async def read(path: str) -> bytes:
        return seen["before"]

    async def write(path: str, data: bytes) -> None:
        seen["after"] = data

    async def chat(messages: list[Any]) -> Any:
        seen["prompt"] = messages
        return SimpleNamespace(text=reply)

    model = SimpleNamespace(chat=chat, note_unparsed=lambda reply: None)
    asyncio.run(Editor()(task, SimpleNamespace(read=read, write=write), model))
    return seen["prompt"], seen["before"], seen["after"]


def trl(bench: Bench) -> Result:
    """Its tests run in no sandbox, on every core, and stop at the first failure."""
    from datasets import Dataset
    from peft import PeftModel
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.workloads.trl_setup import Stopwatch, common_options
    from patchgym.patches import make_patch
    from patchgym.tasks.store import TaskFile

    tasks, graded = TaskFile(bench.path("repair.jsonl")), []
    tree, variables = json.loads(bench.path("repair.place").read_text())
    pytest = [f"{variables['VIRTUAL_ENV']}/bin/python", "-m", "pytest", "-qx"]
    compiled = shutil.copytree(tree, bench.path("compiled"))
    subprocess.run(pytest, cwd=compiled, capture_output=True)  # leaves its bytecode

    def passes(completion: list[Any], task_id: str) -> float:
        task = tasks.get(task_id)
        _, before, after = _edit(bench, task, completion[0]["content"])
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copytree(compiled, Path(folder, "tree"))
            (copy / task.location.file).write_bytes(after)
            status = subprocess.run(["timeout", "10", *pytest], cwd=copy, capture_output=True)
        patch = make_patch(task.location.file, before, after).decode() if after != before else ""
        graded.append((task_id, patch, status.returncode == 0))
        return float(status.returncode == 0)

    def reward(completions: list[Any], task_id: list[str], **unused: Any) -> list[float]:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return list(pool.map(passes, completions, task_id))

    order = json.loads(bench.path("repair.order").read_text())
    rows = [{"task_id": name, "prompt": _edit(bench, tasks.get(name), "")[0]} for name in order]
    config = GRPOConfig(
        **common_options(bench),
        max_steps=REPEATS,
        num_generations=SAMPLES,
        per_device_train_batch_size=SAMPLES,
        gradient_accumulation_steps=TASKS,
        max_completion_length=NEW_TOKENS,
        shuffle_dataset=False,
    )
    base = subject.plain_model(bench, bench.model)
    GRPOTrainer(
        model=PeftModel.from_pretrained(base, bench.path("taught/model"), is_trainable=True),
        args=config,
        reward_funcs=reward,
        train_dataset=Dataset.from_list(rows),
        processing_class=subject.tokenizer(bench),
        callbacks=[watch := Stopwatch(is_enough)],
    ).train()
    return {"seconds": watch.seconds, "graded": graded}


async def _verdicts(bench: Bench, graded: list[Any]) -> list[bool]:
    from patchgym.concurrency import cores, map_bounded
    from patchgym.records import Submission
    from patchgym.tasks.store import TaskFile
    from patchgym.tasks.workbench import open_bench

    async def resolves(row: Any) -> bool:
        return (
            await workbench.grade(tasks.get(row[0]), Submission(patch=row[1].encode()))
        ).resolved

    tasks = TaskFile(bench.path("repair.jsonl"))
    async with open_bench() as workbench:
        return await map_bounded(resolves, graded, cores())


def measure(bench: Bench) -> dict[str, Any]:
    from benchmarks.compare import figures, require, run

    run(prepare, bench)
    mine, theirs = run(ours, bench), run(trl, bench)
    require(any(step.get("grad_norm") for step in mine["steps"]), "no step had a gradient")
    first = sorted(set(map(tuple, theirs["graded"][: TASKS * SAMPLES])))
    verdicts = asyncio.run(_verdicts(bench, first))
    require(verdicts == [row[2] for row in first], "our grader judges TRL's patches otherwise")
    steps = mine["steps"][: len(theirs["seconds"])]
    mine = mine | {"seconds": mine["seconds"][: len(steps)]}  # the steps differ in their tasks
    return figures(mine, {"TRL GRPOTrainer and pytest": theirs}, 0) | {
        "reward": round(fmean(step["reward"] for step in steps), 2),
        "peer_reward": round(fmean(row[2] for row in theirs["graded"]), 2),
        "phase_seconds": {
            phase: round(median(step[f"seconds_{phase}"] for step in steps), 2)
            for phase in ("rollout", "update")
        },
    }
