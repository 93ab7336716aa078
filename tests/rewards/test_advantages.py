import random

import pytest

from patchgym.rewards.advantages import group_advantages


@pytest.mark.parametrize("scale", ["std", "none"])
def test_faults_change_nothing_for_the_others(scale):
    rng = random.Random(0)
    for _ in range(200):
        rewards = [rng.choice([0.0, 1.0, 0.3, None]) for _ in range(rng.randint(1, 9))]
        graded = [reward for reward in rewards if reward is not None]
        advantages = group_advantages(rewards, scale)
        kept = [advantage for advantage in advantages if advantage is not None]
        assert all(a is None for a, r in zip(advantages, rewards, strict=True) if r is None)
        assert kept == (group_advantages(graded, scale) if len(graded) > 1 else [])
        assert sum(kept) == pytest.approx(0, abs=1e-9)


def test_equal_rewards_give_exact_zeros():
    assert group_advantages([0.1, 0.1, 0.1, None]) == [0.0, 0.0, 0.0, None]


def test_a_worked_example():
    assert group_advantages([1, 0, 0, 0], "none") == [0.75, -0.25, -0.25, -0.25]
    assert group_advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-3)
