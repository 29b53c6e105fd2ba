import math
import subprocess
import sys

import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from fedsim.common.quiet_opacus import opacus
from fedsim.transforms.privacy.accounting import Accountant, Releases

PRV = Accountant(1e-5)
pytestmark = pytest.mark.filterwarnings("ignore:Optimal order")


def direct(kind, noise, rate, steps):
    accountant = opacus().accountants.create_accountant(kind)
    accountant.history = [(noise, rate, steps)]
    return accountant.get_epsilon(1e-5)


@pytest.mark.parametrize(("kind", "about"), [("prv", 7.06), ("rdp", 7.90)])
def test_epsilon_is_that_of_a_direct_call_to_opacus(kind, about):
    epsilon = Accountant(1e-5, kind).epsilon([Releases(0.1, 100)], 1.0)
    assert epsilon == pytest.approx(direct(kind, 1.0, 0.1, 100), rel=1e-8)  # the error that its own integral allows
    assert epsilon == pytest.approx(about, abs=0.005)


@pytest.mark.parametrize(("noise", "count"), [(5, 50), (1, 1), (30, 1), (0.5, 20), (0.2, 40), (0.01, 1)])
def test_without_sampling_it_bounds_the_exact_epsilon_of_a_gaussian(noise, count):
    mu = math.sqrt(count) / noise  # Balle and Wang 2018, Theorem 8
    exact = brentq(lambda e: norm.cdf(mu / 2 - e / mu) - math.exp(e + norm.logcdf(-mu / 2 - e / mu)) - 1e-5, 0, 1e5)
    assert exact <= PRV.epsilon([Releases(1.0, count)], noise) <= (exact + 0.02 if exact < 100 else 1.2 * exact)


def test_no_release_spends_nothing_and_no_noise_spends_everything():
    assert PRV.epsilon([], 1.0) == PRV.epsilon([Releases(0.1, 0)], 1.0) == 0
    assert PRV.epsilon([Releases(0.1, 1)], 0.0) == math.inf
    assert PRV.epsilon([Releases(0.1, 1)], 1e-9) > 1e15


def test_the_largest_is_found_among_cases_that_do_not_dominate_each_other():
    cases = [Releases(0.1, 100), Releases(1.0, 2), Releases(0.1, 3)]
    assert PRV.epsilon(cases, 1.0) == max(PRV.epsilon([case], 1.0) for case in cases)


def test_the_noise_found_is_the_least_that_serves_every_case():
    cases = [Releases(1.0, 4), Releases(1.0, 9)]
    noise = PRV.noise_for(2.0, cases)
    assert PRV.epsilon(cases, noise) <= 2.0 < PRV.epsilon(cases, noise * 0.998)
    with pytest.raises(ValueError, match="no noise lets"):
        PRV.noise_for(1e-4, cases)


@pytest.mark.slow
def test_importing_opacus_leaves_the_root_logger_alone():
    code = "import logging; from fedsim.common.quiet_opacus import opacus; opacus(); assert not logging.root.handlers"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_without_sampling_the_renyi_bound_reaches_a_small_epsilon():
    renyi, case = Accountant(1e-5, "rdp"), [Releases(1, 10)]
    assert 0.0199 < renyi.epsilon(case, renyi.noise_for(0.02, case)) <= 0.02
