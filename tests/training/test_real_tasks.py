"""A training step of the tool agent on real SWE-smith rows, under the real grader.

An untrained model repairs nothing, so its replies are played. Their log-probs are its own.
"""

import asyncio
import json
from pathlib import Path

import pytest
import torch
from support.training import assert_real_update, sandbox_recipe, train_metrics

from patchgym import load_recipe, settings, train_recipe
from patchgym.agents.tool import ToolAgent
from patchgym.chat.history import training_calls
from patchgym.chat.messages import assistant, user
from patchgym.chat.template import Chat
from patchgym.models.loading import load_text_model, load_tokenizer
from patchgym.records import Sample
from patchgym.runs.folder import RunFolder
from patchgym.tasks.importing.pipeline import ImportSettings, import_dataset
from patchgym.tasks.store import TaskFile
from patchgym.tasks.workbench import open_bench

ROWS = ("*func_basic__4xiov6zb", "*func_basic__jhtkm0b5")
SUBMIT = assistant("", ("submit", {}))


class Player:
    """Plays a task's right replies in a group's first episode, and wrong ones in the others."""

    class Settings(settings.Settings):
        plays: Path

    def __init__(self, settings, model):
        self.plays = json.loads(settings.plays.read_text())
        self.model, self.chat = load_text_model(model), Chat(load_tokenizer(model))
        self.version = 0

    async def sample(self, request):
        prompt = self.chat.decode(request.prompt_ids)
        play = next((play for play in self.plays if play["brief"] in prompt), None)
        reply = SUBMIT
        if play:
            replies = play["right" if request.episode.endswith(".0") else "wrong"]
            reply = replies[prompt.count("<|im_start|>assistant") - 1]
        [call] = training_calls(self.chat, [user("?"), reply])
        ids = call.sampled_ids[: request.max_tokens]
        logits = self.model(torch.tensor([request.prompt_ids + ids])).logits[0, -len(ids) - 1 : -1]
        logprobs = logits.log_softmax(-1)[range(len(ids)), ids]
        return Sample(ids, tuple(logprobs.tolist()), "stop", self.version)

    async def publish(self, weights, version):
        for bucket in weights.buckets(2**20):
            for name, tensor in bucket.items():
                self.model.get_parameter(name).copy_(tensor)
        self.version = version

    async def start(self):
        pass

    forget = pause = close = start


async def plays_of(dataset, out):
    await import_dataset(str(dataset), out, ImportSettings(ids=ROWS, source="pypi:schema==0.7.8"))
    plays = []
    async with open_bench() as bench:
        for task in TaskFile(out):
            async with bench.staged(task) as (staged, sandbox):
                right = await ToolAgent().demonstrate(staged, sandbox)
            edit = right[1]["tool_calls"][0]["function"]["arguments"]
            idle = assistant("", ("edit", edit | {"new": "# to do\n" + edit["old"]}))
            plays.append({"brief": task.brief, "right": right, "wrong": [right[0], idle, SUBMIT]})
    return plays


@pytest.mark.full
def test_the_tool_agent_trains_on_real_rows(shared_data, model, tmp_path):
    tasks, plays, run = tmp_path / "tasks.jsonl", tmp_path / "plays.json", tmp_path / "run"
    dataset = shared_data / "swesmith-shard.parquet"
    plays.write_text(json.dumps(asyncio.run(plays_of(dataset, tasks))))
    changes = {
        "agent.name": "tool",
        "agent.output_chars": 300,
        "grader.name": "tests",
        "sampler.name": f"{__file__}:Player",
        "sampler.plays": str(plays),
        "sampling.max_tokens": 2048,
        "train.steps": 1,
        "train.group_size": 2,
    }
    train_recipe(load_recipe(sandbox_recipe(tmp_path, model, tasks, changes)), run)

    [step] = RunFolder(run).events("step")
    assert {group["task_id"] for group in step["groups"]} == {task.id for task in TaskFile(tasks)}
    for group in step["groups"]:
        assert group["rewards"] == [1, 0]
        assert group["advantages"][0] > 0 > group["advantages"][1]
    assert_real_update(run)
    [metrics] = train_metrics(run)
    assert metrics["logprob_gap"] < 1e-4
    played = [row for row in RunFolder(run).episodes() if row["phase"] == "train"]
    assert [len(row["outcome"]["episode"]["calls"]) for row in played] == [3] * 4
