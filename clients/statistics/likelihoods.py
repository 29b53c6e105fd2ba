"""Log-likelihoods with their first two derivatives, on one site's rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, gammaln, logit, logsumexp

from fedsim.clients.statistics.base import Floats

_OWN_STEPS = 25


class Likelihood(NamedTuple):
    value: float
    score: Floats
    information: Floats
    weight: float
    """The information about an intercept, which shows what counts as little information about anything else."""
    pearson: float = 0.0
    """The sum of the squared Pearson residuals."""

    @classmethod
    def flat(cls, terms: int) -> "Likelihood":
        return cls(0.0, np.zeros(terms), np.zeros((terms, terms)), 0.0)


class Family(ABC):
    """An exponential family with its canonical link."""

    @abstractmethod
    def by_row(self, y: Floats, linear: Floats) -> tuple[Floats, Floats, Floats]:
        """Each row's log-likelihood, residual and variance."""

    @abstractmethod
    def best_intercept(self, y: Floats, linear: Floats) -> float | None:
        """Find the best intercept, or None where it is infinite, as at a site with no events."""

    def likelihood(self, x: Floats, y: Floats, linear: Floats, has_own_intercept: bool) -> Likelihood:
        """With its own intercept, a site sets that to its best value and sends the profile likelihood.

        The other estimates and their standard errors are then those of a pooled fit with a term for each site.
        """
        intercept = self.best_intercept(y, linear) if has_own_intercept and len(y) else 0.0
        if intercept is None or not len(y):
            return Likelihood.flat(x.shape[1])
        values, residuals, variances = self.by_row(y, linear + intercept)
        variances = variances.clip(min=1e-300)
        if has_own_intercept:
            x = x - np.average(x, axis=0, weights=variances)
        pearson = (residuals**2 / variances).clip(max=1e9).sum()
        return Likelihood(values.sum(), residuals @ x, x.T @ (variances[:, None] * x), variances.sum(), pearson)


class Gaussian(Family):
    """The normal likelihood at a variance of 1, without its constant. The server estimates the variance."""

    def by_row(self, y: Floats, linear: Floats) -> tuple[Floats, Floats, Floats]:
        return -((y - linear) ** 2) / 2, y - linear, np.ones_like(y)

    def best_intercept(self, y: Floats, linear: Floats) -> float:
        return float(np.mean(y - linear))


class Binomial(Family):
    def by_row(self, y: Floats, linear: Floats) -> tuple[Floats, Floats, Floats]:
        sign = 2 * y - 1
        return -np.logaddexp(0, -sign * linear), sign * expit(-sign * linear), expit(linear) * expit(-linear)

    def best_intercept(self, y: Floats, linear: Floats) -> float | None:
        if y.min() == y.max():
            return None
        low, high = logit(y.mean()) - linear.max() - 1, logit(y.mean()) - linear.min() + 1
        return float(brentq(lambda a: self.by_row(y, linear + a)[1].sum(), low, high, xtol=1e-14, disp=False))


class Poisson(Family):
    def by_row(self, y: Floats, linear: Floats) -> tuple[Floats, Floats, Floats]:
        mean = np.exp(linear)
        return y * linear - mean - gammaln(y + 1), y - mean, mean

    def best_intercept(self, y: Floats, linear: Floats) -> float | None:
        return float(np.log(y.sum()) - logsumexp(linear)) if y.any() else None


FAMILIES: dict[str, Family] = {"gaussian": Gaussian(), "binomial": Binomial(), "poisson": Poisson()}


def partial_likelihood(x: Floats, time: Floats, event: Floats, linear: Floats) -> Likelihood:
    """Compute Cox's partial likelihood over these rows' own risk sets, with Efron's treatment of ties.

    Of d events at one time, number l (from 0) has the risk set less l/d of each of those d rows.
    """
    if not event.any():
        return Likelihood.flat(x.shape[1])
    order = np.argsort(time, kind="stable")
    x, time, died, linear = (x - x.mean(axis=0))[order], time[order], event[order] > 0, (linear - linear.max())[order]
    risk = np.exp(linear)
    weighted = np.column_stack([risk, risk[:, None] * x])

    times, first, group, ties = np.unique(time[died], return_index=True, return_inverse=True, return_counts=True)
    share = (np.arange(len(group)) - first[group]) / ties[group]
    at_risk = np.cumsum(weighted[::-1], axis=0)[::-1][time.searchsorted(times)]
    sums = at_risk[group] - share[:, None] * np.add.reduceat(weighted[died], first)[group]
    total, means = sums[:, 0], sums[:, 1:] / sums[:, :1]

    # Each row's expected number of events, through which the information needs no matrix for each risk set.
    expected = np.append(0, np.cumsum(np.add.reduceat(1 / total, first)))[times.searchsorted(time, "right")]
    expected[died] -= np.add.reduceat(share / total, first)[group]
    information = x.T @ ((risk * expected)[:, None] * x) - means.T @ means
    return Likelihood((linear[died] - np.log(total)).sum(), (x[died] - means).sum(axis=0), information, len(group))


def best_fit(likelihood: Callable[[Floats], Likelihood], start: Floats) -> tuple[Floats, Floats]:
    """One site's own coefficients and their variances, by Newton's method.

    A term that these rows do not determine, because it is constant, collinear or separated here, has infinite variance.
    """
    coefficients, here = start, likelihood(start)
    inverse = first_inverse = np.linalg.pinv(here.information, 1e-10, hermitian=True)
    has_estimate = np.isclose(np.diag(inverse @ here.information), 1) & (
        np.diag(here.information) > 1e-10 * here.weight
    )
    step = inverse @ here.score
    for _ in range(_OWN_STEPS):
        if step @ here.information @ step < 1e-9 * min(here.weight, 1):
            break
        there = likelihood(coefficients + step)
        if there.value >= here.value and np.isfinite(there.information).all():
            coefficients, here = coefficients + step, there
            inverse = np.linalg.pinv(here.information, 1e-14, hermitian=True)
            step = inverse @ here.score
        else:
            step = step / 2
    variances = np.diag(inverse)
    has_estimate &= (variances > 0) & (variances < 1e4 * np.diag(first_inverse))
    return coefficients, np.where(has_estimate, variances, np.inf)
