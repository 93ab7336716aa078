"""The asynchronous loop against the synchronous one, where tool calls have a long tail.

Both sides train the same tiny model on the same groups, in real sandboxes, with the same tool
latencies and the same number of episodes at once. The recipes differ only in `train.max_staleness`.
"""

import math
import random
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.compare import BenchError, require
from benchmarks.side import Bench
from patchgym import Model, Sandbox, Task, train_recipe
from patchgym.config.recipe import Recipe
from patchgym.evaluation.gate import gate_run
from patchgym.protocols import FreshSandbox
from patchgym.records import Grade, Submission
from patchgym.runs.folder import RunFolder
from patchgym.tasks.store import write_tasks
from tests.support.tiny_models import tiny_model

STEPS, BATCH_SIZE, GROUP_SIZE = 24, 2, 8
GOAL, SEEDS = 0.8, 3
MAX_STALENESS = 2
TOOL_CALLS, MEDIAN_S, SIGMA = 2, 0.3, 1.0
_REWARD_STEPS = 3  # whose mean must reach the goal


class SlowTools:
    """Alternates between the model and a command that takes a log-normal time."""

    def __init__(self) -> None:
        self._played: Counter[str] = Counter()

    async def __call__(self, task: Task, sandbox: Sandbox, model: Model) -> str:
        messages = [{"role": "user", "content": task.id}]
        replies = [await model.chat(messages)]
        self._played[task.id] += 1  # only now, as preflight ends an agent at its first call
        latency = random.Random(f"{task.id}/{self._played[task.id]}")
        for _ in range(TOOL_CALLS):
            seconds = latency.lognormvariate(math.log(MEDIAN_S), SIGMA)
            result = await sandbox.run(f"sleep {seconds:.3f}; echo ok")
            messages += [replies[-1].message, {"role": "user", "content": result.output}]
            replies.append(await model.chat(messages))
        return "".join(reply.text for reply in replies)


class Letters:
    """A controlled reward: the share of English letters in the replies, a fifth by chance."""

    async def stage(self, task: Task, sandbox: Sandbox) -> Task:
        return task

    async def freeze(self, task: Task, sandbox: Sandbox, answer: str | None) -> Submission:
        return Submission(text=answer or "")

    async def grade(self, task: Task, submission: Submission, fresh: FreshSandbox) -> Grade:
        text = submission.text or " "
        return Grade(reward=fmean(c.isascii() and c.isalpha() for c in text), reason="scored")


def _train(folder: Path, max_staleness: int, seed: int) -> dict[str, Any]:
    table = {
        "seed": seed,
        "model": {
            "name": str(folder / "model"),
            "device": "cpu",
            "dtype": "float32",
            "threads": 1,
            "lora": {"enabled": False},
        },
        "tasks": {"path": str(folder / "tasks.jsonl")},
        "agent": {"name": f"{__file__}:SlowTools"},
        "grader": {"name": f"{__file__}:Letters"},
        "sampling": {"max_tokens": 2},
        # A whole batch at once is all that the synchronous loop can use, and neither gets more.
        "rollout": {"concurrency": BATCH_SIZE * GROUP_SIZE},
        "train": {
            "steps": STEPS,
            "batch_size": BATCH_SIZE,
            "group_size": GROUP_SIZE,
            "max_staleness": max_staleness,
        },
        "optimizer": {"learning_rate": 2e-2},
        "logging": {"tensorboard": False},
    }
    out = folder / f"staleness-{max_staleness}-seed-{seed}"
    train_recipe(Recipe.check(table, __file__), out)
    if failed := [check for check in gate_run(out) if not check.passed]:
        raise BenchError(f"at max_staleness {max_staleness} the run fails its gate: {failed[0]}")
    run = RunFolder(out)
    rows = [row["values"] for row in run.metric_rows()]
    rewards, steps = [row["reward"] for row in rows], run.events("step")
    lasts = range(_REWARD_STEPS, STEPS + 1)
    reached = next((n for n in lasts if fmean(rewards[n - _REWARD_STEPS : n]) >= GOAL), None)
    if reached is None:
        raise BenchError(
            f"at max_staleness {max_staleness} the reward stays below {GOAL}: {rewards}"
        )
    began = run.events("started")[0]["time"]
    return {
        "seconds": steps[reached - 1]["time"] - began,
        "steps": reached,
        "seconds_a_step": (steps[-1]["time"] - began) / STEPS,
        "tasks": [group["task_id"] for step in steps for group in step["groups"]],
    }


def measure(bench: Bench) -> dict[str, Any]:
    """The time from a loaded model until the reward reaches the goal, as a mean over the seeds."""
    folder = bench.path("overlap")
    tiny_model(folder / "model")
    tasks = [Task(id=f"task-{number}") for number in range(STEPS * BATCH_SIZE)]
    write_tasks(folder / "tasks.jsonl", tasks)
    # Ours first, so that it pays for any warming up.
    ours, peer = ([_train(folder, n, seed) for seed in range(SEEDS)] for n in (MAX_STALENESS, 0))
    require([r["tasks"] for r in ours] == [r["tasks"] for r in peer], "they drew other tasks")
    sides = {
        name: {key: [round(run[key], 2) for run in runs] for key in runs[0] if key != "tasks"}
        for name, runs in (("patchgym", ours), ("synchronous loop", peer))
    }
    speedup = fmean(run["seconds"] for run in peer) / fmean(run["seconds"] for run in ours)
    return {"speedup": round(speedup, 2), "peer": "synchronous loop", "goal": GOAL, "sides": sides}
