"""The size and direction of a dependence: Spearman's correlation within sites. It is fedsim's, not the paper's."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from fedsim.clients.independence.sample import Floats
from fedsim.clients.independence.trends import EFFECT_SUMS, NO_VARIANCE


class Effect(NamedTuple):
    estimate: float
    low: float
    high: float
    of: str
    """The two terms."""


def effects(trends: Floats) -> Floats:
    """From the sum of `site_trends`, each trend's correlation and the ends of its interval. NaN if no site has it.

    The intervals hold together at 95%, by Bonferroni's correction, so the strongest may be picked out afterwards.
    """
    varies = trends[:-1, 1] > NO_VARIANCE
    weight, shuffled, paired, observed = trends[:-1][varies, : EFFECT_SUMS + 1].T
    r = (observed / weight).clip(-1, 1)
    # The shuffles' variance is too small for rare values that go together, and the squared products if none do.
    # Any correlation raises the second by about 1 + r^2, which the estimate's own variance does not follow.
    variance = np.maximum(shuffled, paired / (1 + r * r)) / weight**2
    # Wilson's interval, of the rho with (r - rho)^2 <= c (1 - rho^2). It has a width also where r is 1.
    c = NormalDist().inv_cdf(1 - 0.025 / max(len(r), 1)) ** 2 * variance
    reach, table = np.sqrt(c * (1 + c - r * r)), np.full((len(varies), 3), np.nan)
    table[varies] = np.column_stack([r, (r - reach) / (1 + c), (r + reach) / (1 + c)])
    return table


def strongest(table: Floats, names: Sequence[str]) -> Effect:
    """The row of `effects` whose interval lies farthest from zero. Of those that differ only by rounding, the first."""
    row = int(np.nan_to_num(np.maximum(table[:, 1], -table[:, 2]), nan=-np.inf).round(9).argmax())
    estimate, low, high = table[row].tolist()
    return Effect(estimate, low, high, names[row])
