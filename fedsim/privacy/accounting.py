"""Epsilon and noise for repeated Gaussian releases, by Opacus's Rényi accountant.

A noise multiplier is the standard deviation of the noise over the L2 sensitivity of one release. `sample_rate` is
the chance that the protected unit is in a release, drawn independently and in secret; otherwise leave it at 1.
"""

import warnings
from functools import cache

from fedsim.quiet_opacus import opacus

# Opacus's own orders run from 1.1 to 63, which cannot show an epsilon under 0.1 and is loose for very large ones.
_ORDERS = [1.01, 1.03, *(1 + tenth / 10 for tenth in range(1, 100)), *range(11, 64), *(2**n for n in range(6, 13))]
_LEAST_NOISE, _MOST_NOISE = 1e-3, 1e7
_TOLERANCE = 1e-4


def epsilon_spent(noise_multiplier: float, delta: float, releases: int, sample_rate: float = 1.0) -> float:
    if not releases:
        return 0.0
    accountant = opacus().accountants.RDPAccountant()
    accountant.history = [(noise_multiplier, sample_rate, releases)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order is the")  # the bound holds at any order
        return max(float(accountant.get_epsilon(delta, alphas=_ORDERS)), 0.0)


@cache
def noise_for_epsilon(epsilon: float, delta: float, releases: int, sample_rate: float = 1.0) -> float:
    """The least noise multiplier, to within 0.01%, that spends at most `epsilon`. Raises ValueError if none does."""
    low, high = _LEAST_NOISE, _MOST_NOISE
    if (least := epsilon_spent(high, delta, releases, sample_rate)) > epsilon:
        raise ValueError(f"the accountant cannot show an epsilon under {least:.2g} at delta {delta:g}")
    # Opacus's own search stops within 0.01 of the target, which is far from a small one.
    while high > low * (1 + _TOLERANCE):
        middle = (low * high) ** 0.5
        if epsilon_spent(middle, delta, releases, sample_rate) > epsilon:
            low = middle
        else:
            high = middle
    return high
