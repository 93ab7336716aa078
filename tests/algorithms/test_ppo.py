"""PPO against an example that is worked out below, number by number."""

import math

import pytest
import torch

from patchgym import Call
from patchgym.algorithms.ppo import PpoSettings, ppo_terms
from patchgym.learner.terms import Outputs


def scorer(*rows):
    return lambda _: [Outputs(*map(torch.tensor, row)) for row in rows]


def test_loss_and_gradients_of_a_worked_example():
    settings = PpoSettings(gamma=0.5, gae_lambda=0.5, kl=0.1, value_weight=0.5)
    long = Call(prompt_ids=(1,), sampled_ids=(2, 3, 4), logprobs=(-1, -1, -1))
    short = Call(prompt_ids=(1,), sampled_ids=(5,), logprobs=(-2.4,))
    old = scorer(([-1.0, -1, -1], [0.5, 0.2, 0.4]), ([-2.0], [0.3]))
    reference = scorer(([-2.0, -1, 0], [0.0, 0, 0]), ([-2.0], [0.0]))
    terms = ppo_terms([(long, 1.0), (short, 0.0)], settings, old, reference)

    # Token rewards, with the KL penalty:   -0.1,     0,    1.1 |    0
    # reward + 0.5 * next value - value:    -0.5,     0,    0.7 | -0.3
    # Advantages, summed back by 0.25:  -0.45625, 0.175,    0.7 | -0.3
    # Returns, advantage + value:        0.04375, 0.375,    1.1 |    0
    raw = [-0.45625, 0.175, 0.7, -0.3]
    mean = 0.11875 / 4
    spread = math.sqrt(sum((each - mean) ** 2 for each in raw) / 4)
    a = [(each - mean) / spread for each in raw]

    # The ratios are now 1.5 (against its advantage), 1.1, 1.5 (clipped) and 0.5 (clipped).
    logprobs = torch.tensor([-1, -1, -1, -2]) + torch.tensor([1.5, 1.1, 1.5, 0.5]).log()
    # The third value has moved more than 0.2 towards its return, and the fourth away from it.
    values = torch.tensor([0.4, 0.2, 1.0, 0.8])
    outputs = map(Outputs, *(each.requires_grad_().split([3, 1]) for each in (logprobs, values)))
    parts = [term.loss([each]) for term, each in zip(terms, outputs, strict=True)]
    loss = sum(part for part, _ in parts)
    loss.backward()

    policy_loss = -(1.5 * a[0] + 1.1 * a[1] + 1.2 * a[2] + 0.8 * a[3]) / 4
    value_loss = (0.35625**2 + 0.175**2 + (0.6 - 1.1) ** 2 + 0.8**2) / 2 / 4
    assert loss.item() == pytest.approx(policy_loss + 0.5 * value_loss, abs=1e-6)
    assert logprobs.grad.tolist() == pytest.approx(
        [-1.5 * a[0] / 4, -1.1 * a[1] / 4, 0, 0], abs=1e-6
    )
    assert values.grad.tolist() == pytest.approx([0.35625 / 8, -0.175 / 8, 0, 0.8 / 8], abs=1e-6)
    metrics = {name: sum(float(each[name]) for _, each in parts) for name in parts[0][1]}
    expected = {"value_loss": value_loss, "clip_share": 0.5, "logprob_gap": 0.1, "kl": 0}
    assert metrics == pytest.approx(expected, abs=1e-6)
