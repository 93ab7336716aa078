"""How often the paired gate passes, on made-up models whose true difference is known.

Run it as `python -m patchgym.evaluation.simulation`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit

from patchgym.evaluation.statistics import paired

_POPULATION = 20_000  # functions; each trial draws its evaluation set from these
_REPOSITORIES = 4
_MOST_TASKS = 20  # of one function
_EACH = (_POPULATION, 1)  # the shape of one draw for each function

Chances = NDArray[np.float64]
Logits = NDArray[np.float64]


class World(NamedTuple):
    """Each task's chance of being resolved, as [function, task], for the two models."""

    base: Chances
    new: Chances
    sizes: NDArray[np.int64]
    """How many tasks each function has."""


CHANGES: dict[str, Callable[[Logits, np.random.Generator], Logits]] = {
    "the same model": lambda logits, _: logits,
    "functions move a little, both ways": lambda logits, rng: logits + rng.normal(0, 1.0, _EACH),
    "whole functions flip, both ways": lambda logits, rng: logits + rng.normal(0, 6.0, _EACH),
    "two repositories gain, two lose": lambda logits, _: (
        logits + np.where(np.arange(_POPULATION) % 2, 1.5, -1.5)[:, None]
    ),
    "a tenth of the functions collapse, the rest gain": lambda logits, rng: (
        logits - 30 * (rng.random(_EACH) < 0.1)
    ),
}


def make_world(change: str, effect: float) -> World:
    """Two models whose resolve rates differ by exactly `effect` over all tasks."""
    rng = np.random.default_rng(0)
    sizes = np.minimum(rng.geometric(1 / 3, _POPULATION), _MOST_TASKS)
    exists = np.arange(_MOST_TASKS) < sizes[:, None]
    by_repository = np.linspace(-1, 1, _REPOSITORIES)[np.arange(_POPULATION) % _REPOSITORIES]
    by_function = rng.normal(by_repository + 0.5, 1.5)
    base = rng.normal(by_function[:, None], 1.5, exists.shape)
    new = CHANGES[change](base, rng)
    wanted = expit(base[exists]).mean() + effect
    shift = brentq(lambda shift: expit(new[exists] + shift).mean() - wanted, -20, 20)
    return World(expit(base), expit(new + shift), sizes)


def pass_rate(world: World, tasks: int, samples: int, trials: int, seed: int = 0) -> float:
    """The share of evaluations of about this many tasks in which the verdict is `better`."""
    rng = np.random.default_rng(seed)
    count = _REPOSITORIES * max(1, round(tasks / world.sizes.mean() / _REPOSITORIES))
    repository = np.arange(count) % _REPOSITORIES
    passes = 0
    for _ in range(trials):
        drawn = rng.integers(_POPULATION // _REPOSITORIES, size=count) * _REPOSITORIES + repository
        cluster, task = np.nonzero(np.arange(_MOST_TASKS) < world.sizes[drawn, None])
        base, new = (rng.binomial(samples, p[drawn[cluster], task]) for p in world[:2])
        passes += paired((new - base) / samples, cluster, repository[cluster]).verdict == "better"
    return passes / trials


def main() -> None:
    designs = [(24, 4), (100, 1), (100, 4), (200, 4), (300, 16), (400, 1), (400, 4), (1600, 4)]

    def table(title: str, worlds: dict[str, World], trials: int) -> None:
        print(f"| {title} | " + " | ".join(f"{n} x {k}" for n, k in designs) + " |")
        print("|---" * (len(designs) + 1) + "|")
        for name, world in worlds.items():
            rates = (pass_rate(world, tasks, samples, trials) for tasks, samples in designs)
            print(f"| {name} | " + " | ".join(f"{rate:.1%}" for rate in rates) + " |", flush=True)
        print()

    table("no true gain; tasks x samples", {name: make_world(name, 0) for name in CHANGES}, 4000)
    change = "functions move a little, both ways"
    gains = {f"{points} points": make_world(change, points / 100) for points in (2, 5, 10, 20)}
    table("true gain; tasks x samples", gains, 1000)


if __name__ == "__main__":
    main()
