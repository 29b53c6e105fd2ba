"""Where to cut a completion. A law is the probability that each position is kept. It starts at 1, and never rises."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq
from sklearn.isotonic import isotonic_regression

Law = NDArray[np.float64]


def keep_probabilities(importance: ArrayLike, budget: float, floor: float = 0.02, pin_first: bool = True) -> Law:
    """The optimal probability of keeping each position of a completion, for a budget of tokens.

    The probabilities never rise with the position, sum to the budget, and minimise the sum of importance / probability.

    Args:
        importance: A number for each position, from 0 up.
        budget: The mean number of tokens to keep.
        floor: The lowest probability allowed.
        pin_first: Whether the first token is always kept. Otherwise a whole completion may be dropped.

    Raises:
        ValueError: If the floor alone exceeds the budget.

    Examples:
        >>> from fedsim.clients.language.ps_ppo import keep_probabilities
        >>> keep_probabilities([16, 1, 7, 1], budget=2).round(2).tolist()
        [1.0, 0.4, 0.4, 0.2]
    """
    weights = np.asarray(importance, np.float64) + 1e-12
    if budget >= len(weights):
        return np.ones(len(weights))
    pinned = np.ones(int(pin_first))
    if budget < (least := least_budget(len(weights), floor) if pin_first else len(weights) * floor):
        raise ValueError(f"a budget of {budget:g} is under the {least:g} tokens that the floor alone keeps")
    shape = np.sqrt(isotonic_regression(weights[len(pinned) :], increasing=False))
    return _meeting(budget, lambda factor: np.r_[pinned, np.clip(factor * shape, floor, 1)], 2 / shape[-1])


def least_budget(length: int, floor: float) -> float:
    return 1 + (length - 1) * floor


def exponential_law(length: int, budget: float) -> Law:
    """A baseline: each position is kept with a fixed share of the last one's chance."""
    if budget >= length:
        return np.ones(length)
    return _meeting(budget, lambda ratio: ratio ** np.arange(length, dtype=np.float64), 1.0)


def fixed_prefix(length: int, budget: float) -> Law:
    """A biased baseline: later tokens never train."""
    return (np.arange(length) < int(budget)).astype(np.float64)


def draw_cutoffs(law: Law, rollouts: int, rng: np.random.Generator) -> list[int]:
    """Draw how many tokens each completion keeps.

    Args:
        law: The probability of keeping each position, from `keep_probabilities`.
        rollouts: The number of completions.
        rng: The generator to draw with.

    Examples:
        >>> import numpy as np
        >>> from fedsim.clients.language.ps_ppo import draw_cutoffs
        >>> draw_cutoffs(np.array([1.0, 1.0, 0.0]), 3, np.random.default_rng(0))
        [2, 2, 2]
    """
    cutoffs: list[int] = (law > rng.random((rollouts, 1))).sum(axis=1).tolist()
    return cutoffs


def _meeting(budget: float, family: Callable[[float], Law], highest: float) -> Law:
    """Find the law that sums to the budget, in a family whose sum grows with its parameter."""
    if family(0.0).sum() >= budget:
        return family(0.0)
    return family(brentq(lambda value: family(value).sum() - budget, 0.0, highest, xtol=1e-30, maxiter=1000))
