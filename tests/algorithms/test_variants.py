"""What the comparison with TRL leaves out: MaxRL, cut-off episodes, and whole runs."""

import math
from itertools import product

import pytest
from support.plain import assert_same_tensors, make_learner, stir
from support.ranked import launch, model_of, policy_gradients
from support.sample_repo import sample_tasks
from support.training import assert_real_update, prompt_recipe, puppet, sandbox_recipe

from patchgym import Call, Episode, InputError, load_recipe, train_recipe
from patchgym.algorithms.grpo import Grpo, GrpoSettings, grpo_terms
from patchgym.algorithms.maxrl import MaxRl
from patchgym.evaluation.gate import gate_run
from patchgym.evaluation.verify import verify
from patchgym.runs.folder import RunFolder
from patchgym.stopping import run_to_end
from patchgym.tasks.store import write_tasks

VARIANTS = ("dapo", "dr_grpo", "gspo", "cispo", "rloo", "maxrl")


@pytest.mark.parametrize("p", [0.02, 0.3, 0.9])
def test_maxrl_climbs_the_series_of_the_logarithm_of_the_pass_rate(p):
    """Over all groups of n, its expected gradient is that of the sum of pass@k / k, for k < n."""
    n, expected = 6, 0.0
    for rewards in product((0.0, 1.0), repeat=n):
        chance = math.prod(p if reward else 1 - p for reward in rewards)
        slopes = [1 / p if reward else -1 / (1 - p) for reward in rewards]  # of the log-prob, in p
        pairs = zip(MaxRl().advantages(rewards), slopes, strict=True)
        expected += chance * sum(advantage * slope for advantage, slope in pairs) / n
    assert expected == pytest.approx(sum((1 - p) ** (k - 1) for k in range(1, n)))


def test_maxrl_keeps_the_order_of_negative_rewards():
    assert MaxRl().advantages([-1.0, -3.0, None]) == [0.5, -0.5, None]


@pytest.mark.parametrize("family", ["llama", pytest.param("generic", marks=pytest.mark.full)])
def test_the_entropy_bonus_alone_raises_entropy(saved, family):
    learner = stir(make_learner(saved(family)))
    call = Call(prompt_ids=(1, 2), sampled_ids=(3, 4), logprobs=(-1, -1))
    episodes = [(Episode(id="e", task_id="t", calls=[call]), 0.0)]
    terms = grpo_terms(episodes, Grpo(GrpoSettings(entropy_bonus=2)))
    first, second = (learner.backward(terms, temperature=0.7) | learner.apply() for _ in range(2))
    assert first["loss"] == pytest.approx(-2 * first["entropy"])
    assert second["entropy"] > first["entropy"]


@pytest.mark.parametrize("algorithm", VARIANTS)
def test_a_run_learns_and_its_advantages_verify(tmp_path, model, algorithm):
    changes = {"algorithm": algorithm, "train.steps": 1, "train.updates": 2}
    run = train_recipe(load_recipe(prompt_recipe(tmp_path, model, changes)), tmp_path / "run")
    assert_real_update(run.run_path)
    assert all(check.passed for check in gate_run(run.run_path))
    assert verify(run.run_path).groups == 2


@pytest.mark.full
@pytest.mark.parametrize("algorithm", [name for name in VARIANTS if name != "rloo"])
def test_episodes_of_two_calls_train_asynchronously(tmp_path, model, algorithm):
    write_tasks(tmp_path / "tasks.jsonl", run_to_end(sample_tasks(tmp_path / "shop")))
    changes = {"algorithm": algorithm, "deterministic": False, "train.max_staleness": 1}
    changes |= {"train.updates": 2, "eval.limit": 0}
    recipe = load_recipe(sandbox_recipe(tmp_path, model, tmp_path / "tasks.jsonl", changes))
    run = train_recipe(recipe, tmp_path / "run").run_path
    assert all(check.passed for check in gate_run(run))


@pytest.mark.full
def test_two_ranks_give_the_gradient_of_one(model, tmp_path):
    settings, names = model_of(model, lora=False), (*VARIANTS, "grpo")
    sharded, statuses = launch(tmp_path, 2, policy_gradients, settings, names)
    assert statuses == [0, 0], sharded
    for many, one in zip(sharded, policy_gradients(settings, names), strict=True):
        assert_same_tensors(many, one)


def test_rloo_says_why_it_is_not_asynchronous(tmp_path):
    with pytest.raises(InputError, match="product over the episode"):
        load_recipe(prompt_recipe(tmp_path, "m", {"algorithm": "rloo", "train.max_staleness": 1}))


def test_a_recipe_wins_over_an_algorithms_defaults_and_is_told(tmp_path, caplog):
    path = prompt_recipe(tmp_path, "m", {"gspo.clip_low": 0.1})
    assert load_recipe(path, {"algorithm": "dapo"}).train.refills == 3
    assert load_recipe(path, {"algorithm": "dapo", "train.refills": 0}).train.refills == 0
    settings = load_recipe(path, {"algorithm": "gspo"}).build_algorithm().settings
    assert (settings.clip_low, settings.clip_high) == (0.1, 4e-4)
    load_recipe(path, {"algorithm": "maxrl", "train.advantage_scale": "std"})
    assert "replaces maxrl's advantages" in caplog.text and "[gspo] has no effect" in caplog.text


def test_cut_off_episodes_can_be_penalised_or_masked(tmp_path, model):
    """Both replies earn 1, and the longer is cut off."""
    path = prompt_recipe(tmp_path, model, puppet({"Say": ["ab", "a" * 99]}) | {"train.steps": 1})

    def train(name, **changes):
        run = train_recipe(load_recipe(path, changes), tmp_path / name).run_path
        assert not verify(run).problems
        return RunFolder(run)

    assert not train("plain").events("step")[0]["updated"]
    penalised = train("penalised", **{"train.cut_off_penalty": 0.25})
    cut = [row["sampled_tokens"] == 64 for row in penalised.episodes()]
    rewards = [each for group in penalised.events("step")[0]["groups"] for each in group["rewards"]]
    assert rewards == [1 - 0.25 * each for each in cut] and len(set(rewards)) == 2
    masked = train("masked", **{"train.cut_off_penalty": 0.25, "grpo.mask_cut_off": True})
    unmasked, kept = (run.metric_rows()[0]["values"]["tokens"] for run in (penalised, masked))
    assert unmasked - kept >= 60 and masked.events("step")[0]["updated"]
