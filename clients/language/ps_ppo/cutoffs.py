"""Where to cut a rollout. A law is the chance that each position is kept: 1 at first, and never rising."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq
from sklearn.isotonic import isotonic_regression

Law = NDArray[np.float64]


def keep_probabilities(importance: ArrayLike, budget: float, floor: float = 0.02, pin_first: bool = True) -> Law:
    """The law that keeps `budget` tokens on average, and has the least sum of importance / probability.

    No probability falls under `floor`. Without `pin_first`, a rollout may be dropped whole.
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
    """How many tokens each rollout keeps."""
    cutoffs: list[int] = (law > rng.random((rollouts, 1))).sum(axis=1).tolist()
    return cutoffs


def _meeting(budget: float, family: Callable[[float], Law], highest: float) -> Law:
    """The member that sums to the budget, of a family whose sum grows with its parameter."""
    if family(0.0).sum() >= budget:
        return family(0.0)
    return family(brentq(lambda value: family(value).sum() - budget, 0.0, highest, xtol=1e-30, maxiter=1000))
