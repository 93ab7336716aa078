"""The real Codex CLI and the real mini-swe-agent, each in a sandbox without network.

With -s, the tests print how many tokens tree packing saves.
"""

import os
from itertools import pairwise
from pathlib import Path

import pytest
from support import outside_agents
from support.chats import SMOL, chat_for, extends, scripted_episode, written
from support.endpoints import serving
from support.sample_repo import FILES, MODULE, PRICES, sample_tasks, write_files
from support.training import assert_real_update, run_cli, sandbox_recipe, train_metrics

from patchgym.chat.messages import assistant
from patchgym.records import Outcome
from patchgym.runs.folder import RunFolder
from patchgym.tasks.store import write_tasks

pytestmark = pytest.mark.full

PROGRAMS = {"codex": outside_agents.codex, "mini-swe-agent": outside_agents.mini_swe_agent}
COMMANDS = [
    "ls -R src",
    f"cat {MODULE}",
    f"sed -i 's/-= price/+= price/' {MODULE}",
    "python -c 'from shop.prices import total; print(\"total:\", total([20, 22]))'",
]


def replies(name):
    if name == "codex":
        steps = [assistant("Next.", ("exec_command", {"cmd": each})) for each in COMMANDS]
        return [*steps, assistant("The sum is repaired.")]
    commands = [*COMMANDS, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
    return [assistant("Next.", ("bash", {"command": each})) for each in commands]


def report(name, what, packed, unpacked):
    print(f"\n{name}, {what}: {packed:.0f} of {unpacked:.0f}, {1 - packed / unpacked:.0%} saved")


@pytest.mark.parametrize("template", ["qwen3", "qwen3_8"])
@pytest.mark.parametrize("name", PROGRAMS)
async def test_it_repairs_a_task_and_its_calls_are_token_exact(name, template, tmp_path):
    chat, [task, *_] = chat_for(template), await sample_tasks(tmp_path)
    script = [written(chat, each | {"reasoning_content": "Thinking."}) for each in replies(name)]
    agent = {"name": name, "program": str(PROGRAMS[name]())}
    outcome, sampler = await scripted_episode({"agent": agent}, task, chat, script)

    assert outcome.fault is None and not outcome.retried
    assert (outcome.grade.reward, outcome.episode.ended) == (1, "finished")
    calls = outcome.episode.calls
    assert [call.prompt_ids for call in calls] == [each.prompt_ids for each in sampler.requests]
    assert [call.sampled_ids for call in calls] == [each.token_ids for each in sampler.samples]
    assert len(calls) == len(script) and all(extends(*pair) for pair in pairwise(calls))
    assert all(call.sampled_ids != chat.encode(chat.decode(call.sampled_ids)) for call in calls)
    assert "total: 42" in chat.decode(calls[-1].prompt_ids)
    lengths = [sum(call.token_counts) - 1 for call in calls]
    report(name, f"one scripted episode on {template}", lengths[-1], sum(lengths))


@pytest.mark.parametrize("name", PROGRAMS)
def test_fix_runs_it_on_a_checkout(name, tmp_path):
    write_files(tmp_path, FILES | {MODULE: PRICES.replace("+= price", "-= price")})
    script = iter(replies(name))
    with serving(lambda _: next(script)) as server:
        flags = "--model", server.url, "--agent", name, "--set", f"agent.program={PROGRAMS[name]()}"
        done = run_cli("fix", tmp_path, *flags, "--attempts", 1, "--apply")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / MODULE).read_text() == PRICES


@pytest.mark.parametrize("name", PROGRAMS)
async def test_it_completes_a_training_step_with_a_real_model(name, tmp_path):
    write_tasks(tmp_path / "tasks.jsonl", (await sample_tasks(tmp_path / "repo"))[:1])
    changes = {
        "agent.name": name,
        "agent.program": str(PROGRAMS[name]()),
        "grader.name": "support.outside_agents:HeardLetters",
        "sampling.max_tokens": 16,
        "budgets.calls": 3,
        "train.steps": 1,
        "train.batch_size": 1,
        "train.group_size": 4,
        "optimizer.learning_rate": 1e-4,
    }
    recipe, run = (
        sandbox_recipe(tmp_path, SMOL, tmp_path / "tasks.jsonl", changes),
        tmp_path / "run",
    )
    support = {"PYTHONPATH": str(Path(__file__).parents[1])}
    result = run_cli("train", recipe, "--out", run, env=os.environ | support)
    assert result.returncode == 0, result.stderr

    assert_real_update(run)
    [metrics] = train_metrics(run)
    assert metrics["faults"] == 0 and metrics["logprob_gap"] < 1e-3
    for row in RunFolder(run).episodes():
        outcome = Outcome.model_validate(row["outcome"])
        assert outcome.submission.text.startswith(outcome.episode.calls[0].turn[-1]["content"])
    assert metrics["tokens"] < metrics["tokens_unpacked"] / 2
    report(name, "one training step", metrics["tokens"], metrics["tokens_unpacked"])
