"""Epsilon is never under the true value, which formulas that use no Fourier transform on a grid give here."""

import math

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_ndtr, logsumexp

from fedsim.transforms.privacy.accounting import Accountant, Releases


def gaussian_delta(epsilon, mu):
    """Balle and Wang 2018, Theorem 8, for a sensitivity of `mu` standard deviations."""
    first, second = log_ndtr(mu / 2 - epsilon / mu), epsilon + log_ndtr(-mu / 2 - epsilon / mu)
    return math.exp(first) * -math.expm1(second - first)


def sampled_delta(epsilon, rate, steps, noise):
    """Delta is the inverse Laplace transform of M(s)^steps / (s (s + 1)), where M is the moment generating function
    of one step's privacy loss. Along a line through the saddle point its terms do not cancel, however small it is."""
    z = np.linspace(-14, 30, 441)
    loss = np.logaddexp(math.log1p(-rate), math.log(rate) + z / noise - 0.5 / noise**2)
    log_chances = loss - z**2 / 2 - logsumexp(-(z**2) / 2)

    def log_term(s):
        return steps * logsumexp(log_chances + np.multiply.outer(s, loss), axis=-1) - s * epsilon - np.log(s * (s + 1))

    saddle = minimize_scalar(log_term, bounds=(0.01, 100), method="bounded").x
    terms = np.exp(log_term(saddle + 0.05j * np.arange(2000))).real
    return (terms.sum() - terms[0] / 2) * 0.05 / math.pi


def seeded_cases(count, least_delta, most_delta, most_steps):
    rng = np.random.default_rng(count)
    low, high = np.log([least_delta, 1, 0.1]), np.log([most_delta, most_steps, 5])
    return [(delta, int(steps), mu) for delta, steps, mu in np.exp(rng.uniform(low, high, (count, 3))).tolist()]


def assert_bounds_the_gaussian(cases, accountant="prv"):
    for delta, steps, mu in cases:
        epsilon = Accountant(delta, accountant).epsilon([Releases(1.0, steps)], math.sqrt(steps) / mu)
        assert gaussian_delta(epsilon, mu) <= delta, (delta, steps, mu)


@pytest.mark.parametrize("case", [(1e-13, 100, 4), (1e-13, 1000, 1), (1e-13, 10_000, 0.3), (1e-12, 10_000, 4)], ids=str)
def test_a_tiny_delta_is_not_lost_in_rounding(case):
    assert_bounds_the_gaussian([case])


@pytest.mark.parametrize("accountant", ["prv", "rdp"])
def test_every_delta_that_the_schema_allows_is_bounded(accountant):
    ends = [(1e-30, 1, 1), (1e-30, 10**9, 1), (0.5, 3, 4), (0.9999, 3, 12)]
    assert_bounds_the_gaussian(ends + seeded_cases(30, 1e-30, 0.99, 1000), accountant)


@pytest.mark.slow
def test_it_is_bounded_where_rounding_and_delta_are_of_a_size():
    assert_bounds_the_gaussian(seeded_cases(200, 1e-14, 1e-9, 100_000))


def test_the_two_formulas_agree_without_sampling():
    assert sampled_delta(7.5, 1 - 1e-12, 100, 10) == pytest.approx(gaussian_delta(7.5, 1), rel=1e-6, abs=0)


@pytest.mark.parametrize(("rate", "steps", "noise"), [(0.01, 1000, 1), (0.05, 5000, 3), (0.5, 1000, 10)])
@pytest.mark.parametrize("delta", [1e-5, 1e-11, 1e-13])
def test_with_sampling_it_is_bounded_too(rate, steps, noise, delta):
    epsilon = Accountant(delta).epsilon([Releases(rate, steps)], noise)
    assert 0 < sampled_delta(epsilon, rate, steps, noise) <= delta


def test_a_small_delta_keeps_a_tight_figure():
    epsilon = Accountant(1e-10).epsilon([Releases(1.0, 100)], 10)
    assert gaussian_delta(epsilon, 1) <= 1e-10 < gaussian_delta(epsilon - 0.02, 1)
