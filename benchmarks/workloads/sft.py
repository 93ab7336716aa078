"""Epochs of SFT on chats of mixed length, through each library's real trainer."""

import json
import random
from itertools import islice, pairwise
from statistics import median
from typing import Any

from benchmarks import subject
from benchmarks.side import REPEATS, Bench, Result

CHATS, BATCH_SIZE, MEDIAN_TURN_TOKENS, SIGMA = 24, 8, 50, 0.9
LEARNING_RATE = 1e-3  # the losses must fall far, or they would be equal without any update
_STEPS = CHATS // BATCH_SIZE


def chats(bench: Bench) -> list[dict[str, Any]]:
    tokenizer, code = subject.tokenizer(bench), iter(subject.code_ids(bench))
    lengths = random.Random(0)

    def turn(role: str) -> list[dict[str, str]]:
        count = bench.tokens(round(MEDIAN_TURN_TOKENS * lengths.lognormvariate(0, SIGMA)))
        return [{"role": role, "content": f"`{tokenizer.decode(list(islice(code, count)))}`"}]

    return [{"prompt": turn("user"), "completion": turn("assistant")} for _ in range(CHATS)]


def _by_epoch(steps: list[float]) -> list[float]:
    return [sum(steps[start : start + _STEPS]) for start in range(0, len(steps), _STEPS)]


def ours(bench: Bench) -> Result:
    """Also writes out the tokens in the order in which it trained on them, for the peer."""
    from patchgym import train_recipe
    from patchgym.chat.template import Chat
    from patchgym.config.recipe import Recipe
    from patchgym.runs.folder import RunFolder
    from patchgym.tasks.store import TaskFile
    from patchgym.training.batches import example_of

    table = {
        "algorithm": "sft",
        "model": subject.our_settings(bench),
        "data": {"path": "chats", "rows": chats(bench)},
        "train": {"epochs": REPEATS, "batch_size": BATCH_SIZE},
        "optimizer": {"learning_rate": LEARNING_RATE, "max_grad_norm": subject.NO_CLIPPING},
    }
    train_recipe(Recipe.check(table, __name__), bench.path("sft"))
    run, chat = RunFolder(bench.path("sft")), Chat(subject.tokenizer(bench))
    tasks = {task.id: task for task in TaskFile(run.path / "tasks.jsonl")}
    rows = []
    for name in (name for step in run.events("step") for name in step["task_ids"]):
        [row] = example_of(tasks[name], "completions", chat, 2048)
        mask = [int(place in row.positions) for place in range(len(row.tokens))]
        rows.append({"input_ids": list(row.tokens), "completion_mask": mask})
    bench.path("sft.rows").write_text(json.dumps(rows))
    times = [event["time"] for event in run.events("started") + run.events("step")]
    steps = [row["values"] for row in run.metric_rows()]
    return {
        "seconds": _by_epoch([end - start for start, end in pairwise(times)]),
        "losses": [step["loss"] for step in steps],
        "tokens": sum(step["tokens"] for step in steps) // REPEATS,
        "logits": sum(sum(row["completion_mask"]) for row in rows) // REPEATS,
    }


def trl(bench: Bench) -> Result:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from benchmarks.workloads.trl_setup import Stopwatch, common_options

    at_once = 1 if bench.device == "cpu" else BATCH_SIZE  # padding would only slow a CPU
    config = SFTConfig(
        **common_options(bench) | {"learning_rate": LEARNING_RATE},
        num_train_epochs=1,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=BATCH_SIZE // at_once,
        train_sampling_strategy="sequential",
        completion_only_loss=True,
        max_length=2048,
    )
    trainer = SFTTrainer(
        model=subject.peft_model(bench),
        args=config,
        train_dataset=Dataset.from_list(json.loads(bench.path("sft.rows").read_text())),
        processing_class=subject.tokenizer(bench),
        callbacks=[watch := Stopwatch()],
    )
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    return {"seconds": _by_epoch(watch.seconds), "losses": losses}


def measure(bench: Bench) -> dict[str, Any]:
    from benchmarks.compare import figures, require, require_close, run
    from benchmarks.peak import share_of_peak

    mine, theirs = run(ours, bench), run(trl, bench)
    pairs = zip(mine["losses"], theirs["losses"], strict=True)
    checked = require_close(max(abs(a / b - 1) for a, b in pairs), bench, "the steps' losses")
    first, *_, last = _by_epoch(mine["losses"])
    require(first / last - 1 > 2 * checked, f"the loss went only from {first} to {last}")
    share = share_of_peak(bench, median(mine["seconds"]), mine["tokens"], mine["logits"], passes=2)
    return figures(mine, {"TRL SFTTrainer": theirs}, checked) | {"share_of_peak": {"update": share}}
