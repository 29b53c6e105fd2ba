"""95% intervals for metrics on test rows, from sums. They take the model as fixed, and the rows as independent."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NORMAL = 1.959963984540054
"""The standard errors to each side of a 95% interval."""
_MANY, _BY_INVERSE_POWERS = 30, (1.5895341, 2.5558497, 2.8224986, 2.3722712, NORMAL)


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None


def student(degrees_of_freedom: float) -> float:
    """Give Student's 97.5% quantile, which replaces `NORMAL` where the standard error is itself estimated."""
    if degrees_of_freedom >= _MANY:  # scipy is slow to import, and this expansion is then good to seven digits
        return float(np.polyval(_BY_INVERSE_POWERS, 1 / degrees_of_freedom))
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))


def symmetric(value: float, variance: float, quantile: float = NORMAL) -> Estimate:
    """A variance of zero only shows that the rows are too few, so it gives no interval."""
    if not 0 < variance < math.inf:
        return Estimate(value)
    margin = quantile * math.sqrt(variance)
    return Estimate(value, value - margin, value + margin)


def on_log_scale(value: float, variance: float, quantile: float = NORMAL, most: float = math.inf) -> Estimate:
    """Make an interval on the log scale, for a mean of errors, whose distribution has a long upper tail."""
    if not (value > 0 and 0 < variance < math.inf):
        return Estimate(value)
    factor = math.exp(quantile * math.sqrt(variance) / value)
    return Estimate(value, value / factor, min(value * factor, most))


def wilson(share: float, rows: float) -> Estimate:
    """Wilson's score interval for a proportion."""
    weight = NORMAL**2 / rows
    centre, margin = share + weight / 2, math.sqrt(weight * (max(share * (1 - share), 0) + weight / 4))
    return Estimate(share, max((centre - margin) / (1 + weight), 0.0), min((centre + margin) / (1 + weight), 1.0))


def auc_variance(others: NDArray[np.float64], own: NDArray[np.float64]) -> float:
    """Compute DeLong's variance from the numbers of negative and positive rows at each of some rising scores."""
    variance = 0.0
    for rows, rivals in ((own, others), (others, own)):
        if (count := rows.sum()) < 1.5:
            return math.nan
        beaten = (np.cumsum(rivals) - rivals / 2) / rivals.sum()
        variance += rows @ np.square(beaten - rows @ beaten / count) / (count - 1) / count
    return float(variance)


def on_logit_scale(value: float, variance: float) -> Estimate:
    """Make an interval on the logit scale, for an AUC. Near 1 a symmetric interval would pass 1."""
    if not (0 < value < 1 and 0 < variance < math.inf):
        return Estimate(value)
    factor = math.exp(NORMAL * math.sqrt(variance) / (value * (1 - value)))
    return Estimate(value, value / (value + (1 - value) * factor), value / (value + (1 - value) / factor))
