"""The signed trends, their combination with the paper's statistic, and the effect size."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedsim.clients.independence.moments import correlation, site_moments
from fedsim.clients.independence.sample import Sample, Variable
from fedsim.clients.independence.trends import site_trends
from fedsim.strategies.fedit import independence_test
from fedsim.strategies.fedit.combination import combined
from fedsim.strategies.fedit.effect import effects


def sample(x, y, strata=None):
    x, y = (Variable(np.array(side, float)[:, None], [0]) for side in (x, y))
    return Sample(x, y, np.zeros(len(x.values), int) if strata is None else np.array(strata))


def test_a_trend_by_hand():
    # Centred ranks are (-3, -1, 1, 3) / 8 and (-1, -3, 3, 1) / 8: products sum to 12 / 64, and squares to 20 / 64.
    # Over all shuffles the variance is (20 / 64)^2 / 3.
    trend, squares = site_trends(sample([1, 2, 3, 4], [2, 1, 4, 3]), 0, key=0)
    np.testing.assert_allclose(trend[[0, 1, 3]], [20 / 64, (20 / 64) ** 2 / 3, 12 / 64])
    # The bends are 3 (4, -4, -4, 4) / 64 and its opposite. Neither goes with the other side's ranks.
    bends = (4 * (12 / 64) ** 2) ** 2
    # The cubics are c (9, 43, -43, -9) and c (43, 9, -9, -43). Each goes with the other, and with the other's ranks.
    c = 0.6 / 128
    cubics = (4 * 9 * 43 * c**2) ** 2 + 2 * (2 * (3 * 43 + 9) / 8 * c) ** 2
    assert squares[3] == pytest.approx((12 / 64) ** 2 + bends + cubics)


def test_the_variance_is_that_of_all_the_shuffles_within_strata():
    x, y, strata = [1, 2, 2, 5, 3, 1], np.array([4, 4, 1, 2, 7, 9]), [0, 0, 0, 0, 1, 1]
    orders = itertools.product(itertools.permutations(range(4)), itertools.permutations([4, 5]))
    values = [site_trends(sample(x, y[[*a, *b]], strata), 0, key=0)[0, 3] for a, b in orders]
    assert site_trends(sample(x, y, strata), 0, key=0)[0, 1] == pytest.approx(np.var(values))


def test_the_shared_trend_of_binary_columns_is_mantel_and_haenszels():
    tables = pytest.importorskip("statsmodels.stats.contingency_tables")
    sites = np.random.default_rng(0).random((5, 2, 15)) < 0.5
    _, variance, _, trend = sum(site_trends(sample(*site), 0, key=0) for site in sites)[0]
    counts = [stats.contingency.crosstab(*site).count for site in sites]
    assert trend**2 / variance == pytest.approx(tables.StratifiedTable(counts).test_null_odds().statistic)


def test_the_trends_have_the_shuffles_of_the_moments():
    # For two binary columns T is the size of the trend, but for a factor.
    rows = sample(*np.random.default_rng(0).random((2, 40)) < 0.4)
    t, trend = correlation(site_moments(rows, 30, "sine", key=7)), site_trends(rows, 30, key=7)[0, 3:]
    np.testing.assert_allclose(t, np.abs(trend) * 12 * 40 / (40**2 - 1), atol=1e-12)


def test_the_combination_by_hand():
    # T has the scores (-1, -1, 1, 1). The shared trend has the cube roots (4, 0, 0, 0), so mean 1 and variance 3.
    # The squares do not vary, and score 0.
    trends = np.array([[0, 1, 0, -8, 0, 0, 0], [0, 0, 0, 5, 5, 5, 5]], float)
    np.testing.assert_allclose(combined(np.array([0.1, 0.1, 0.3, 0.3]), trends), [3**0.5 + 0.3, 0, 1, 1])


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.lists(st.integers(10, 40), min_size=1, max_size=4))
def test_the_effect_is_a_weighted_mean_of_scipys_spearman(seed, sizes):
    rng = np.random.default_rng(seed)
    sites = [(np.arange(n) // 2, rng.permutation(n) // 3) for n in sizes]
    weights = [np.std(stats.rankdata(x)) * np.std(stats.rankdata(y)) / len(x) for x, y in sites]
    result = independence_test(sites, permutations=1)
    assert result.effect == pytest.approx(np.average([stats.spearmanr(*site)[0] for site in sites], weights=weights))
    assert -1 <= result.effect_interval[0] < result.effect < result.effect_interval[1] <= 1
    mirrored = independence_test([(-x, y) for x, y in sites], permutations=1)
    assert np.negative(mirrored.effect_interval[::-1]) == pytest.approx(result.effect_interval, abs=0.01)


def test_the_interval_of_matched_pairs_is_wilsons():
    # 15 of 20 pairs agree, so the correlation is 2 * 0.75 - 1.
    sites = [([0, 1], [0, 1])] * 15 + [([0, 1], [1, 0])] * 5
    shares = np.array(stats.binomtest(15, 20).proportion_ci(method="wilson"))
    pairs = np.repeat(np.arange(20), 2)
    (found,) = effects(site_trends(sample(*np.hstack(sites), pairs), 0, key=0))
    np.testing.assert_allclose(found, [0.5, *(2 * shares - 1)], atol=0.005)


@pytest.mark.slow
def test_the_interval_holds_the_correlation_of_rare_values():
    # Both have the share 0.1, and both are 1 in 0.04 of the rows: (0.04 - 0.01) / 0.09 is a third.
    rng, held = np.random.default_rng(0), 0
    for cells in rng.choice(4, (400, 300), p=[0.84, 0.06, 0.06, 0.04]):
        low, high = independence_test([divmod(cells, 2)], permutations=1).effect_interval
        held += low <= 1 / 3 <= high
    assert 370 <= held <= 396


def test_a_perfect_correlation_has_an_interval():
    result = independence_test([(np.arange(20), np.arange(20))], permutations=1)
    # The variance is 1 / 19, so the lower end is (1 - c) / (1 + c) with c = 1.96^2 / 19.
    assert (result.effect, *result.effect_interval) == pytest.approx((1, 0.6636, 1), abs=1e-4)


def test_a_category_means_the_same_at_sites_that_meet_it_in_another_order():
    rng, sites = np.random.default_rng(0), []
    for _ in range(30):
        arm = rng.permutation(np.repeat(["placebo", "low", "high"], 4))
        sites.append((np.c_[rng.normal(size=12), arm.astype(object)], rng.normal(size=12) - 0.7 * (arm == "low")))
    result = independence_test(sites, permutations=99)
    assert (result.pvalue, result.effect_of) == (0.01, "column 1 of x = low and y")
    assert result.effect_interval[1] < 0
