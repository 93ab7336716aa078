"""Small runs under a controlled reward, which an untrained model earns some of the time."""

import json
import subprocess
import sys
from pathlib import Path

import tomli_w

from patchgym.chat.template import ChatSettings
from patchgym.overrides import apply_overrides
from patchgym.records import Grade, Sample, Submission
from patchgym.rollout.setup import load_chat
from patchgym.runs.folder import RunFolder
from patchgym.settings import Settings
from patchgym.stopping import run_to_end
from patchgym.tasks.store import write_tasks


def share_of_letters(text):
    """About a tenth for random bytes, and up to 1 for a model that has learned."""
    return sum("a" <= char.lower() <= "m" for char in text) / max(len(text), 1)


def letters(completions):
    return [share_of_letters(text) for text in completions]


async def talker(task, sandbox, model):
    """Two calls around a real command. Its answer is the last reply."""
    messages = [{"role": "user", "content": task.id}]
    first = await model.chat(messages)
    listing = await sandbox.run("echo hello")
    reply = await model.chat(
        [*messages, first.message, {"role": "user", "content": listing.output}]
    )
    return reply.text


class LetterGrader:
    """Pays for the letters of an answer, and counts them in a fresh sandbox."""

    async def stage(self, task, sandbox):
        return task

    async def freeze(self, task, sandbox, answer):
        return Submission(text=answer or "")

    async def grade(self, task, submission, fresh):
        async with fresh() as sandbox:
            echoed = await sandbox.exec(["cat"], stdin=submission.text.encode())
        return Grade(reward=share_of_letters(echoed.stdout.decode()), reason="scored")


class Puppet:
    """A sampler whose replies do not depend on the weights: one of `replies` under the first key
    that the prompt holds, by the seed. So a test can choose each task's pass rate."""

    class Settings(Settings):
        replies: dict[str, list[str]]

    def __init__(self, settings, model):
        self.replies, self.version = settings.replies, 0
        self.chat = load_chat(model, ChatSettings())

    async def sample(self, request):
        prompt = self.chat.decode(request.prompt_ids)
        replies = next((each for key, each in self.replies.items() if key in prompt), ["?"])
        whole = (*self.chat.encode(replies[request.seed % len(replies)]), self.chat.stop_ids[0])
        ids = whole[: request.max_tokens]
        return Sample(ids, (-5.0,) * len(ids), "stop" if ids == whole else "length", self.version)

    async def publish(self, weights, version):
        self.version = version

    async def start(self):
        pass

    forget = pause = close = start


def puppet(replies):
    """The changes to a recipe that make it sample from `Puppet`."""
    sampler = {"name": f"{__file__}:Puppet", "replies": replies}
    return {"sampler": sampler, "train.max_logprob_gap": 100, "sampling.max_tokens": 64}


def repair_recipe(folder, model, replies, changes=None):
    """The editor on the sample tasks, graded by their tests, with the model's part scripted."""
    from support.sample_repo import sample_tasks  # not when this file is loaded as a plugin

    write_tasks(folder / "tasks.jsonl", run_to_end(sample_tasks(folder / "shop")))
    table = {"tasks.path": str(folder / "tasks.jsonl"), "agent.name": "editor", "train.steps": 1}
    return _write(folder, model, table | puppet(replies) | (changes or {}))


def prompt_recipe(folder, model, changes=None):
    """Writes a GRPO recipe on eight prompts, and returns its path. `changes` has dotted keys."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [json.dumps({"prompt": f"Say something about {number}."}) for number in range(8)]
    (folder / "prompts.jsonl").write_text("\n".join(rows))
    table = {
        "data.path": str(folder / "prompts.jsonl"),
        "rewards": [{"name": f"{__file__}:letters"}],
    }
    return _write(folder, model, table | (changes or {}))


def sandbox_recipe(folder, model, tasks_path, changes=None):
    """The same on any tasks file, with `talker` and `LetterGrader` in real sandboxes."""
    table = {
        "tasks.path": str(tasks_path),
        "agent.name": f"{__file__}:talker",
        "grader.name": f"{__file__}:LetterGrader",
    }
    return _write(folder, model, table | (changes or {}))


def _write(folder, model, table):
    defaults = {
        "deterministic": True,
        "model.name": str(model),
        "model.dtype": "float32",
        "model.threads": 1,
        "sampling.max_tokens": 8,
        "train.steps": 3,
        "train.batch_size": 2,
        "train.group_size": 4,
        "train.max_logprob_gap": 1e-3,
        "optimizer.learning_rate": 1e-2,
        "rollout.backoff_s": 0.01,
    }
    path = Path(folder) / "recipe.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(tomli_w.dumps(apply_overrides({}, defaults | table)))
    return path


def command(*arguments):
    return [sys.executable, "-m", "patchgym", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def train_metrics(run):
    return [row["values"] for row in RunFolder(run).metric_rows() if row["phase"] == "train"]


def assert_real_update(run):
    """A step counts only with non-zero advantages and changed weights."""
    steps = RunFolder(run).events("step")
    assert any(any(group["advantages"]) for step in steps for group in step["groups"])
    assert steps[-1]["policy_digest"] != steps[0]["policy_digest_before"]


def train_quietly(recipe, out):
    """The body of a process that a test will signal."""
    from patchgym import load_recipe, train_recipe

    try:
        train_recipe(load_recipe(recipe), out, resume=True)
    except KeyboardInterrupt:
        sys.exit(130)
