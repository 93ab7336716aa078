"""Rates and differences, with intervals that know that one function's tasks move together."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_normal = NormalDist().inv_cdf
_TAIL = 0.025  # on each side of a 95% interval
_POWER = 0.8
_SMALLEST_EFFECT = 0.01
_LEAST_GROWTH = 1.5


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class Difference(NamedTuple):
    effect: float
    low: float
    high: float
    tasks_to_settle: int
    """About how many tasks give an effect of this size, or of one point, 80% power."""

    @property
    def verdict(self) -> Literal["better", "worse", "inconclusive"]:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "inconclusive"


def pass_at(k: int, graded: int, resolved: int) -> float:
    """The chance that k of a task's graded samples hold a success."""
    return 1 - math.comb(graded - resolved, k) / math.comb(graded, k)


def rate(scores: Sequence[float], clusters: ArrayLike, episodes: int) -> Estimate:
    """The mean of the tasks' scores, with Wilson's interval at the effective sample size."""
    values, members = np.asarray(scores, float), _numbered(clusters)
    mean, count = float(values.mean()), int(members.max()) + 1
    residuals, freedom = _residuals(values, members, np.zeros_like(members))
    variance = float((residuals**2).sum())
    size = min(mean * (1 - mean) / variance, episodes) if variance > 1e-12 else count
    z = _student(freedom) if variance > 1e-12 else _normal(1 - _TAIL)
    centre = (mean * size + z**2 / 2) / (size + z**2)
    half = z * math.sqrt(size * mean * (1 - mean) + z**2 / 4) / (size + z**2)
    return Estimate(mean, max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half)))


def paired(differences: ArrayLike, clusters: ArrayLike, strata: ArrayLike) -> Difference:
    """The mean of each task's new score less its old one. A cluster lies in one stratum."""
    values, members = np.asarray(differences, float), _numbered(clusters)
    effect, count = float(values.mean()), int(members.max()) + 1
    residuals, freedom = _residuals(values, members, _numbered(strata))
    variance, t = float((residuals**2).sum()), _student(freedom)
    # Where a few clusters lose much, a sample with too few of them looks both good and certain.
    # So each end allows for one more cluster that loses, or wins, everything; and Johnson's
    # correction for skew widens the end on that side.
    lean = float((residuals**3).sum()) / variance * (2 * t**2 + 1) / 6 if variance else 0.0
    low = effect - t * math.sqrt(variance + ((1 + effect) / count) ** 2) + min(lean, 0)
    high = effect + t * math.sqrt(variance + ((1 - effect) / count) ** 2) + max(lean, 0)

    # With g times the tasks, the two variances shrink by g and by g squared.
    size = max(abs(effect), _SMALLEST_EFFECT)
    allowed = (size / (_normal(1 - _TAIL) + _normal(_POWER))) ** 2
    growth = (variance + math.sqrt(variance**2 + 4 * allowed * ((1 + size) / count) ** 2)) / 2
    needed = _round_up(len(values) * max(growth / allowed, _LEAST_GROWTH))
    return Difference(effect, max(-1.0, low), min(1.0, high), needed)


def _residuals(
    values: NDArray[np.float64], members: NDArray[np.intp], strata: NDArray[np.intp]
) -> tuple[NDArray[np.float64], float]:
    """Each cluster's part in the mean's error, and the degrees of freedom of their squares' sum."""
    sizes = np.bincount(members)
    if len(sizes) < 2:
        return np.zeros(1), 1.0
    stratum = np.zeros_like(sizes)
    stratum[members] = strata
    # A stratum of one cluster shows no variance of its own, so it joins the largest.
    counts = np.bincount(stratum)
    stratum = _numbered(np.where(counts[stratum] < 2, counts.argmax(), stratum))
    peers = np.bincount(stratum)[stratum]
    # Centred on the overall mean first: how many tasks a stratum has is a matter of chance too.
    totals = np.bincount(members, values - values.mean())
    residuals = totals - np.bincount(stratum, totals)[stratum] / peers
    correction = peers / (peers - 1)
    # Satterthwaite: a few large clusters are worth fewer degrees of freedom than their number.
    freedom = sizes.sum() ** 2 / (sizes**2 * correction).sum()
    return residuals * np.sqrt(correction) / len(values), max(1.0, float(freedom))


def _numbered(labels: ArrayLike) -> NDArray[np.intp]:
    return np.unique(labels, return_inverse=True)[1]


def _round_up(number: float) -> int:
    """To two digits, as more would claim too much."""
    unit = 10 ** max(0, int(math.log10(number)) - 1)
    return math.ceil(number / unit) * unit


def _student(freedom: float) -> float:
    from scipy.special import stdtrit  # only here, so that training needs no SciPy to start

    return float(stdtrit(freedom, 1 - _TAIL))
