"""The loss-threshold test of membership (Yeom et al. 2018, arXiv:1709.01604), and what epsilon allows it."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def measure_advantage(members: Floats, others: Floats) -> tuple[float, float]:
    """From as many losses of each: the true minus the false positive rate, and half of its 95% interval.

    The threshold is chosen on one half of the rows and tried on the other, so that choosing it flatters nothing.
    """
    candidates = np.concatenate([members[::2], others[::2]])
    below = [np.searchsorted(np.sort(losses[::2]), candidates, side="right") for losses in (members, others)]
    threshold, tried = candidates[np.argmax(below[0] - below[1])], len(members[1::2])
    called = np.array([np.count_nonzero(losses[1::2] <= threshold) for losses in (members, others)])
    smoothed = (called + 1) / (tried + 2)  # so that a rate of 0 or 1 still has a width
    return float(called[0] - called[1]) / tried, 1.96 * math.sqrt(smoothed @ (1 - smoothed) / (tried + 2))


def advantage_bound(epsilon: float, delta: float, steps: int = 1) -> float:
    """No test does better between data sets that are so many additions or removals apart."""
    if epsilon * steps > 50:
        return 1.0
    ratio, slack = math.exp(epsilon * steps), delta * sum(math.exp(epsilon * step) for step in range(steps))
    return min((ratio - 1 + 2 * slack) / (ratio + 1), 1.0)
