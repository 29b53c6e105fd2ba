"""Testing whether a site's weight, and the model's misfit on its rows, are more than sampling noise."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr
from torch import Tensor

_PER_ERROR = 0.15
"""How far a weight settles from the mean weight, as a share of that, for each standard error of its site's help."""
_FREE_BEYOND = 3
"""The tether pulls no harder than this many standard errors, so a site that clearly harms can fall to zero."""
_LEAST_NOISE = 0.002
"""Added to each standard error, so that a difference too small to matter moves no weight, however many rows show it."""


def standard_error(values: NDArray[np.float64], rows: int) -> float:
    """Estimate the standard error of a mean over `rows` rows from a sample. An extra zero keeps it above 0."""
    return math.sqrt((values.var() + values.mean() ** 2 / len(values)) / rows)


def tether(weights: Tensor, node: Tensor, noise: Tensor) -> Tensor:
    """A site's penalty for a weight away from the mean. `noise` is the standard error of its help."""
    gap = (weights[node] / weights.mean() - 1).abs()
    near = gap.clamp(max=_FREE_BEYOND * _PER_ERROR)
    return (noise + _LEAST_NOISE) * near * (gap - near / 2) / _PER_ERROR


def margins(noises: NDArray[np.float64]) -> NDArray[np.float64]:
    """Half the 95% interval of each weight, as a share of the mean weight.

    Against the tether, a weight settles where gap_n = _PER_ERROR (help_n - centre) / stiffness_n. The gaps add up to
    zero, which makes the centre the mean of the helps weighted by 1 / stiffness.
    """
    stiffness = noises + _LEAST_NOISE
    shares = (1 / stiffness) / (1 / stiffness).sum()
    variances = (1 - 2 * shares) * noises**2 + np.square(shares * noises).sum()
    return np.asarray(1.96 * _PER_ERROR * np.sqrt(variances.clip(min=0)) / stiffness)


class Sums(NamedTuple):
    """The count, sum and sum of squares of some rows' misfits."""

    rows: float
    total: float
    squares: float

    @classmethod
    def of(cls, values: NDArray[np.float64]) -> "Sums":
        return cls(len(values), float(values.sum()), float(values @ values))

    @property
    def mean(self) -> float:
        return self.total / self.rows

    @property
    def variance(self) -> float:
        return (self.squares - self.rows * self.mean**2) / (self.rows - 1)


def p_values(own: Mapping[str, Sums], held_out: Mapping[str, Sums]) -> dict[str, float]:
    """Whether a site's own rows misfit more than the other sites' held-out rows, with Bonferroni's correction.

    The model has trained on a site's own rows, which can only flatter them. So a large site is not blamed because the
    model has learnt the small ones by heart.
    """
    everyone, found = np.sum([(0, 0, 0), *held_out.values()], axis=0), {}
    for site, sums in own.items():
        others = Sums(*(everyone - held_out.get(site, 0)))
        if min(sums.rows, others.rows) > 1:
            found[site] = _p_value(sums, others)
    return {site: min(p * len(found), 1.0) for site, p in found.items()}


def _p_value(own: Sums, others: Sums) -> float:
    """Student's one-sided test. It takes the larger variance, since a few rows often miss the rare large misfits."""
    excess = own.mean - max(others.mean, 0)  # under 0, the model only errs less than it expects
    variance = max(own.variance, others.variance, 1e-12) * (1 / own.rows + 1 / others.rows)
    return float(stdtr(own.rows + others.rows - 2, -excess / math.sqrt(variance)))
