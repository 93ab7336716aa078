"""A function gives the number that it gives in TRL, and one that takes text keeps its text."""

import asyncio
import json
import pickle
import re
import signal
import sqlite3
import threading

import pytest
import trl.rewards
from support.chats import TEMPLATES
from support.scripted import ScriptedSampler
from support.tiny_models import tiny_tokenizer

from patchgym import Task
from patchgym.chat.messages import assistant, system, user
from patchgym.chat.template import Chat, ChatSettings
from patchgym.evaluation.scoring import score_outcomes
from patchgym.rewards.advantages import group_advantages
from patchgym.rewards.scoring import TrainerState
from patchgym.rollout.actors import SamplerActor
from patchgym.rollout.groups import Group, group_jobs
from patchgym.rollout.setup import EpisodeSettings, open_runner

TOKENIZER = tiny_tokenizer()
TOKENIZER.add_tokens(["<think>", "</think>"])
CHAT = Chat(TOKENIZER, ChatSettings(template=TEMPLATES / "qwen3.jinja"))
PROMPT = [system("Be brief."), user("Half of 1?")]
TASK = Task(
    id="t", kind="prompt", statement="Half of 1?", messages=PROMPT, columns={"solution": "$0.5$"}
)
REPLIES = [
    "<think>\nHm hm hm hm\n</think>\n\n\\boxed{\\frac{1}{2}}\n",
    "<think>\nIt may be \\boxed{0.5}",
    "\\boxed{2}",
    "<think>a</think>\\boxed{3}",
]
TEXTS = ["\\boxed{\\frac{1}{2}}", "", "\\boxed{2}", "\\boxed{3}"]
TRL_ARGUMENTS = {
    "get_cosine_scaled_reward": (60,),
    "get_repetition_penalty_reward": (),
    "get_soft_overlong_punishment": (40, 30),
}
THINKS = re.compile("<think>.*</think>", re.DOTALL)


async def play(*functions, replies=REPLIES):
    rewards = [{"name": "mine", "function": function} for function in functions]
    settings = EpisodeSettings.check({"rewards": rewards, "rollout": {"retries": 0}}, "test")
    jobs, script = group_jobs(TASK, "g", len(replies), 0), iter(replies)
    actor = SamplerActor(ScriptedSampler(CHAT, lambda _: next(script)), CHAT, settings.sampling)
    async with open_runner(settings) as runner:
        runner.trainer_state = TrainerState(3, 10)
        return Group.of(jobs, await runner.run(jobs, actor), 0, group_advantages)


def in_trl(function, replies=REPLIES):
    return function(
        prompts=[PROMPT] * len(replies),
        completions=[[assistant(text)] for text in replies],
        completion_ids=[[*TOKENIZER.encode(text), TOKENIZER.eos_token_id] for text in replies],
        solution=["$0.5$"] * len(replies),
        trainer_state=TrainerState(3, 10),
        log_metric=print,
    )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.full] * ("accuracy" in name or "cosine" in name))
        for name in trl.rewards.__all__
        if not name.endswith("_rewards")
    ],
)
async def test_every_function_of_trl(name):
    function = getattr(trl.rewards, name)
    function = function(*TRL_ARGUMENTS[name]) if name.startswith("get_") else function
    expected = in_trl(function)
    assert (await play(function)).rewards == expected and len(set(expected)) > 1


def forgiving(completion):
    try:
        return len(completion[0]["content"])
    except Exception:
        return 0


@pytest.mark.parametrize("replies", [REPLIES, REPLIES[1:2]])
@pytest.mark.parametrize(
    "judge",
    [
        forgiving,
        lambda each: len(each[-1].get("content", "")),
        lambda each: sum(len(turn["content"]) for turn in each if turn["role"] == "assistant"),
        lambda each: len([turn["content"] for turn in reversed(each[-1:])].pop()),
        lambda each: len(each[0]["content"]) if "content" in each[0] else 0,
        lambda each: len(each[0]["content"]) if isinstance(each, list) else 0,
        lambda each: len([*PROMPT, *each][-1]["content"]),
    ],
)
async def test_however_a_function_reads_messages(judge, replies):
    def function(completions, **kwargs):
        return [judge(completion) for completion in completions]

    assert (await play(function, replies=replies)).rewards == list(map(len, replies))


@pytest.mark.parametrize(
    "function",
    [
        lambda prompts, completions, **kwargs: [len(each[0]["content"]) for each in prompts],
        lambda solution, **kwargs: [len(each[0]["content"]) for each in kwargs["completions"]],
        lambda completions, **kwargs: [kwargs.get("trainer_state").global_step] * 4,
        lambda completions, log_metric, **kwargs: log_metric("a", 1) or [1] * 4,
    ],
)
async def test_what_else_trl_passes(function):
    assert (await play(function)).rewards == in_trl(function)


@pytest.mark.parametrize(
    "judge",
    [
        len,
        lambda text: text[:1] == "\\" and text[-1] == "}",
        lambda text: sum(char.isdigit() or char in "{}" for char in text),
        lambda text: len(re.findall(r"\w+", text + "a")) + ("content" in text),
        lambda text: len(json.dumps({"role": "user", "content": text})),
        lambda text: isinstance(text, str) and len(pickle.loads(pickle.dumps(text))),
    ],
)
async def test_a_function_of_text_gets_text_without_the_thinking(judge):
    group = await play(lambda completions, **kwargs: [judge(text) for text in completions])
    assert group.rewards == list(map(judge, TEXTS))


async def test_a_function_of_text_that_looks_for_thinking_finds_it():
    group = await play(lambda completions, **kwargs: [bool(THINKS.match(c)) for c in completions])
    assert group.rewards == [1, 0, 0, 1]


async def test_a_completion_that_nothing_scores_is_left_out():
    def partly(completions):
        return [None, -3, -1, -2]

    group = await play(partly, lambda completions: [None] * 4)
    assert group.advantages == [None, *group_advantages([-3, -1, -2])]
    score = score_outcomes(group.outcomes)
    assert (score["graded"], score["faults"], score["reward"]) == (3, 0, -2)
    assert (await play(partly, lambda completions: [1] * 4)).rewards == [1, -2, 0, -1]


async def test_a_plain_function_may_wait_and_run_a_loop_of_its_own():
    loop, answered = asyncio.get_running_loop(), threading.Event()

    def function(completions):
        loop.call_soon_threadsafe(answered.set)
        return asyncio.run(asyncio.sleep(0, [answered.wait(20)] * 4))

    assert (await play(function)).rewards == [1] * 4


async def test_a_function_that_needs_the_main_thread_stays_there():
    database = sqlite3.connect(":memory:")

    def timed(completions):
        try:
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        except ValueError:
            return [0] * 4
        return [1] * 4

    group = await play(timed, lambda completions: database.execute("select 2").fetchone() * 4)
    database.close()
    assert group.rewards == [3] * 4
