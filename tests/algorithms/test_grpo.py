import math

import pytest
import torch
from support.controlled import controlled_step, rewarded_probability
from support.plain import make_learner, stir
from support.tiny_models import FAMILIES

from patchgym.algorithms.grpo import Grpo, GrpoSettings, grpo_terms
from patchgym.learner.settings import OptimizerSettings
from patchgym.learner.terms import Outputs, Row
from patchgym.models.settings import LoraSettings
from patchgym.records import Call, Episode


def episode(*lengths, logprob=-1.0, version=0):
    calls = [
        Call(prompt_ids=(1,), sampled_ids=(2,) * n, logprobs=(logprob,) * n, policy_version=version)
        for n in lengths
    ]
    return Episode(id="e", task_id="t", calls=calls)


def constant(logprob):
    return lambda rows: [Outputs(torch.full((len(r.positions),), logprob), None) for r in rows]


def gradients(terms, logprob=-1.0):
    """The loss's slope at every token, and the summed metrics."""
    found, totals = [], {}
    for term in terms:
        logprobs = torch.full((len(term.rows[0].positions),), logprob, requires_grad=True)
        loss, metrics = term.loss([Outputs(logprobs, None)])
        found += torch.autograd.grad(loss, logprobs)[0].tolist()
        totals |= {name: totals.get(name, 0) + value.item() for name, value in metrics.items()}
    return found, totals


@pytest.mark.parametrize(
    ("normalization", "expected"),
    [("token", [-2 / 6] * 3 + [1 / 6]), ("episode", [-2 / 9] * 3 + [1 / 3])],
)
def test_one_advantage_per_episode_however_many_calls(normalization, expected):
    episodes = [(episode(1, 2), 2.0), (episode(1), -1.0), (episode(2), 0.0)]
    terms = grpo_terms(episodes, Grpo(GrpoSettings(normalization=normalization)))
    assert gradients(terms)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("advantage", "ratio", "clipped"),
    [
        (1, 0.5, False),
        (1, 1.25, False),
        (1, 1.3, True),
        (-1, 0.79, True),
        (-1, 0.81, False),
        (-1, 2.9, False),
        (-1, 3.1, True),
        (-1, 1e60, True),
    ],
)
def test_clips(advantage, ratio, clipped):
    old = -1 - math.log(ratio)
    terms = grpo_terms([(episode(1, logprob=old), advantage)], Grpo(), old=constant(old))
    found, metrics = gradients(terms)
    assert found == pytest.approx([0 if clipped else -advantage * ratio], rel=1e-5)
    assert metrics["clip_share"] == clipped


@pytest.mark.parametrize(("ratio", "cap", "weight"), [(0.5, 2, 0.5), (5, 2, 2), (5, 0, 1)])
def test_the_sampler_s_log_probs_give_a_truncated_weight(ratio, cap, weight):
    sampled = episode(1, logprob=-1 - math.log(ratio))
    found, metrics = gradients(grpo_terms([(sampled, 1.0)], Grpo(GrpoSettings(importance_cap=cap))))
    assert found == pytest.approx([-weight])
    assert metrics["logprob_gap"] == pytest.approx(abs(math.log(ratio)))


def test_the_gap_leaves_out_calls_of_older_versions():
    episodes = [
        (episode(3, logprob=-9.0, version=1), 1.0),
        (episode(2, logprob=-1.5, version=2), 1),
    ]
    assert gradients(grpo_terms(episodes, Grpo(), version=2))[1]["logprob_gap"] == 0.5


def test_kl_pulls_towards_the_reference_even_without_an_advantage():
    terms = grpo_terms([(episode(1), 0.0)], Grpo(GrpoSettings(kl=0.1)), reference=constant(-2.0))
    found, metrics = gradients(terms)
    assert found == pytest.approx([0.1 * (1 - math.exp(-1))])
    assert metrics["kl"] == pytest.approx(math.exp(-1))


def test_episodes_without_an_advantage_cost_nothing(saved):
    terms = grpo_terms([(episode(3), 0.0), (episode(), 0.0)], Grpo())
    assert make_learner(saved()).backward(terms)["tokens"] == 0


def test_the_ratio_is_one_before_any_update_despite_temperature_and_dropout(saved):
    learner = stir(make_learner(saved(), lora=LoraSettings(dropout=0.5)))
    learner.begin(OptimizerSettings(), 1)
    call = Call(prompt_ids=(1, 2), sampled_ids=(3, 4, 5))
    logprobs = learner.score([Row.of(call)], temperature=0.6)[0].logprobs.tolist()
    sampled = Episode(id="e", task_id="t", calls=[call.model_copy(update={"logprobs": logprobs})])
    metrics = learner.backward(grpo_terms([(sampled, 1.0)], Grpo()), temperature=0.6)
    assert metrics["logprob_gap"] < 1e-6


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=pytest.mark.full if name == "generic" else ()) for name in FAMILIES],
)
def test_rewarded_behaviour_rises_and_a_resumed_learner_repeats_it(saved, tmp_path, family, lora):
    learner = make_learner(saved(family), lora=lora)
    before, digests = rewarded_probability(learner), [learner.digest()]
    for step in range(8):
        if step == 6:
            learner.save(tmp_path)
        metrics = controlled_step(learner, step)
        assert metrics["grad_norm"] > 0 and metrics["logprob_gap"] < 1e-4
        digests.append(learner.digest())
    assert len(set(digests)) == 9
    assert rewarded_probability(learner) > before + 0.05

    resumed = make_learner(saved(family), lora=lora)
    resumed.load(tmp_path)
    for step in (6, 7):
        controlled_step(resumed, step)
    assert resumed.digest() == digests[-1]
