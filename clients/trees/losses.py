"""The first and second derivatives of each loss, for margins of shape (outputs, rows).

They are rounded to a binary grid. Sums of them in float64 are then exact, and so the same in any order.
"""

import numpy as np
from numpy.typing import NDArray

from fedsim.clients.statistics.base import Floats
from fedsim.clients.trees.columns import Integers

Derivatives = tuple[Floats, Floats]

GRID = 2.0**-24
"""A float64 holds every multiple of it up to 2^29, which is over 500 million rows."""
_LARGEST_LOG_HAZARD = 12


def on_grid(values: Floats) -> Floats:
    return np.rint(values / GRID) * GRID


def squared_error(margins: Floats, y: Floats, unit: float) -> Derivatives:
    """The squared error's derivatives, in a unit near the label's SD, so that the grid suits labels of any size."""
    return (margins - y) / unit, np.ones_like(margins)


def logistic(margins: Floats, is_positive: NDArray[np.bool_]) -> Derivatives:
    chances = 1 / (1 + np.exp(np.minimum(-margins, 700)))
    return chances - is_positive, chances * (1 - chances)


def softmax(margins: Floats, y: Integers) -> Derivatives:
    """The gradient of the cross-entropy, and the diagonal of its Hessian."""
    chances = np.exp(margins - margins.max(axis=0))
    chances /= chances.sum(axis=0)
    return chances - (y == np.arange(len(margins))[:, None]), chances * (1 - chances)


def relative_hazards(margins: Floats) -> Floats:
    return on_grid(np.exp(margins.clip(-_LARGEST_LOG_HAZARD, _LARGEST_LOG_HAZARD)))


def baseline_hazards(events: Floats, hazards: Floats) -> Floats:
    """From the pooled events and relative hazards of each interval: Breslow's sums of d / S and of d / S^2 up to it.

    S is the relative hazard of all the rows that reach the interval, and d its events.
    """
    at_risk = np.maximum(hazards[::-1].cumsum()[::-1], GRID)
    return np.stack([events / at_risk, events / at_risk**2]).cumsum(axis=1)


def cox(margins: Floats, events: Floats, baseline: Floats) -> Derivatives:
    """Cox's partial likelihood over all the sites' rows. `baseline` has those two sums at each row's time."""
    hazards = relative_hazards(margins)
    return hazards * baseline[0] - events, hazards * baseline[0] - hazards**2 * baseline[1]
