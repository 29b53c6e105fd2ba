"""Epsilon and noise by Opacus's Rényi accountant, or its PRV accountant (Gopi et al. 2021, arXiv:2106.02848).

`noise` is the noise's standard deviation over the L2 sensitivity of one release.

The values are those of `PRVAccountant.get_epsilon`. That call spends most of its time on Rényi divergences that do
not depend on the number of steps, and on one slow integral. Every round needs an epsilon, so we put its parts together
ourselves. We also allow for rounding errors, which Opacus does not, and which outweigh a very small delta.
"""

import math
import sqlite3
import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from fedsim.common.errors import InputError
from fedsim.common.quiet_opacus import opacus

_ERROR = 0.01
"""Opacus's default. It is added to the estimate, so the value is an upper bound."""
_ROUNDING = 10 * float(np.finfo(np.float64).eps)
"""What rounding may take from delta for each step. Against exact values it took under a tenth of this."""
_FIXED_ROUNDING = 100 * _ROUNDING
"""What rounding may take from delta in the Fourier transforms and the sum over the tail, whatever the steps."""
_MOST_POINTS = 4_000_000
_WIDEST_DOMAIN = 200
_SPREADS, _PIECES = 12, 100
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(12)
_LEAST_NOISE, _MOST_NOISE = 0.1, 1e5
_TOLERANCE = 1e-3
_FURTHER_ORDERS = [1.01, 1.03, *(2**power for power in range(6, 13))]
"""Opacus's orders, 1.1 to 63, cannot show an epsilon under 0.1. These extra ones are too slow with sampling."""


class Releases(NamedTuple):
    """A sequence of Gaussian releases, for an `Accountant` to add up.

    Attributes:
        rate: The probability that a release includes the protected client or row, independently and in secret. Use 1
            where there is no sampling.
        steps: The number of releases.
    """

    rate: float
    steps: int


@dataclass(frozen=True)
class Accountant:
    """Converts between Gaussian noise and epsilon, with Opacus's accountants.

    Throughout, `noise` is the noise multiplier: the standard deviation of the noise, divided by the L2 sensitivity of
    one release.

    Args:
        delta: The delta at which epsilon is stated.
        name: `prv` for the tight accountant of Gopi et al. 2021, or `rdp` for the faster and looser Rényi bound.
    """

    delta: float
    name: Literal["prv", "rdp"] = "prv"

    def epsilon(self, cases: Iterable[Releases], noise: float) -> float:
        """Compute the largest epsilon among some cases, such as one for each client.

        Args:
            cases: The releases of each case. They are not added together.
            noise: The noise multiplier.

        Returns:
            An upper bound on epsilon. It is infinite if there are releases and no noise.
        """
        largest = 0.0  # the cheap Rényi bound rules most cases out
        for bound, case in sorted(
            ((_renyi_epsilon(case, noise, self.delta), case) for case in set(cases)), reverse=True
        ):
            if bound > largest:
                largest = max(largest, _tight_epsilon(case, noise, self.delta) if self.name == "prv" else bound)
        return largest

    def is_within(self, budget: float, case: Releases, noise: float) -> bool:
        """Say whether some releases stay within a budget.

        Args:
            budget: The largest epsilon allowed.
            case: The releases.
            noise: Their noise multiplier.

        Returns:
            Whether their epsilon is at most `budget`.
        """
        return _renyi_epsilon(case, noise, self.delta) <= budget or self.epsilon([case], noise) <= budget

    def composed(self, kinds: Collection[tuple[Releases, float]]) -> float:
        """Compute the epsilon of several kinds of release together.

        Args:
            kinds: Pairs of releases and their noise multiplier.

        Returns:
            The lower of two upper bounds on the total epsilon.
        """
        if not kinds:
            return 0.0
        least = min(noise for _, noise in kinds)
        alike = Releases(max(case.rate for case, _ in kinds), sum(case.steps for case, _ in kinds))
        bound = self.epsilon([alike], least)  # as if all had the least noise and the highest rate
        if len(kinds) == 1 or not math.isfinite(bound):
            return bound
        orders = opacus().accountants.RDPAccountant.DEFAULT_ALPHAS
        total = sum(case.steps * _divergences(case.rate, noise)[1][: len(orders)] for case, noise in kinds)
        return min(bound, _epsilon_of(orders, total, self.delta))

    def noise_for(self, budget: float, cases: Iterable[Releases]) -> float:
        """Find the smallest noise multiplier, to within 0.2%, that keeps every case within a budget.

        Args:
            budget: The largest epsilon allowed.
            cases: The releases of each case. They are not added together.

        Returns:
            The noise multiplier.

        Raises:
            ValueError: If no noise gives an epsilon this small.
        """
        noise = 0.0
        for case in sorted(set(cases), key=lambda case: (-(case.rate**2) * case.steps, case)):
            if not noise or not self.is_within(budget, case, noise):
                noise = max(noise, self._least_noise(budget, case))
        return noise

    def _least_noise(self, budget: float, case: Releases) -> float:
        from scipy.optimize import brentq

        def excess(logarithm: float) -> float:
            return math.log(max(self.epsilon([case], math.exp(logarithm)), 1e-12) / budget)

        low = high = 0.0
        while excess(high) > 0:
            low, high = high, high + 1
            if high > math.log(_MOST_NOISE):
                raise ValueError(f"no noise lets the accountant show an epsilon this small at delta {self.delta:g}")
        while excess(low) <= 0:
            low, high = low - 0.5, low
            if low < math.log(_LEAST_NOISE):
                return math.exp(high)
        noise = math.exp(brentq(excess, low, high, xtol=_TOLERANCE / 4))
        while True:  # the root may lie on either side; five digits read well in the resolved scenario
            noise = float(f"{noise * (1 + _TOLERANCE / 2):.5g}")
            if self.epsilon([case], noise) <= budget:
                return noise


@lru_cache(maxsize=100_000)
def _tight_epsilon(releases: Releases, noise: float, delta: float) -> float:
    """Where the PRV accountant would need too fine a grid, or breaks down, this is the looser Rényi bound."""
    bound = _renyi_epsilon(releases, noise, delta)
    if bound > _WIDEST_DOMAIN or noise < _LEAST_NOISE:
        return bound
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            tight = _prv_epsilon(releases, noise, delta)
    except (ValueError, RuntimeError, IndexError):
        return bound
    return tight if 0 < tight < bound else bound


@lru_cache(maxsize=10_000)
def _divergences(rate: float, noise: float) -> tuple[Any, Any]:
    """Opacus's orders, and one release's Rényi divergence at each."""
    orders = opacus().accountants.RDPAccountant.DEFAULT_ALPHAS + _FURTHER_ORDERS * (rate == 1)
    compute_rdp = opacus().accountants.analysis.rdp.compute_rdp
    # With hardly any noise the series for sampling does not settle. Leaving sampling out is always safe.
    return orders, compute_rdp(q=rate if noise >= _LEAST_NOISE else 1.0, noise_multiplier=noise, steps=1, orders=orders)


@lru_cache(maxsize=100_000)
def _renyi_epsilon(releases: Releases, noise: float, delta: float) -> float:
    if not releases.steps:
        return 0.0
    if noise < 1e-100:
        return math.inf
    orders, divergences = _divergences(releases.rate, noise)
    return _epsilon_of(orders, divergences * releases.steps, delta)


def _epsilon_of(orders: Any, divergences: Any, delta: float) -> float:
    get_privacy_spent = opacus().accountants.analysis.rdp.get_privacy_spent
    with warnings.catch_warnings(action="ignore"):  # of an order at the end of the list, where the bound holds too
        return max(float(get_privacy_spent(orders=orders, rdp=divergences, delta=delta)[0]), 0.0)


def _prv_epsilon(releases: Releases, noise: float, delta: float) -> float:
    from scipy.fft import next_fast_len

    prv = opacus().accountants.analysis.prv
    slack, count = delta / 1000, releases.steps
    # Composing raises a Fourier transform to the power `count`, which multiplies its rounding errors by as much.
    # The grid's own errors use about half of `slack`, so the rest covers rounding until rounding is the larger.
    allowance = max(slack, _FIXED_ROUNDING + count * _ROUNDING)
    if allowance > delta / 2:
        return math.inf
    whole, single = _renyi_epsilon(releases, noise, slack / 4), Releases(releases.rate, 1)
    reach = max(whole, _renyi_epsilon(single, noise, slack / (8 * count)), _ERROR) + 3
    mesh = _ERROR / math.sqrt(count * math.log(12 / slack) / 2)
    if 2 * reach / mesh > _MOST_POINTS or reach > _WIDEST_DOMAIN:
        return math.inf
    half = next_fast_len(math.ceil(reach / mesh) + 1, real=True)  # a length whose Fourier transform is quick
    domain = prv.Domain((1 - half) * mesh, half * mesh, 2 * half)
    edges = ((np.arange(2 * half + 1) - half + 0.5) * mesh).clip(domain.t_min, domain.t_max)
    chances, least = np.zeros(len(edges)), np.searchsorted(edges, np.log1p(-releases.rate))
    chances[least:] = prv.PoissonSubsampledGaussianPRV(releases.rate, noise).cdf(edges[least:])
    masses = np.diff(chances) / (chances[-1] - chances[0])
    shift = _mean_loss(releases.rate, noise, domain.t_min, domain.t_max) - (domain.ts * masses).sum()
    if not abs(shift) < mesh / 2:
        return math.inf
    step = prv.DiscretePRV(masses, domain.shift_right(shift))
    return float(prv.compose_heterogeneous([step], [count]).compute_epsilon(delta, allowance, _ERROR)[2])


def _mean_loss(rate: float, noise: float, least: float, most: float) -> float:
    """Compute the mean privacy loss of one release, given that the loss lies between these bounds.

    An output x has the loss log(1 - rate + rate * exp((2 x - 1) / (2 noise^2))). x is normal about 1 with probability
    `rate`, and otherwise about 0. Each case is integrated by Gauss-Legendre quadrature, in short pieces.
    """
    with_unit, without = np.log(rate), np.log1p(-rate)
    bounds = noise**2 * (np.log((np.exp([least, most]) - (1 - rate)).clip(min=0)) - with_unit) + 0.5
    total = mass = 0.0
    for centre, chance in ((0, 1 - rate), (1, rate)):
        first, last = ((bounds - centre) / noise).clip(-_SPREADS, _SPREADS)
        edges = np.linspace(first, last, _PIECES + 1)
        draws = edges[:-1, None] + np.diff(edges)[:, None] * (_NODES + 1) / 2
        weights = chance * np.diff(edges)[:, None] * _NODE_WEIGHTS * np.exp(-(draws**2) / 2)
        losses = np.logaddexp(without, with_unit + (centre + noise * draws - 0.5) / noise**2)
        total, mass = total + (weights * losses).sum(), mass + weights.sum()
    return float(total / mass)


class Ledger:
    """The privacy spent so far, as a count of rounds under each name.

    It is stored apart from the checkpoint, because resuming from an earlier round must not refund anything.
    """

    def __init__(self, path: Path, must_exist: bool = False) -> None:
        self._path = path
        try:
            if must_exist and not path.is_file():
                raise sqlite3.DatabaseError("it is missing")
            with closing(sqlite3.connect(path)) as database, database:
                if not must_exist:
                    database.execute("CREATE TABLE IF NOT EXISTS spent (name TEXT PRIMARY KEY, rounds INTEGER)")
                self.rounds: Counter[str] = Counter(dict(database.execute("SELECT name, rounds FROM spent")))
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"{path}: the record of the privacy spent cannot be read ({error}), so epsilon would be too low. "
                "Restore the latest copy of it."
            ) from None

    def charge(self, names: Collection[str]) -> None:
        """Add one round for each name. The change is on disk when this returns."""
        with closing(sqlite3.connect(self._path, timeout=60)) as database, database:
            database.executemany(
                "INSERT INTO spent VALUES (?, 1) ON CONFLICT (name) DO UPDATE SET rounds = rounds + 1",
                [(name,) for name in names],
            )
        self.rounds.update(names)
