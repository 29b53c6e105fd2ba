"""fedsim's default test: the paper's statistic beside two of the sites' trends, under the same shuffles."""

import numpy as np

from fedsim.clients.independence.sample import Floats
from fedsim.clients.independence.trends import EFFECT_SUMS, NO_VARIANCE

_HEAD_START = 0.3
"""In standard deviations. It gives a shared trend about half of the level, since neither other statistic sees one."""


def combined(t: Floats, trends: Floats | None) -> Floats:
    """For each pairing, the largest standard score of T, of the trends that the sites share, and of the sites' own.

    `trends` is the sum of `site_trends`. The observed pairing is treated as every shuffle is, so the level is exact.
    """
    if trends is None:
        return _standardised(t)
    variances, values = trends[:-1, 1], trends[:-1, EFFECT_SUMS:]
    varies = variances > NO_VARIANCE
    shared = (np.square(values[varies]) / variances[varies, None]).sum(axis=0)
    # The cube root of a sum of squares is nearly normal (Wilson and Hilferty), so a score is about as rare in each.
    of_t, of_shared, of_own = map(_standardised, (t, np.cbrt(shared), np.cbrt(trends[-1, EFFECT_SUMS:])))
    return np.asarray(np.max([of_t, of_shared + _HEAD_START, of_own], axis=0))


def _standardised(values: Floats) -> Floats:
    return (values - values.mean()) / values.std() if values.var() > NO_VARIANCE else np.zeros_like(values)
