import asyncio
import threading
from dataclasses import replace
from statistics import fmean

import pytest
from support.made_up_runs import rehash
from support.training import assert_real_update, prompt_recipe, sandbox_recipe, train_metrics

from patchgym import InputError, PatchgymError, Task, load_recipe, train_recipe
from patchgym.evaluation.gate import gate_run
from patchgym.evaluation.verify import verify
from patchgym.learner.learner import Learner
from patchgym.learner.terms import Row
from patchgym.records import Outcome
from patchgym.rewards.scoring import Scorer
from patchgym.rollout import runner
from patchgym.runs.folder import RunFolder
from patchgym.sampling.embedded import EmbeddedSampler
from patchgym.tasks.store import write_tasks
from patchgym.training import checkpoints

OVERLAP = {"deterministic": False, "train.max_staleness": 2}
PATIENCE_S = 60  # only a broken loop waits this long


def run(recipe, name="run", **changes):
    train_recipe(load_recipe(recipe, changes), recipe.parent / name, resume=True)
    return recipe.parent / name


def tasks_by_step(folder):
    steps = RunFolder(folder).events("step")
    return [[group["task_id"] for group in step["groups"]] for step in steps]


def before_scoring(monkeypatch, hook):
    """Await `hook(place)` before each group of prompts gets its rewards."""
    score = Scorer.score

    async def hooked(self, task, completions, episodes, *more):
        await hook(int(episodes[0].id.partition(".")[0]))
        return await score(self, task, completions, episodes, *more)

    monkeypatch.setattr(Scorer, "score", hooked)


def test_the_rewarded_behaviour_rises_on_stale_calls(tmp_path, model):
    changes = {"train.steps": 14, "train.group_size": 32, "sampling.max_tokens": 2}
    changes |= {"model.lora.enabled": False, "rollout.concurrency": 192}
    folder = run(prompt_recipe(tmp_path, model, OVERLAP | changes))
    rows = train_metrics(folder)
    rewards = [row["reward"] for row in rows]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.15
    assert max(row["staleness_max"] for row in rows) == 2
    assert max(row.get("capped_share", 0) for row in rows) > 0
    assert max(row["logprob_gap"] for row in rows) < 1e-4
    assert all(check.passed for check in gate_run(folder))


def test_a_slow_group_is_waited_for_and_holds_back_what_would_grow_too_stale(
    tmp_path, model, monkeypatch
):
    recipe = prompt_recipe(tmp_path, model, {"train.steps": 5})
    in_order = tasks_by_step(run(recipe, "synchronous"))
    scored, overtaken = [], asyncio.Event()

    async def first_is_slow(place):
        if place == 0:
            await asyncio.wait_for(overtaken.wait(), PATIENCE_S)
            await asyncio.sleep(0.3)  # time for a loop that would go on without it
        scored.append(place)
        if len(scored) == 5:
            overtaken.set()

    before_scoring(monkeypatch, first_is_slow)
    folder = run(recipe, **OVERLAP)
    assert sorted(scored[:5]) == [1, 2, 3, 4, 5] and scored[5] == 0
    assert sorted(scored) == list(range(10))  # nothing was played for a step that never came
    assert tasks_by_step(folder) == in_order
    assert not any(row["refused"] for row in RunFolder(folder).episodes(outcomes=False))
    assert_real_update(folder)


def test_each_call_of_a_long_episode_has_the_version_that_sampled_it(tmp_path, model, monkeypatch):
    published, publish = asyncio.Event(), EmbeddedSampler.publish

    async def announce(self, weights, version):
        await publish(self, weights, version)
        if version:
            published.set()

    async def agent(task, sandbox, policy):
        messages = [{"role": "user", "content": task.id}]
        first = await policy.chat(messages)
        if task.id == "slow":
            await asyncio.wait_for(published.wait(), PATIENCE_S)
        return first.text + (await policy.chat([*messages, first.message, *messages])).text

    async def with_our_agent(_, task, *rest):
        return await run_agent(agent, task, *rest)

    run_agent = runner.run_agent
    monkeypatch.setattr(runner, "run_agent", with_our_agent)
    monkeypatch.setattr(EmbeddedSampler, "publish", announce)
    monkeypatch.setattr("random.Random.sample", lambda self, items, count: list(items))
    write_tasks(tmp_path / "tasks.jsonl", [Task(id="quick"), Task(id="slow")])
    changes = {"train.steps": 2, "train.batch_size": 1, "train.checkpoint_every": 1}
    recipe = sandbox_recipe(tmp_path, model, tmp_path / "tasks.jsonl", OVERLAP | changes)
    folder = RunFolder(run(recipe))
    assert all(step["updated"] for step in folder.events("step"))

    settings = load_recipe(recipe)
    policies = [Learner(settings.model, settings.learner, seed=0) for _ in range(2)]
    policies[1].load(min(folder.checkpoints_path.iterdir()) / "learner")
    slow = [row for row in folder.episodes() if row["task_id"] == "slow"]
    episodes = [Outcome.model_validate(row["outcome"]).episode for row in slow]
    assert [0, 1] in [[call.policy_version for call in episode.calls] for episode in episodes]
    for call in (call for episode in episodes for call in episode.calls):
        for version, policy in enumerate(policies):
            scored = policy.score([Row.of(call)])[0].logprobs.tolist()
            same = scored == pytest.approx(call.logprobs, abs=1e-4)
            assert same == (version == call.policy_version)


def test_episodes_go_on_during_an_update_and_their_error_keeps_that_step(
    tmp_path, model, monkeypatch
):
    updating, cancelled, apply = threading.Event(), threading.Event(), Learner.apply

    def slow_apply(self):
        values = apply(self)
        updating.set()
        assert cancelled.wait(PATIENCE_S)
        return values

    async def fail_meanwhile(place):
        if place == 4:
            try:
                await asyncio.sleep(PATIENCE_S)
            finally:
                cancelled.set()
        if place == 5:
            await asyncio.to_thread(updating.wait, PATIENCE_S)
            raise InputError("the reward gave up")

    monkeypatch.setattr(Learner, "apply", slow_apply)
    before_scoring(monkeypatch, fail_meanwhile)
    with pytest.raises(InputError, match="the reward gave up"):
        run(prompt_recipe(tmp_path, model, OVERLAP))
    state = checkpoints.newest(RunFolder(tmp_path / "run"))[1].state
    assert (state.step, state.cursor, state.policy_version) == (1, 2, 1)


def test_the_gap_is_measured_in_a_step_of_stale_calls_only(tmp_path, model, monkeypatch):
    sample = EmbeddedSampler.sample

    def drifted(self, request):
        return sample(self, replace(request, temperature=1.0) if self.version else request)

    monkeypatch.setattr(EmbeddedSampler, "sample", drifted)
    with pytest.raises(PatchgymError, match="not one policy"):
        run(prompt_recipe(tmp_path, model, OVERLAP | {"sampling.temperature": 0.5}))
    assert len(RunFolder(tmp_path / "run").events("step")) == 1


def test_concurrency_bounds_the_episodes_of_all_steps_together(tmp_path, model, monkeypatch):
    sample, running, most = EmbeddedSampler.sample, set(), [0]

    async def counted(self, request):
        running.add(request.episode)
        most[0] = max(most[0], len(running - {""}))
        try:
            return await sample(self, request)
        finally:
            running.discard(request.episode)

    monkeypatch.setattr(EmbeddedSampler, "sample", counted)
    run(prompt_recipe(tmp_path, model, OVERLAP | {"rollout.concurrency": 10}))
    assert most == [10]


def test_refills_and_evaluations_keep_the_order_and_the_bound(tmp_path, model):
    (tmp_path / "reward.py").write_text(
        "def reward(completions, prompts):\n"
        "    return [n * (int(p[-2]) % 2) for n, p in enumerate(prompts)]\n"
    )
    changes = {"rewards": [{"name": f"{tmp_path}/reward.py:reward"}], "train.refills": 8}
    changes |= {"train.steps": 4, "data.eval_fraction": 0.2, "eval.every": 1}
    recipe = prompt_recipe(tmp_path, model, changes)
    folder = run(recipe, **OVERLAP | {"train.max_staleness": 1})
    assert tasks_by_step(folder) == tasks_by_step(run(recipe, "synchronous"))
    rows = train_metrics(folder)
    assert max(row["groups"] for row in rows) > 2 and max(row["staleness"] for row in rows) > 0
    assert not verify(folder).problems
    for row in RunFolder(folder).episodes():
        assert not row.get("refused")
        if row["phase"] == "eval":
            assert row["outcome"]["episode"]["calls"][0]["policy_version"] == row["step"]


@pytest.mark.parametrize(("step", "version"), [(4, 0), (1, 1), (1, None)])
def test_verify_holds_each_call_to_the_bound(tmp_path, model, step, version):
    def misdate(log, record):
        if log == "episodes" and record["step"] == step:
            record["outcome"]["episode"]["calls"][0]["policy_version"] = version

    folder = run(prompt_recipe(tmp_path, model, OVERLAP | {"train.steps": 4}))
    assert not verify(folder).problems
    rehash(folder, misdate)
    expected = f"trains version {step - 1} on a call of version {version}"
    assert expected in verify(folder).problems[0].problem


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"deterministic": True}, "timing decides"),
        ({"algorithm": "ppo"}, "no correction for older calls"),
        ({"algorithm": "sft", "rewards": []}, "no episodes to overlap"),
        ({"grpo.importance_cap": 0}, "turns off the correction"),
        ({"sampler.name": "vllm"}, "sleeps during each update"),
    ],
)
def test_what_cannot_overlap_is_refused(tmp_path, changes, reason):
    recipe = prompt_recipe(tmp_path, "model", OVERLAP)
    load_recipe(recipe, {"sampler": {"name": "vllm", "devices": [1]}})
    with pytest.raises(InputError, match=reason):
        load_recipe(recipe, changes)
