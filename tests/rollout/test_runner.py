import asyncio
import json
import random
from contextlib import asynccontextmanager

import numpy as np
import pytest
from support.chaos import repairs
from support.sample_repo import sample_tasks
from support.scripted import ScriptedSampler
from support.services import open_place
from support.tiny_models import tiny_tokenizer
from support.training import LetterGrader, talker

from patchgym.agents.model import Budgets
from patchgym.chat.template import Chat
from patchgym.concurrency import cores
from patchgym.errors import FaultError, InputError, PatchgymError
from patchgym.grading.repair import RepairGrader
from patchgym.records import Grade, Outcome, Task
from patchgym.rewards.advantages import group_advantages
from patchgym.rewards.scoring import RewardChoice, Scorer
from patchgym.rollout.actors import SamplerActor
from patchgym.rollout.groups import Group, group_jobs, reward_mismatches, trusted_calls
from patchgym.rollout.runner import RolloutSettings, Runner
from patchgym.sampling.settings import SamplingSettings
from patchgym.sandbox.leases import new_lease
from patchgym.sandbox.pool import Sandboxes, SandboxSettings
from patchgym.tasks.workbench import Workbench

TASK = Task(id="t")
HELLO = [{"role": "user", "content": "hello"}]
CHAT = Chat(tiny_tokenizer())


def actor_of(script=("abc",), deterministic=False):
    return SamplerActor(ScriptedSampler(CHAT, script), CHAT, SamplingSettings(), deterministic)


@asynccontextmanager
async def runner_of(agent=talker, grader=None, *, time_s=120, sandbox=None, rewards=(), **rollout):
    async with Sandboxes(sandbox) as sandboxes:
        bench = Workbench(sandboxes, grader or LetterGrader())
        settings = RolloutSettings(backoff_s=0, **rollout)
        yield Runner(bench, agent, settings, Budgets(time_s=time_s), Scorer(rewards))


async def play(runner, actor=None, size=1, task=TASK):
    jobs = group_jobs(task, "g", size, 0)
    return Group.of(jobs, await runner.run(jobs, actor or actor_of()), 0, group_advantages)


@pytest.mark.parametrize(
    ("host", "gradings"), [("unix:///nowhere.sock", cores()), ("ssh://nowhere.invalid", 1000)]
)
async def test_gradings_are_held_to_the_cores_only_on_this_machine(host, gradings):
    hosts = [{"url": host, "capacity": 1000}]  # never contacted
    sandbox = SandboxSettings(name="docker", hosts=hosts, capacity=1000)
    async with runner_of(sandbox=sandbox, concurrency=1000) as runner:
        assert runner.gradings == gradings


@pytest.mark.parametrize("retries", [0, 1])
async def test_a_killed_sandbox_is_retried_or_left_out_and_the_group_is_kept(retries):
    place, started, mine = open_place("bubblewrap"), [], new_lease(1, 1).owner

    async def agent(task, sandbox, model):
        started.append(sandbox)
        if len(started) == 4:
            for lease in await runner.bench.sandboxes.provider.leases():
                if lease.owner == mine:
                    await asyncio.to_thread(place.kill, lease)
        return await talker(task, sandbox, model)

    async with runner_of(agent, retries=retries, concurrency=1) as runner:
        group = await play(runner, size=4)
    last = group.outcomes[3]
    assert group.rewards == [1, 1, 1, 1 if retries else None]
    assert group.advantages == [0, 0, 0, 0 if retries else None]
    assert (last.retried[0] if retries else last.fault).stage == "transport"


async def test_a_sampler_fault_is_no_reward_even_if_the_agent_swallows_it():
    async def careless(task, sandbox, model):
        try:
            await model.chat(HELLO)
        except Exception:
            return "abc"

    async with runner_of(careless, retries=1) as runner:
        group = await play(runner, actor_of([RuntimeError("device lost")]))
    [outcome] = group.outcomes
    assert (outcome.grade, outcome.fault.stage, len(outcome.retried)) == (None, "sampler", 1)
    assert not trusted_calls([group]) and "device lost" in group.refusals[0]


async def test_a_grader_fault_grades_the_same_submission_again():
    class Shaky(LetterGrader):
        tries = 0

        async def grade(self, task, submission, fresh):
            self.tries += 1
            if self.tries == 1:
                raise OSError("no space")
            return await super().grade(task, submission, fresh)

    actor = actor_of()
    async with runner_of(grader=Shaky()) as runner:
        [outcome] = (await play(runner, actor)).outcomes
    assert (outcome.grade.reward, outcome.retried[0].stage) == (1, "grader")
    assert len(actor.sampler.requests) == 2  # of one episode


async def test_an_unconfirmed_teardown_is_never_trained_on(monkeypatch):
    async with runner_of(retries=0) as runner:
        provider = runner.bench.sandboxes.provider
        release = provider.release

        async def unconfirmed(lease):
            await release(lease)
            raise TimeoutError("no answer")

        monkeypatch.setattr(provider, "release", unconfirmed)
        group = await play(runner)
    assert (group.rewards, group.outcomes[0].released) == ([None], False)
    assert "cleanup fault" in group.refusals[0]


async def test_sandboxes_that_never_start_stop_the_run(monkeypatch):
    async def refuse(spec, lease):
        raise FaultError("admission", "quota")

    async with runner_of(sandbox=SandboxSettings(max_acquire_failures=4)) as runner:
        monkeypatch.setattr(runner.bench.sandboxes.provider, "start", refuse)
        with pytest.raises(PatchgymError, match=r"in a row.*quota"):
            await play(runner, size=4)


async def crashes(task, sandbox, model):
    return {}[(await model.chat(HELLO)).text]


async def dawdles(task, sandbox, model):
    await model.chat(HELLO)
    await sandbox.run("sleep 600")


async def never_stops(task, sandbox, model):
    while True:
        await model.chat(HELLO)


@pytest.mark.parametrize(
    ("agent", "time_s", "ended"),
    [(crashes, 60, "crashed"), (dawdles, 1, "time"), (never_stops, 60, "calls")],
)
async def test_what_the_agent_caused_is_graded_and_not_retried(agent, time_s, ended):
    async with runner_of(agent, time_s=time_s) as runner:
        group = await play(runner)
    assert (group.rewards, group.outcomes[0].retried) == ([0], ())
    assert group.outcomes[0].episode.ended == ended


async def test_an_agent_that_fails_before_any_call_is_a_mistake_to_mend():
    async def broken(task, sandbox, model):
        return task.no_such_field

    async with runner_of(broken) as runner:
        with pytest.raises(InputError, match=r"before its first call.*no_such_field"):
            await play(runner)


async def test_a_slow_sampler_costs_the_agent_no_time():
    async def asks(task, sandbox, model):
        return (await model.chat(HELLO)).text

    actor = actor_of()
    sample = actor.sampler.sample

    async def slowly(request):
        await asyncio.sleep(1.5)
        return await sample(request)

    actor.sampler.sample = slowly
    async with runner_of(asks, time_s=1) as runner:
        assert (await play(runner, actor)).rewards == [1]


async def test_the_lease_outlasts_a_slow_sampler():
    async def asks(task, sandbox, model):
        return (await sandbox.run(f"echo {(await model.chat(HELLO)).text}")).output.strip()

    actor = actor_of()
    sample = actor.sampler.sample

    async def slowly(request):
        await asyncio.sleep(4)
        return await sample(request)

    actor.sampler.sample = slowly
    async with runner_of(asks, sandbox=SandboxSettings(ttl_s=2), retries=0) as runner:
        assert (await play(runner, actor)).rewards == [1]


async def test_equal_tokens_with_unequal_rewards_are_counted():
    def second_wins(completions):
        return [at == 1 for at in range(len(completions))]

    task = Task(id="p", kind="prompt", messages=HELLO)
    replies = iter(["same", "same", "same", "other"])
    async with runner_of(rewards=[RewardChoice(name="odd", function=second_wins)]) as runner:
        uneven = await play(runner, actor_of(lambda _: next(replies)), size=4, task=task)
        even = await play(runner, size=1, task=task)
    assert reward_mismatches([uneven]) == ["g.0", "g.1", "g.2"]
    assert reward_mismatches([even]) == []


async def test_equal_submissions_are_graded_once():
    graded, answers = [], iter(["aa", "zz", "aa", "aa"])

    class Counting(LetterGrader):
        async def grade(self, task, submission, fresh):
            graded.append(submission.text)
            return await super().grade(task, submission, fresh)

    async def agent(task, sandbox, model):
        await model.chat(HELLO)
        return next(answers)

    async with runner_of(agent, Counting()) as runner:
        group = await play(runner, size=4)
    assert (sorted(graded), sorted(group.rewards)) == (["aa", "zz"], [0, 1, 1, 1])


async def test_secrets_reach_neither_the_agent_nor_the_stored_outcome():
    class Secretive(LetterGrader):
        async def stage(self, task, sandbox):
            return task.model_copy(update={"secrets": ("flag{abc}",)})

        async def grade(self, task, submission, fresh):
            return Grade(reward=submission.text.lower() in task.secrets, reason="scored")

    async def agent(task, sandbox, model):
        assert not task.secrets
        return await talker(task, sandbox, model)

    async with runner_of(agent, Secretive()) as runner:
        group = await play(runner, actor_of(["FLAG{abc}"]))
    [outcome] = group.outcomes
    stored = outcome.model_dump_json()
    assert group.rewards == [1] and "abc" not in stored
    assert CHAT.decode(outcome.episode.calls[0].sampled_ids).startswith("FLAG{abc}")
    assert not any(call.sampled_ids for call in Outcome.model_validate_json(stored).episode.calls)


async def test_rounds_do_not_depend_on_timing():
    async def rounds(seed):
        rng, batches, actor = random.Random(seed), [], actor_of()
        sample = actor.sampler.sample

        async def batched(request):
            if not batches or batches[-1][-1] is None:
                batches.append([])
                asyncio.get_running_loop().call_soon(batches[-1].append, None)
            batches[-1].append(request.episode)
            return await sample(request)

        async def agent(task, sandbox, model):
            for _ in range(int(task.id)):
                await asyncio.sleep(rng.random() / 50)
                await model.chat(HELLO)

        actor.sampler.sample = batched
        jobs = [group_jobs(Task(id=str(n % 3 + 1)), f"g{n}", 1, 0)[0] for n in range(6)]
        async with runner_of(agent, concurrency=4) as runner:
            await runner.run(jobs, SamplerActor(actor.sampler, CHAT, SamplingSettings(), True))
        return [[episode[1] for episode in batch[:-1]] for batch in batches]

    expected = ["0123", "12", "2", "45", "45", "5"]
    for seed in range(2):
        assert ["".join(batch) for batch in await rounds(seed)] == expected


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"released": False}, "teardown"),
        ({"submission": None}, "no evidence"),
        ({"grade": Grade(reward=float("nan"), reason="scored")}, "no evidence"),
        ({"episode": {"id": "other"}}, "not the one asked for"),
        ({"episode": {"calls": ()}}, "no call"),
        ({"call": {"policy_version": None}}, "policy version None"),
        ({"call": {"policy_version": 7}}, "policy version 7"),
        ({"call": {"logprobs": ()}}, "log-prob"),
    ],
)
async def test_an_episode_without_a_trusted_finish_is_refused(change, why):
    task = Task(id="p", kind="prompt", messages=HELLO)
    reward = RewardChoice(name="one", function=lambda completions: [1] * len(completions))
    async with runner_of(rewards=[reward]) as runner:
        jobs = group_jobs(task, "g", 3, 0)
        *good, last = await runner.run(jobs, actor_of())
    change = dict(change)
    calls = (last.episode.calls[0].model_copy(update=change.pop("call", {})),)
    episode = last.episode.model_copy(update={"calls": calls} | change.pop("episode", {}))
    group = Group.of(
        jobs, [*good, last.model_copy(update={"episode": episode} | change)], 0, group_advantages
    )
    assert group.rewards == [1, 1, None] and why in group.refusals[2]


async def test_a_plugins_advantages_become_plain_floats_and_never_reach_a_refused_episode():
    def careless(rewards):
        return np.array([reward or -1 for reward in rewards], np.float32)

    jobs = group_jobs(TASK, "g", 2, 0)
    async with runner_of() as runner:
        good, last = await runner.run(jobs, actor_of())
    group = Group.of(jobs, [good, last.model_copy(update={"released": False})], 0, careless)
    assert json.dumps(group.advantages) == "[1.0, null]"


async def test_rewards_see_a_whole_group_with_its_columns_and_are_weighted():
    async def rank(completions, level, **columns):
        assert columns["prompts"] == ["hello"] * 3
        return [number * each for number, each in enumerate(level)]

    task = Task(id="p", kind="prompt", statement="hello", columns={"level": 2, "answer": "abc"})
    rewards = [RewardChoice(name="accuracy"), RewardChoice(name="rank", function=rank, weight=0.5)]
    async with runner_of(rewards=rewards) as runner:
        assert (await play(runner, size=3, task=task)).rewards == [1, 2, 3]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [1.0], "one finite number for each"),
        (lambda completions: [float("nan")] * 2, "one finite number for each"),
        (lambda completions, label: [], "missing a required argument: 'label'"),
    ],
)
async def test_a_reward_that_does_not_fit_says_why(function, message):
    async with runner_of(rewards=[RewardChoice(name="mine", function=function)]) as runner:
        with pytest.raises(InputError, match=message):
            await play(runner, size=2, task=Task(id="p", kind="prompt", statement="hello"))


async def test_reward_functions_add_to_a_graders_verdict_and_can_see_it(tmp_path):
    def by_calls(episodes, grades, **columns):
        assert "grades" not in columns and [grade.reason for grade in grades] == ["resolved"] * 2
        return [len(episode.calls) for episode in episodes]

    [task, *_] = await sample_tasks(tmp_path)
    length = RewardChoice(name="length", weight=0.3, free_tokens=4)
    rewards = [length, RewardChoice(name="calls", function=by_calls, weight=0.01)]
    async with runner_of(repairs, RepairGrader(), rewards=rewards) as runner:
        group = await play(runner, actor_of([(5,) * 10]), size=2, task=task)
    assert group.rewards == pytest.approx([0.71] * 2)
    assert all(outcome.grade.resolved for outcome in group.outcomes)


async def test_an_answer_with_half_a_character_is_graded():
    async def agent(task, sandbox, model):
        await model.chat(HELLO)
        return "a\ud800"

    async with runner_of(agent) as runner:
        assert (await play(runner)).rewards == [0.5]


async def test_a_crash_is_told_by_its_line_and_not_by_its_message(caplog):
    async with runner_of(crashes) as runner:
        await play(runner, actor_of(["s3cret"]))
    assert f"KeyError at {__file__}:{crashes.__code__.co_firstlineno + 1}" in caplog.text
    assert "s3cret" not in caplog.text


async def test_a_prompt_drawn_twice_is_rewarded_as_two_groups():
    def size(completions):
        return [len(completions)] * len(completions)

    task = Task(id="p", kind="prompt", statement="hello")
    jobs = group_jobs(task, "first", 2, 0) + group_jobs(task, "second", 3, 0)
    async with runner_of(rewards=[RewardChoice(name="size", function=size)]) as runner:
        outcomes = await runner.run(jobs, actor_of())
    assert [outcome.grade.reward for outcome in outcomes] == [2, 2, 3, 3, 3]
