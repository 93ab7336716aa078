"""The repair agent in real sandboxes, with the model's part scripted."""

from contextlib import asynccontextmanager
from itertools import pairwise

import pytest
from support.chats import chat_for
from support.sample_repo import MODULE, TESTS, diff, sample_tasks
from support.scripted import ScriptedSampler

from patchgym.agents.attempts import Attempts
from patchgym.evaluation.scoring import play_attempts
from patchgym.records import Location, Sample
from patchgym.rollout.actors import Job, SamplerActor
from patchgym.rollout.setup import EpisodeSettings, open_runner

RIGHT = "-        amount -= price\n+        amount += price"
WRONG = "-        amount -= price\n+        amount *= price"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shop")


@pytest.fixture
async def task(folder):
    return (await sample_tasks(folder))[0]


@asynccontextmanager
async def playing(script, sampler=ScriptedSampler, name="repair", **agent):
    settings = EpisodeSettings.check({"agent": {"name": name, **agent}}, "the test")
    async with open_runner(settings) as runner:
        yield runner, SamplerActor(sampler(chat_for(), script), chat_for(), settings.sampling)


async def play(task, script, **options):
    async with playing(script, **options) as (runner, actor):
        [outcome] = await runner.run([Job(task, "e", 0, 0)], actor)
    return outcome


def prompts(outcome):
    return [chat_for().decode(call.prompt_ids) for call in outcome.episode.calls]


async def test_it_is_told_what_became_of_each_try_and_the_calls_share_prefixes(task):
    broken = "-        amount -= price\n+        amount -="
    outcome = await play(task, [WRONG, WRONG, broken, "Hm.", RIGHT], tries=6)
    assert outcome.grade.resolved
    calls, last = outcome.episode.calls, prompts(outcome)[-1]
    assert len(calls) == 5
    told = ["assert total([7]) == 7", "def total", "still fails", "tried", "not parse", "no line"]
    assert [last.index(text) for text in told] == sorted(last.index(text) for text in told)
    assert "def clamp" not in last
    results = [(tried.call, tried.passed) for tried in outcome.episode.tries]
    assert results == list(enumerate([False, None, None, None, True]))
    for before, after in pairwise(calls):
        assert after.prompt_ids.whole()[: len(before.prompt_ids)] == before.prompt_ids.whole()


async def test_it_sees_neither_the_location_nor_hidden_tests(task):
    secret = "def test_secret():\n    assert total([20, 22]) == 42\n"
    path = "tests/test_prices.py"
    hidden = {"test_patch": diff(TESTS, TESTS + secret, path)}
    hidden["fail_to_pass"] = (f"{path}::test_secret",)
    task = task.model_copy(update={"tests": task.tests.model_copy(update=hidden)})
    elsewhere = Location(file=MODULE, function="clamp", function_lines=(19, 22), lines=(20, 20))
    told, misled = [
        await play(each, [RIGHT])
        for each in (task, task.model_copy(update={"location": elsewhere}))
    ]
    assert prompts(told) == prompts(misled) and "secret" not in prompts(told)[0]
    assert told.grade.resolved  # by the statement's words
    assert "test_secret fails" in prompts(await play(task.with_visible_tests(), [RIGHT]))[0]


async def test_a_demonstrated_recovery_trains_only_the_right_reply(task):
    async with playing([], recoveries=1) as (runner, _):
        [call] = await runner.demonstrate(chat_for(), task)
    assert "Try another fix" in chat_for().decode(call.prompt_ids)
    assert chat_for().decode(call.sampled_ids[:-1]) == RIGHT


class Scoring(ScriptedSampler):
    """Finds only the right edit likely."""

    can_score = True

    async def sample(self, request):
        if not request.scored:
            return await super().sample(request)
        ids = request.prompt_ids[-request.scored :]
        logprob = -0.1 if self.chat.decode(ids[:-1]) == RIGHT else -9.0
        return Sample(ids, (logprob,) * len(ids), "stop", 0)


async def test_a_ranked_edit_goes_before_a_sampled_one_that_is_less_likely(task):
    async with playing([WRONG], Scoring, samples=0, naturalness=0) as (runner, actor):
        outcome = await play_attempts(runner, actor, Job(task, "e", 0, 0), Attempts(1))
    assert outcome.grade.resolved and outcome.attempts == 1
    reply, ranked = outcome.episode.tries
    assert (reply.passed, ranked.passed) == (None, True) and b"+= price" in ranked.patch


class Reading(ScriptedSampler):
    """Has no liking for any reply, and finds only the right code natural."""

    can_score = True

    async def sample(self, request):
        if not request.scored:
            return await super().sample(request)
        ids = request.prompt_ids[-request.scored :]
        code = self.chat.decode(ids)
        is_right = request.base and code.startswith("```") and "        amount += price\n" in code
        return Sample(ids, (-0.1 if is_right else -1.0,) * len(ids), "stop", 0)


@pytest.mark.parametrize("shortlist", [1, 96])
async def test_naturalness_reorders_the_shortlist_and_no_more(task, shortlist):
    weights = {
        "samples": 0,
        "reply_weight": 1e-3,
        "naturalness": 1,
        "prior": 0,
        "shortlist": shortlist,
    }
    async with playing([WRONG], Reading, **weights) as (runner, actor):
        outcome = await play_attempts(runner, actor, Job(task, "e", 0, 0), Attempts(1))
    assert outcome.grade.resolved == (shortlist > 1)


@pytest.mark.parametrize("given", [{}, {"naturalness": 1}])
async def test_ranking_that_was_asked_for_and_cannot_run_is_told_once(task, given, caplog):
    async with playing([WRONG], tries=1, **given) as (runner, actor):
        await play_attempts(runner, actor, Job(task, "e", 0, 0), Attempts(2))
    assert caplog.text.count("not ranked") == len(given)


async def test_a_training_episode_tests_only_what_was_sampled(task):
    outcome = await play(task, [WRONG], sampler=Scoring, tries=1)
    assert not outcome.grade.resolved and len(outcome.episode.calls) == 1


async def test_any_agent_gets_attempts_and_what_is_not_worth_a_test_costs_none(task):
    answers = iter(["amount *= price", "amount *= price", "amount (", "amount += price"])

    async def agent(task, sandbox, model):
        answer = (await model.chat([{"role": "user", "content": "?"}])).text
        assert await sandbox.read("tests/test_prices.py")
        text = (await sandbox.read(MODULE)).decode()
        await sandbox.write(MODULE, text.replace("amount -= price", answer).encode())

    async with playing(lambda prompt: next(answers)) as (runner, actor):
        runner.agent = agent
        outcome = await play_attempts(runner, actor, Job(task, "e", 0, 0), Attempts(2))
    assert outcome.grade.resolved and outcome.attempts == 2
    assert len(outcome.episode.conversations()) == 4
    results = [(tried.call, tried.passed) for tried in outcome.episode.tries]
    assert results == list(enumerate([False, None, None, True]))


async def test_without_a_hint_the_editor_is_pointed_at_the_suspect_lines(task):
    def mend(prompt):
        line = prompt.partition("Wrong line:\n")[2].partition("<|")[0]
        return line.replace("-=", "+=")

    blind = task.model_copy(update={"location": None, "hint": "none"})
    async with playing(mend, name="editor") as (runner, actor):
        outcome = await play_attempts(runner, actor, Job(blind, "e", 0, 0), Attempts(1))
    assert outcome.grade.resolved
