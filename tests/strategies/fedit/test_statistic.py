"""The mathematics, against slow and plain references."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import pdist

from fedsim.clients.independence import moments
from fedsim.clients.independence.baselines import kernel_products, pooled_spearman, spearman_within
from fedsim.clients.independence.moments import correlation, directions, features, permutation_p, site_moments
from fedsim.clients.independence.sample import Sample, Variable, indicators, mid_ranks, prepare
from fedsim.common.randomness import stream
from fedsim.strategies.fedit.baselines import gamma_test
from fedsim.strategies.fedit.findings import adjusted
from fedsim.strategies.fedit.weighting import ascend, choose_weights


def variable(values, categories=0):
    table = np.asarray(values, float).reshape(len(values), -1)
    return Variable(table, [categories] * table.shape[1])


def sample(n, seed=0, slope=0.5):
    x, noise = np.random.default_rng(seed).normal(size=(2, n))
    return Sample(variable(x), variable(slope * x + noise), np.zeros(n, int))


def canonical_ranks(p, q):
    left, _, right = np.linalg.svd(p.T @ q)
    return stats.rankdata(p @ left[:, 0]) / len(p), stats.rankdata(q @ right[0]) / len(q)


def six(u, v):
    return np.array([len(u), u.sum(), v.sum(), u @ u, v @ v, u @ v])


def moments_and_ranks(rows, monkeypatch):
    """A site's moments, and (u, v) for each of the pairings that it used, worked out one at a time."""
    ranks, fast = [], moments.rank_products

    def watched(p, q, batches):
        batches = [batch.copy() for batch in batches]
        ranks.extend(canonical_ranks(p[pairing], q) for pairing in np.vstack(batches))
        return fast(p, q, batches)

    with monkeypatch.context() as patch:
        patch.setattr(moments, "rank_products", watched)
        return site_moments(rows, 9, "sine", key=len(rows)), ranks


@pytest.mark.parametrize("at_once", [64, 200, 2**15], ids=["rows in pieces", "several batches", "one batch"])
def test_t_from_summed_moments_is_the_correlation_of_all_the_ranks(at_once, monkeypatch):
    monkeypatch.setattr(moments, "_ROWS_AT_ONCE", at_once)
    sent, ranks = zip(*(moments_and_ranks(sample(n, n), monkeypatch) for n in (20, 47, 150)), strict=True)
    expected = [np.corrcoef(*np.hstack(row))[0, 1] for row in zip(*ranks, strict=True)]
    assert len(set(expected)) == 10
    for order in itertools.permutations(sent):
        np.testing.assert_allclose(correlation(sum(order)), expected, rtol=0, atol=1e-12)
    np.testing.assert_allclose(correlation(0.37 * sum(sent)), expected, rtol=0, atol=1e-12)


@settings(max_examples=15)
@given(st.integers(20, 200))
def test_the_first_five_moments_hold_for_every_shuffle(monkeypatch, n):
    sent, ranks = moments_and_ranks(sample(n, n), monkeypatch)
    squares = (n + 1) * (2 * n + 1) / (6 * n)
    for product, (u, v) in zip(sent[5:], ranks, strict=True):
        np.testing.assert_allclose(six(u, v), [n, (n + 1) / 2, (n + 1) / 2, squares, squares, product], rtol=1e-13)
        np.testing.assert_allclose(six(u, v)[:5], sent[:5], rtol=1e-13)


def test_with_equal_sizes_t_is_the_mean_of_the_sites_own():
    sent = np.array([site_moments(sample(60, seed), 9, "sine", seed) for seed in range(3)])
    np.testing.assert_allclose(correlation(sent.sum(axis=0)), correlation(sent).mean(axis=0), rtol=0, atol=1e-12)


def test_the_observed_statistic_is_of_the_rows_as_they_are_paired():
    rows = sample(80)
    waves = (np.cos(np.pi * stats.rankdata(side.values)[:, None] / 80 * np.arange(1, 9)) for side in (rows.x, rows.y))
    p, q = (np.linalg.qr(values - values.mean(axis=0))[0] for values in waves)
    np.testing.assert_allclose(site_moments(rows, 0, "cosine", 3), six(*canonical_ranks(p, q)), rtol=1e-13)


@pytest.mark.parametrize(("n", "columns", "kept"), [(200, 1, {3}), (20, 3, {4}), (500, 6, {20})])
def test_directions_are_the_leading_left_singular_vectors(n, columns, kept):
    values = features(variable(np.random.default_rng(0).normal(size=(n, columns))), np.zeros(n, int), "sine")
    found = directions(values)
    assert found.shape[1] in kept
    reference = np.linalg.svd(values, full_matrices=False)[0][:, : found.shape[1]]
    np.testing.assert_allclose(np.abs(found.T @ reference), np.eye(found.shape[1]), atol=1e-6)


@pytest.mark.parametrize("at_once", [7, 2**15], ids=["rows in pieces", "one batch"])
def test_equal_scores_share_their_rank(at_once, monkeypatch):
    # Two categories have the same share of ones, so their scores differ by rounding at most.
    monkeypatch.setattr(moments, "_ROWS_AT_ONCE", at_once)
    x, y = np.repeat([0, 1, 2], [6, 9, 5]), np.array([1, 1, 0, 0, 0, 0] + [1, 0, 0] * 3 + [1] * 4 + [0])
    expected = stats.rankdata(x == 2) @ stats.rankdata(y) / 20**2
    rows = Sample(variable(x, 3), variable(y), np.zeros(20, int))
    assert site_moments(rows, 0, "sine", 0)[5] == pytest.approx(expected, abs=1e-12)


def test_the_order_of_the_rows_does_not_choose_among_equally_common_categories():
    x, y = np.repeat(np.arange(10), 3), np.random.default_rng(0).normal(size=30)
    rows = Sample(variable(x, 10), variable(y), np.zeros(30, int))
    first, second = (site_moments(each, 0, "sine", 0) for each in (rows, rows.take(np.argsort(y))))
    np.testing.assert_allclose(first, second, rtol=1e-12)


def test_ranks_share_ties_and_stay_within_strata():
    # Stratum 0 holds 5, 5, 1, with ranks 2.5, 2.5, 1 of 3. Stratum 1 holds 9, 0.
    ranks = mid_ranks(np.array([5.0, 9, 5, 0, 1]), np.array([0, 1, 0, 1, 0]))
    assert ranks.tolist() == [2.5 / 3, 1, 2.5 / 3, 0.5, 1 / 3]


def test_only_the_commonest_categories_are_told_apart():
    table = indicators(np.concatenate([np.arange(70.0), [69, 69]]))
    assert table.sum(axis=0).tolist() == [3] + [1] * 49


@pytest.mark.parametrize("strata", [[0, 0, 0], [0, 0, 0, 1, 1]])
def test_shuffles_are_uniform_and_stay_within_strata(strata):
    strata = np.array(strata)
    drawn = np.vstack([batch.copy() for batch in moments._shuffles(strata, 12_000, np.random.default_rng(0))])
    assert (strata[drawn] == strata).all()
    counts = np.unique(drawn, axis=0, return_counts=True)[1]
    assert (len(counts), counts.sum()) == (6 * (1 + strata[-1]), 12_000)
    assert stats.chisquare(counts).pvalue > 0.01


def test_a_shuffle_that_ties_counts_against_the_observed_value():
    assert permutation_p(np.array([0.3, 0.1, 0.5, 0.3 - 1e-15, 0.29])) == 3 / 5


def selection_moments():
    return np.array([site_moments(sample(n, n, slope), 0, "sine", n) for n, slope in ((30, 0), (60, 2), (45, 0.5))])


def test_m_takes_the_best_subset_and_ignores_a_site_that_is_left_out():
    sent = selection_moments()
    subsets = list(itertools.product((0, 1), repeat=3))[1:]
    best = max(subsets, key=lambda subset: correlation(np.array(subset) @ sent)[0])
    assert choose_weights("M", np.vstack([np.zeros(6), sent])).tolist() == [0, *best] == [0, 0, 1, 0]
    assert choose_weights("M", sent[[1, 0, 1]]).tolist() == [1, 0, 1]


def test_ml_follows_torchs_gradient_and_schedule():
    sent, theta = selection_moments(), torch.zeros(3, dtype=torch.float64)
    for step in range(100):
        n, u, v, uu, vv, uv = theta.requires_grad_().sigmoid() @ torch.from_numpy(sent)
        (slope,) = torch.autograd.grad((n * uv - u * v) / ((n * uu - u**2) * (n * vv - v**2)).sqrt(), theta)
        theta = theta.detach() + (0.001 + 0.099 * (1 + np.cos(np.pi * step / 100)) / 2) * slope
    np.testing.assert_allclose(ascend(sent), theta.sigmoid(), rtol=0, atol=1e-12)
    assert ascend(sent).argmax() == 1


def test_the_selection_rows_and_the_tested_rows_share_none():
    numbers = variable(np.arange(150))
    site = prepare(numbers, numbers, np.empty((150, 0)), 0.2, "north")
    assert (len(site.selecting), len(site.tested)) == (30, 120)
    assert sorted(np.vstack([site.selecting.x.values, site.tested.x.values]).ravel()) == list(range(150))
    assert site.selecting.x.values.max() > 30


def test_fuit_against_its_definition():
    sites, products = [sample(40, 1), sample(70, 2)], np.zeros((3, 6, 6))
    for rows in sites:
        sides = []
        for name, values in (("x", rows.x.values), ("y", rows.y.values)):
            angles = values * stream(7, name).normal(size=3) / np.sqrt(np.median(pdist(values, "sqeuclidean")) / 2)
            waves = np.sqrt(2 / 6) * np.hstack([np.cos(angles), np.sin(angles)])
            sides.append(waves - waves.mean(axis=0))
        products += [sides[0].T @ sides[0], sides[0].T @ sides[1], sides[1].T @ sides[1]]
    xx, xy, yy = products
    mean, variance = np.trace(xx) * np.trace(yy) / 110, 2 * (xx**2).sum() * (yy**2).sum() / 110**2
    expected = (xy**2).sum(), stats.gamma.sf((xy**2).sum(), mean**2 / variance, scale=variance / mean)
    assert gamma_test(sum(kernel_products(rows, 6, 7) for rows in sites), 6) == pytest.approx(expected)


def test_pooled_spearman_is_scipys_with_ties():
    x, y = np.random.default_rng(0).integers(0, 5, (2, 60))
    found = pooled_spearman(Sample(variable(x), variable(y + x // 3), np.zeros(60, int)))
    assert tuple(found) == pytest.approx(tuple(stats.spearmanr(x, y + x // 3)))


def test_the_part_of_spearman_within_sites():
    # Ranks 1..4 against 2, 1, 4, 3: products about the mean sum to 3 of 5. Each site alone falls.
    rows = Sample(variable([1, 2, 3, 4]), variable([2, 1, 4, 3]), np.zeros(4, int))
    assert pooled_spearman(rows).correlation == pytest.approx(0.6)
    assert spearman_within(rows, np.array([0, 0, 1, 1])).correlation == pytest.approx(-1)


def test_q_values_by_hand():
    # Three tests: 0.01 * 3, then 0.03 * 3 / 2 = 0.045, which gives way to 0.04 * 3 / 3.
    np.testing.assert_array_equal(adjusted(np.array([0.04, np.nan, 0.01, 0.03])), [0.04, np.nan, 0.03, 0.04])
