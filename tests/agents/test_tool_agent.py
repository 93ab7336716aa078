"""The tool agent and the example agent, in real sandboxes."""

from itertools import pairwise
from pathlib import Path

import pytest
from support.chats import chat_for, extends, scripted_episode, scripted_model, written
from support.sample_repo import MODULE, PRICES, sample_tasks

from patchgym.agents.demonstration import demonstration
from patchgym.agents.model import Budgets
from patchgym.agents.tool import ToolAgent
from patchgym.chat.messages import assistant
from patchgym.errors import BudgetSpent, InputError
from patchgym.patches import make_patch
from patchgym.records import SandboxSpec, Task
from patchgym.rollout.runner import answer_once
from patchgym.sandbox.pool import Sandboxes

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_agent.py"
TASK = Task(id="t", statement="Repair it.")
REPAIR = ("edit", {"path": MODULE, "old": "amount -= price", "new": "amount += price"})
SUBMIT = ("submit", {})


@pytest.fixture
async def sandbox():
    async with Sandboxes() as sandboxes, sandboxes.lease(SandboxSpec()) as leased:
        yield leased


@pytest.fixture
async def task(tmp_path):
    return (await sample_tasks(tmp_path))[0]


def script(chat, *steps):
    return [step if isinstance(step, str) else written(chat, assistant("", step)) for step in steps]


async def results(sandbox, *steps):
    """What the model is told after each step."""
    chat = chat_for("qwen3_5_nothink")
    model, _ = scripted_model(chat, script(chat, *steps, SUBMIT))
    await ToolAgent()(TASK, sandbox, model)
    assert len(model.calls) == len(steps) + 1
    return [call.turn[0]["content"] for call in model.calls[1:]]


@pytest.mark.parametrize("template", ["smollm2", "qwen3_8"])
async def test_a_repair_is_graded_and_a_malformed_call_stays_a_trained_call(task, template):
    chat = chat_for(template)
    [view] = script(chat, ("view", {"path": MODULE}))
    steps = script(chat, view.removesuffix("</tool_call>"), view, REPAIR, SUBMIT)
    outcome, sampler = await scripted_episode({}, task, chat, steps)
    calls = outcome.episode.calls
    assert (outcome.grade.reward, outcome.episode.ended) == (1, "finished")
    assert [call.sampled_ids for call in calls] == [each.token_ids for each in sampler.samples]
    assert len(calls) == 4 and all(extends(*pair) for pair in pairwise(calls))
    assert "</tool_call> is missing" in calls[1].turn[0]["content"]
    assert "7\t        amount -= price" in calls[2].turn[0]["content"]


async def test_running_out_of_budget_is_still_graded(task):
    steps = script(chat_for(), REPAIR)
    outcome, _ = await scripted_episode({"budgets": {"calls": 1}}, task, chat_for(), steps)
    assert (outcome.grade.reward, outcome.episode.ended) == (1, "calls")


async def test_the_example_agent_earns_its_own_reward(task):
    plugins = {"agent": {"name": f"{EXAMPLE}:bash_agent"}}
    plugins["grader"] = {"name": f"{EXAMPLE}:SmallRepairs"}
    steps = [f"```bash\nsed -i 's/-= price/+= price/' {MODULE}\n```", "DONE"]
    outcome, _ = await scripted_episode(plugins, task, chat_for(), steps)
    assert outcome.grade.resolved and outcome.grade.reward == 0.98
    assert len(EXAMPLE.read_text().splitlines()) < 40


async def test_mistakes_come_back_as_feedback(sandbox):
    await sandbox.write("a.py", b"x\nx\n")
    cases = {
        "Call a tool": "Just talk.",
        "did you mean 'shell'?": ("shel", {}),
        "command: missing": ("shell", {}),
        "did you mean 'path'?": ("view", {"paths": "a.py"}),
        "start: Input should be a valid integer": ("view", {"path": "a.py", "start": "top"}),
        "NUL": ("shell", {"command": "a\0b"}),
        "No such file": ("view", {"path": "missing"}),
        "Is a directory": ("view", {"path": "."}),
        "more than once": ("edit", {"path": "a.py", "old": "x", "new": "y"}),
        "not in the file": ("edit", {"path": "a.py", "old": "z", "new": "y"}),
        "the file exists": ("edit", {"path": "a.py", "old": "", "new": "y"}),
        "Error": ("edit", {"path": "/usr/new.py", "old": "", "new": "y"}),
    }
    for expected, told in zip(cases, await results(sandbox, *cases.values()), strict=True):
        assert expected in told
    assert await sandbox.read("a.py") == b"x\nx\n"


async def test_the_shell_keeps_its_state_and_its_output_is_cut(sandbox):
    commands = ["cd /tmp; false", "pwd", "seq 100000"]
    told = await results(sandbox, *(("shell", {"command": each}) for each in commands))
    assert told[:2] == ["[exit status 1]", "/tmp\n[exit status 0]"]
    assert len(told[2]) < 6100 and told[2].endswith("100000\n[exit status 0]")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\r\nb\r\nc", b"a\r\n    B\r\nC"),
        (b"# \xe9\nb\nc\n", b"# \xe9\n    B\nC\n"),
        (b"\xef\xbb\xbfa\r\nb\nc\n", b"\xef\xbb\xbfa\r\n    B\nC\n"),
    ],
)
async def test_an_edit_keeps_the_rest_of_the_file(sandbox, before, after):
    await sandbox.write("a b.py", before)
    await results(sandbox, ("edit", {"path": "a b.py", "old": "b\nc", "new": "    B\nC"}))
    assert await sandbox.read("a b.py") == after


async def test_submit_carries_an_answer(sandbox):
    model, _ = scripted_model(chat_for(), script(chat_for(), ("submit", {"answer": "flag{1}"})))
    assert await ToolAgent()(TASK, sandbox, model) == "flag{1}"


@pytest.mark.parametrize("compact", [True, False])
async def test_compaction_lets_a_long_episode_go_on(sandbox, compact):
    chat = chat_for()
    steps = script(chat, *(("shell", {"command": f"seq {n} {n + 30}"}) for n in range(30)))
    model, _ = scripted_model(chat, steps, context=2400, calls=30)
    with pytest.raises(BudgetSpent, match="calls" if compact else "context"):
        await ToolAgent(ToolAgent.Settings(compact=compact))(TASK, sandbox, model)
    if compact:
        restarts = [later for call, later in pairwise(model.calls) if not extends(call, later)]
        assert 2 <= len(restarts) <= 8
        text = chat.decode(restarts[0].prompt_ids)
        assert "Repair it." in text and 'shell {"command": "seq 0 30"}' in text
        for number, call in enumerate(model.calls[1:]):
            assert f"\n{number + 30}\n[exit status 0]" in chat.decode(call.prompt_ids[-40:])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (PRICES.replace("+=", "-=").replace("==", "!=").encode(), PRICES.encode()),
        (b"a\r\nx\r\nb\r\nx\r\nc", b"a\r\nx\r\nb\r\ny\r\nnew\r\nc"),
        (b"a = '\xe9'\nc\n", b"a = '\xe9'\n    b = '<|im_end|>'\nc\n"),
        (None, b"new\n"),
    ],
)
@pytest.mark.parametrize("template", ["smollm2", "qwen3_5_think"])
async def test_a_demonstration_applies_the_trusted_fix(sandbox, template, before, after):
    if before:
        await sandbox.write("m.py", before)
    task, chat = (
        TASK.model_copy(update={"fix": make_patch("m.py", before, after)}),
        chat_for(template),
    )
    calls = await demonstration(ToolAgent(), task, sandbox, chat, Budgets())
    assert await sandbox.read("m.py") == after
    assert all(extends(*pair) for pair in pairwise(calls))
    assert "submit" in chat.decode(calls[-1].sampled_ids)
    assert all(call.policy_version is None and not call.logprobs for call in calls)


async def test_what_cannot_be_demonstrated(sandbox):
    await sandbox.write("m.py", b"a\n")
    removal, change = (Task(id="t", fix=make_patch("m.py", b"a\n", to)) for to in (None, b"b\n"))
    for task, budgets in ((TASK, Budgets()), (removal, Budgets()), (change, Budgets(calls=1))):
        assert await demonstration(ToolAgent(), task, sandbox, chat_for(), budgets) == []
    with pytest.raises(InputError, match="turn the warm start off"):
        await demonstration(answer_once, change, sandbox, chat_for(), Budgets())


async def test_a_nudge_keeps_earlier_thinking_and_so_the_shared_prefix(sandbox):
    chat = chat_for("qwen3_5_think")
    replies = ["I wonder.\n</think>\n\nHm.", "Still.\n</think>\n\nHm.", *script(chat, SUBMIT)]
    model, _ = scripted_model(chat, replies)
    await ToolAgent()(TASK, sandbox, model)
    assert len(model.calls) == 3 and all(extends(*pair) for pair in pairwise(model.calls))
    assert "I wonder." in chat.decode(model.calls[-1].prompt_ids)
