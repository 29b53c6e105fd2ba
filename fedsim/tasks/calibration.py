"""Whether predictions are right on average: the bins of a calibration plot, and its slope and intercept."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fedsim.tasks import Floats
from fedsim.tasks.intervals import Estimate, symmetric
from fedsim.tasks.ranking import probabilities, steps_of_at_least

SLOPE, INTERCEPT = "calibration_slope", "calibration_intercept"
_BINS, _ROWS_A_BIN = 10, 10
_NEWTON_STEPS, _LONGEST_STEP, _CONVERGED = 200, 10.0, 1e-9


def calibration_bins(rows: Floats, predicted: Floats, observed: Floats, min_count: int) -> Iterator[dict[str, Any]]:
    """Up to ten bins of about equal rows. They hold every row, so no subtraction leaves a few over.

    The arguments are sums over groups of rows, in the order of their predictions.
    """
    reached = np.cumsum(rows).round(6)  # the merged bins of a site hold fractions of rows
    if not len(rows) or reached[-1] < min_count:
        return
    count = int(np.clip(reached[-1] // max(min_count, _ROWS_A_BIN), 1, _BINS))
    ends = np.unique(np.searchsorted(reached, reached[-1] * (np.arange(1, count + 1) / count)))
    starts = np.append(0, ends[steps_of_at_least(min_count, reached[ends])][:-1] + 1)
    sums = np.add.reduceat(np.stack([rows, predicted, observed]), starts, axis=1)
    for number, (size, expected, found) in enumerate(sums.T.tolist(), start=1):
        yield {"bin": number, "rows": round(size), "predicted": expected / size, "observed": found / size}


def logistic_calibration(scores: Floats, others: Floats, own: Floats) -> dict[str, Estimate]:
    """From the numbers of negative and of positive rows at each of some rising log-odds.

    The slope is that of a logistic regression of the outcome on the log-odds. The intercept is that of one whose slope
    is fixed at 1, also called calibration-in-the-large.
    """
    if not (others.any() and own.any()):
        return {}
    ones, found = np.ones_like(scores), {}
    negative, positive = np.flatnonzero(others), np.flatnonzero(own)
    if positive[0] < negative[-1] and negative[0] < positive[-1]:  # else the slope would be infinite
        found[SLOPE] = _last_coefficient(np.stack([ones, scores]), np.zeros_like(scores), others, own)
    found[INTERCEPT] = _last_coefficient(ones[None], scores, others, own)
    return {name: estimate for name, estimate in found.items() if estimate}


def _last_coefficient(inputs: Floats, offset: Floats, others: Floats, own: Floats) -> Estimate | None:
    """Fit a logistic regression by Newton's method, and give its last coefficient with Wald's interval, or None."""

    def loss(coefficients: Floats) -> float:
        odds = coefficients @ inputs + offset
        return float((others + own) @ np.logaddexp(0, odds) - own @ odds)

    before = loss(coefficients := np.zeros(len(inputs)))
    for _ in range(_NEWTON_STEPS):
        chances = probabilities(coefficients @ inputs + offset)
        information = inputs * ((others + own) * chances * (1 - chances)) @ inputs.T
        if np.linalg.det(information) <= 1e-200:
            return None
        covariance = np.linalg.inv(information)
        step = covariance @ inputs @ (own - (others + own) * chances)
        if (length := np.abs(step).max()) < _CONVERGED:
            return symmetric(float(coefficients[-1] + step[-1]), float(covariance[-1, -1]))
        step *= min(_LONGEST_STEP / length, 1)
        while (after := loss(coefficients + step)) > before + 1e-9 * abs(before):
            step /= 2
        coefficients, before = coefficients + step, after
    return None
