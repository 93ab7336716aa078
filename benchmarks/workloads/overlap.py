"""The asynchronous loop against the synchronous one, where tool calls have a long tail.

Both sides train the same tiny model on the same groups, in real sandboxes, with the same tool
latencies and the same number of episodes at once. The recipes differ only in `train.max_staleness`.
"""

import json
import math
import random
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.compare import BenchError
from patchgym import Model, Sandbox, Task, train_recipe
from patchgym.config.recipe import Recipe
from patchgym.evaluation.gate import gate_run
from patchgym.protocols import FreshSandbox
from patchgym.records import Grade, Submission
from patchgym.runs.folder import RunFolder
from patchgym.tasks.store import write_tasks
from tests.support.tiny_models import tiny_model

STEPS, BATCH_SIZE, GROUP_SIZE = 12, 2, 8
MAX_STALENESS = 2
TOOL_CALLS, MEDIAN_S, SIGMA = 2, 0.3, 1.0
_REWARD_STEPS = 3  # at each end of a run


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


def _train(folder: Path, max_staleness: int) -> dict[str, Any]:
    table = {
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
    out = folder / f"staleness-{max_staleness}"
    train_recipe(Recipe.check(table, __file__), out)
    if failed := [check for check in gate_run(out) if not check.passed]:
        raise BenchError(f"at max_staleness {max_staleness} the run fails its gate: {failed[0]}")
    run = RunFolder(out)
    rows = [row["values"] for row in run.metric_rows()]
    began = run.events("started")[0]["time"]
    return {
        "seconds": run.events("finished")[0]["time"] - began,
        "step_ends": [step["time"] - began for step in run.events("step")],
        "rewards": [row["reward"] for row in rows],
        "staleness": fmean(row.get("staleness", 0) for row in rows),
        "groups": [
            (group["task_id"], sum(reward is not None for reward in group["rewards"]))
            for step in run.events("step")
            for group in step["groups"]
        ],
    }


def measure() -> dict[str, Any]:
    """Seconds run from a loaded model to the saved one. Rewards are of the first and last steps."""
    with tempfile.TemporaryDirectory(prefix="patchgym-overlap-") as scratch:
        folder = Path(scratch)
        tiny_model(folder / "model")
        tasks = [Task(id=f"task-{number}") for number in range(STEPS * BATCH_SIZE)]
        write_tasks(folder / "tasks.jsonl", tasks)
        ours = _train(folder, MAX_STALENESS)  # first, so that it pays for any warming up
        peer = _train(folder, 0)
    if ours["groups"] != peer["groups"]:
        raise BenchError("the two loops did not train on the same groups; look for faults above")
    peer_steps = max(1, sum(end <= ours["seconds"] for end in peer["step_ends"]))
    figures = {
        "speedup": peer["seconds"] / ours["seconds"],
        "seconds": ours["seconds"],
        "peer_seconds": peer["seconds"],
        "reward_before": fmean(ours["rewards"][:_REWARD_STEPS]),
        "reward_after": fmean(ours["rewards"][-_REWARD_STEPS:]),
        "peer_reward_before": fmean(peer["rewards"][:_REWARD_STEPS]),
        "peer_reward_after": fmean(peer["rewards"][-_REWARD_STEPS:]),
        # A stale step teaches less, so the speed-up alone would flatter us.
        "peer_reward_in_our_seconds": fmean(peer["rewards"][:peer_steps][-_REWARD_STEPS:]),
        "mean_staleness": ours["staleness"],
    }
    return {name: round(value, 3) for name, value in figures.items()} | {
        "peer": "synchronous loop",
        "groups": len(ours["groups"]),
        "max_staleness": MAX_STALENESS,
        "tool_latency": f"log-normal, median {MEDIAN_S} s, sigma {SIGMA}",
    }


if __name__ == "__main__":
    print(json.dumps(measure()))
