"""The plan: from B matrices to a cut for each layer."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.strategies.lora import tree

FIXTURE = [np.eye(8), np.repeat([0.0, 10], 4)[:, None], np.repeat([0.0, 4, 20, 24], 2)[:, None]]


def plan(features, tau=0.05, window=4, distance="frobenius"):
    layers = [tree.distances(rows, distance) for rows in features]
    return tree.nested_cuts(tree.build_tree(np.mean(layers, axis=0)), layers, tau, window)


def counts(cuts):
    return [max(cut.groups) + 1 for cut in cuts]


def random_features(seed, clients, layers=4):
    """Clusters that tighten with depth, and no ties."""
    rng = np.random.default_rng(seed)
    centres = rng.integers(4, size=clients)
    return [layer * rng.normal(size=(4, 6))[centres] + rng.normal(size=(clients, 6)) for layer in range(layers)]


def test_the_worked_example():
    cuts = plan(FIXTURE)
    assert counts(cuts) == [1, 2, 4]
    assert cuts[2].groups == [0, 0, 1, 1, 2, 2, 3, 3]
    # With two groups, the client at 0 has a = 8 / 3 and b = 22, and the one at 4 has b = 18.
    assert cuts[2].scores[2] == pytest.approx(1 - 8 / 3 * (1 / 22 + 1 / 18) / 2)
    assert cuts[2].scores == pytest.approx({2: 0.865, 3: 0.925, 4: 1.0, 5: 0.75}, abs=5e-4)
    assert counts(plan(FIXTURE, window=2)) == [1, 2, 3]


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(1, 10), st.integers(1, 5), st.sampled_from(["frobenius", "cosine", "centred"]))
def test_cuts_only_refine_and_by_at_most_the_window(seed, clients, window, distance):
    before = [0] * clients
    for cut in plan(random_features(seed, clients), window=window, distance=distance):
        assert 0 <= max(cut.groups) - max(before) <= window - 1
        assert max(cut.groups) + 1 < clients or (clients == 1 and cut.groups == [0])
        assert len(set(zip(cut.groups, before, strict=True))) == max(cut.groups) + 1
        before = cut.groups


@pytest.mark.parametrize("distance", ["frobenius", "cosine", "centred"])
def test_nothing_splits_at_tau_one_or_window_one_or_equal_b(distance):
    assert counts(plan(FIXTURE, tau=1, distance=distance)) == counts(plan(FIXTURE, window=1)) == [1, 1, 1]
    for value in (0.0, 0.3):
        assert counts(plan([np.full((6, 5), value)] * 3, tau=0, distance=distance)) == [1, 1, 1]


@settings(max_examples=20)
@given(st.integers(0, 999), st.floats(1e-3, 1e3))
def test_scaling_keeps_the_plan_and_permuting_permutes_it(seed, factor):
    features, order = random_features(seed, 7), np.random.default_rng(seed).permutation(7)
    groups = [cut.groups for cut in plan(features)]
    assert [cut.groups for cut in plan([factor * rows for rows in features])] == groups
    permuted = [cut.groups for cut in plan([rows[order] for rows in features])]
    assert permuted == [tree.numbered([own[client] for client in order]) for own in groups]


def test_independent_layers_need_not_nest():
    features = [np.array([[0.0], [0], [9], [9]]), np.array([[0.0], [9], [0], [9]]), np.eye(4)]
    cuts = tree.independent_cuts([tree.distances(rows, "frobenius") for rows in features], 0.05, 4)
    assert [cut.groups for cut in cuts] == [[0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]]


def test_likeness_by_hand():
    # Within the groups the cosines are 1 and 1 / sqrt(2); across them 0, 0, 1 / sqrt(2) and 1 / sqrt(2).
    rows = np.array([[1.0, 0], [2, 0], [0, 1], [1, 1]])
    assert tree.likeness([rows], [0, 0, 1, 1]) == pytest.approx((0.5**0.5 / 2) / ((1 + 0.5**0.5) / 2))
    assert tree.likeness([rows[:2]], [0, 1]) is None


def test_the_centred_distance_ignores_what_all_clients_share():
    rows = np.array([[1.0, 0], [-1, 0], [0, 3], [0, -3]])
    wanted = [[0, 2, 1, 1], [2, 0, 1, 1], [1, 1, 0, 2], [1, 1, 2, 0]]
    np.testing.assert_allclose(tree.distances(rows + 50, "centred"), wanted, atol=1e-12)
    np.testing.assert_allclose(tree.distances_to_last(rows + 50, "centred"), wanted[-1], atol=1e-12)
