"""The sites' weights in FedIT's variants M and ML, from their moments on the selection rows."""

from typing import Literal

import numpy as np

from fedsim.clients.independence.moments import correlation
from fedsim.clients.independence.sample import Floats

Variant = Literal["combined", "S", "M", "ML"]

SELECTING = "M", "ML"
"""The variants that set rows aside to choose weights on."""
MOST_SITES_FOR_M = 12
_STEPS = 100


def too_many_for_m(sites: int) -> str:
    return f"M tries every subset of the sites, so it takes at most {MOST_SITES_FOR_M}, not {sites:,}. Use S or ML."


def choose_weights(variant: Variant, moments: Floats) -> Floats:
    """`moments` has six numbers for each site. They are zero for a site that is left out, and so is its weight."""
    weights, is_used = np.zeros(len(moments)), moments[:, 0] > 0
    if is_used.any():
        weights[is_used] = (best_subset if variant == "M" else ascend)(moments[is_used])
    return weights


def best_subset(moments: Floats) -> Floats:
    """The non-empty subset with the largest T. A tie goes to the largest subset, whatever the sites' order."""
    subsets = (np.arange(1, 2 ** len(moments))[:, None] >> np.arange(len(moments)) & 1).astype(np.float64)
    statistics = correlation(subsets @ moments)[:, 0]
    return np.asarray(subsets[statistics >= statistics.max() - 1e-12].max(axis=0))


def ascend(moments: Floats) -> Floats:
    """w = sigmoid(theta), after gradient ascent on T from theta = 0, with the authors' cosine schedule."""
    theta = np.zeros(len(moments))
    for step in range(_STEPS):
        weights = _sigmoid(theta)
        rate = 0.001 + 0.099 * (1 + np.cos(np.pi * step / _STEPS)) / 2
        theta += rate * weights * (1 - weights) * (moments @ _gradient(weights @ moments))
    return _sigmoid(theta)


def _sigmoid(theta: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-theta)))


def _gradient(sums: Floats) -> Floats:
    """The gradient of T = c / sqrt(ab) in the six sums, where c = n uv - u v, a = n uu - u^2 and b = n vv - v^2."""
    n, u, v, uu, vv, uv = sums.tolist()
    c, a, b = n * uv - u * v, n * uu - u * u, n * vv - v * v
    of_c, of_a, of_b = np.array([[uv, -v, -u, 0, 0, n], [uu, -2 * u, 0, n, 0, 0], [vv, 0, -2 * v, 0, n, 0]])
    return np.asarray((of_c - c / 2 * (of_a / a + of_b / b)) / np.sqrt(a * b))
