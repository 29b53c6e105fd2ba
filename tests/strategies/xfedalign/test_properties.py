"""The method's mathematics, against hand-worked values and independent implementations."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.spatial.distance import jensenshannon

from fedsim.clients.explaining import artifact, fidelity, membership
from fedsim.clients.explaining.layout import Layout
from fedsim.clients.explaining.surrogate import Fitting, agreement, fit_surrogate
from fedsim.clients.explaining.tables import drifts, example_maps, jsd, mix, normalise
from fedsim.clients.explaining.vocabulary import name_features, name_own_features
from fedsim.data.features import Feature, hash_words, places_of, terms_of
from fedsim.data.preprocessor import Preprocessor
from fedsim.strategies.xfedalign.prior import coarsen, combine, next_prior, warmed

few = settings(max_examples=25)
generators, shares = st.integers(0, 2**32).map(np.random.default_rng), st.floats(0, 1)


def sizes(rng, *shape):
    """Of very unequal size, and often zero."""
    return rng.lognormal(0, 2, shape) * (rng.random(shape) < 0.6)


def layout(*shape, **facts):
    return Layout(Preprocessor(**{"task": "classification", "shape": shape, "classes": [0, 1]} | facts))


@few
@given(generators, shares)
def test_rows_are_distributions(rng, beta):
    own = normalise(sizes(rng, 3, 4) * rng.choice([-1, 1], (3, 4)))
    prior = next_prior(normalise(sizes(rng, 3, 4)), list(sizes(rng, 4, 3, 4)), beta)
    for table in (own, prior, mix(own, prior, beta)):
        assert table.min() >= 0
        np.testing.assert_allclose(table.sum(axis=1), 1)


@few
@given(generators)
def test_the_divergence_is_symmetric_and_bounded(rng):
    p, q = normalise(sizes(rng, 2, 6))
    assert jsd(p, q) == jsd(q, p) == pytest.approx(jensenshannon(p, q) ** 2)
    assert jsd(p, p) == 0
    assert jsd(np.r_[p, 0 * q], np.r_[0 * p, q]) == pytest.approx(math.log(2))


@few
@given(generators, shares)
def test_any_common_prior_lowers_drift_in_proportion(rng, beta):
    own, prior = normalise(sizes(rng, 4, 3, 6)), normalise(sizes(rng, 3, 6))
    np.testing.assert_array_equal(mix(own, prior, 0), own)
    assert drifts(mix(own, prior, 1)).mean() == pytest.approx(0, abs=1e-15)
    assert drifts(mix(own, prior, beta)).mean() <= (1 - beta) * drifts(own).mean() + 1e-15


def test_drift_by_hand():
    # In class 0 the mean is (1/2, 1/2), and JSD((1, 0), mean) = 3/4 ln(4/3). In class 1 they agree.
    tables = np.array([[[1.0, 0], [1, 0]], [[0, 1], [1, 0]]])
    np.testing.assert_allclose(drifts(tables), 0.75 * math.log(4 / 3) / 2)
    assert drifts(tables, np.array([[True, True], [False, True]])).tolist() == [0, 0]


@few
@given(generators, st.integers(1, 12), st.floats(0.1, 50))
def test_an_upload_is_sparse_clipped_and_finely_rounded(rng, top_k, clip):
    kept = artifact.sparsify(sizes(rng, 3, 9), top_k, clip)
    assert np.linalg.norm(kept, axis=1).max() <= clip * (1 + 1e-12)
    received = artifact.unpack(artifact.pack(kept, top_k), 9)
    assert np.abs(received - kept).max() <= kept.max() / 127 / 2 * (1 + 1e-4)
    noised = artifact.unpack(artifact.pack(artifact.add_noise(kept, 1.0, rng), top_k), 9)
    assert max(np.count_nonzero(table, axis=1).max() for table in (kept, received, noised)) <= top_k


def test_an_upload_by_hand():
    # (6, 8) has length 10, so clipping to 5 halves it. The step is 4 / 127: 3 is 95.25 steps, 1 is 31.75.
    sent = artifact.pack(artifact.sparsify(np.array([[6.0, 1, 8], [1, 0.5, 0]]), 2, 5), 2)
    assert (sent["indices"].tolist(), sent["values"].tolist()) == ([[2, 0], [0, 1]], [[127, 95], [32, 16]])
    assert sent["scale"].item() == pytest.approx(4 / 127)


@pytest.mark.parametrize(("features", "size"), [(784, 3840 + 4), (65_536, 3840 + 4), (65_537, 6400 + 4), (13, 394)])
def test_an_artifact_has_the_stated_size(features, size):
    table = np.ones((10, features))
    table[:, -1] = 2
    sent = artifact.pack(table, 128)
    assert sum(tensor.nbytes for tensor in sent.values()) == size
    assert set(artifact.unpack(sent, features).argmax(axis=1)) == {features - 1}


@few
@given(generators)
def test_no_other_data_moves_an_upload_beyond_the_sensitivity(rng):
    first, second = (artifact.sparsify(10 * sizes(rng, 3, 6), 2, 5) for _ in range(2))
    assert np.linalg.norm(first - second) <= artifact.sensitivity(3, 5) * (1 + 1e-12)
    first, second = (artifact.sparsify(9 * np.eye(3, 6, shift), 2, 5) for shift in (0, 3))
    assert np.linalg.norm(first - second) == pytest.approx(artifact.sensitivity(3, 5))


def test_noise_reaches_entries_that_were_not_kept():
    # Half of N(0, 2^2) is cut off, which leaves a mean of 2 / sqrt(2 pi).
    noised = artifact.add_noise(np.zeros((1, 40_000)), 2.0, np.random.default_rng(0))
    assert noised.mean() == pytest.approx(2 / math.sqrt(2 * math.pi), abs=0.02)


@few
@given(generators, st.sampled_from(["median", "mean"]))
def test_one_client_sets_the_prior_and_order_never_matters(rng, rule):
    start, weights = normalise(np.zeros((3, 6))), rng.normal(size=(3, 6))
    alone = next_prior(start, [artifact.sparsify(np.abs(weights), 6, 1)], 0, rule)
    np.testing.assert_allclose(alone, normalise(weights))
    uploads = sizes(rng, 5, 3, 6)
    priors = (next_prior(start, list(each), 0.35, rule) for each in (uploads, rng.permutation(uploads)))
    np.testing.assert_array_equal(*priors)


def test_the_prior_by_hand():
    # Row 0: the uploads become (1, 0) and (1/2, 1/2), with the midpoint (3/4, 1/4). Row 1 is empty in both.
    old, uploads = np.array([[0.5, 0.5], [0.9, 0.1]]), [np.array([[2.0, 0], [0, 0]]), np.array([[3.0, 3], [0, 0]])]
    np.testing.assert_allclose(next_prior(old, uploads, 0.2), [[0.8 * 0.75 + 0.1, 0.8 * 0.25 + 0.1], [0.9, 0.1]])
    np.testing.assert_allclose(next_prior(old, uploads, 0), [[0.75, 0.25], [0.9, 0.1]])
    assert next_prior(old, uploads, 0.2, "uniform") is next_prior(old, [], 0.2) is old
    assert [warmed(0.4, 4, round) for round in (1, 4, 9)] == [0.1, 0.4, 0.4]


@few
@given(generators, st.integers(3, 9))
def test_a_minority_cannot_move_the_median_out_of_the_honest_range(rng, clients):
    uploads, corrupt = sizes(rng, clients, 2, 6), (clients - 1) // 2
    uploads[corrupt:, :, 0], uploads[:corrupt, :, 0] = 0, 1e9
    median, honest = combine(list(uploads), "median"), normalise(uploads[corrupt:], empty=0.0)
    assert ((honest.min(axis=0) <= median) & (median <= honest.max(axis=0))).all()
    assert not median[:, 0].any()
    assert combine(list(uploads), "mean")[:, 0].all()


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("scale", math.nan, "scale is nan"),
        ("scale", -1.0, "scale is -1"),
        ("values", [[-1, 5]], "value outside"),
        ("values", [[200, 5]], "value outside"),
        ("indices", [[1, 1]], "twice"),
        ("indices", [[0, 3]], "index outside 0 to 2"),
        ("indices", [[0, -1]], "index outside"),
    ],
)
def test_a_malformed_artifact_is_refused(name, value, reason):
    with pytest.raises(ValueError, match=reason):
        artifact.unpack(artifact.pack(np.ones((1, 3)), 2) | {name: torch.tensor(value)}, 3)


@pytest.mark.parametrize("outputs", [1, 2, 4])
def test_the_surrogate_recovers_a_linear_teacher(outputs):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(3, 1, (60, 5)), rng.normal(size=(outputs, 5))
    teacher = (x - 3) @ weights.T + rng.normal(size=outputs)
    found = fit_surrogate(x, teacher, Fitting(l1=0, steps=1000))
    np.testing.assert_allclose(found.weights, weights - weights.mean(axis=0) * (outputs > 1), atol=1e-6)
    assert agreement(found(x), teacher) == pytest.approx(1)


def test_the_surrogates_steps_are_autograds():
    rng = np.random.default_rng(0)
    x, teacher = rng.normal(size=(8, 3)), 3 * rng.normal(size=(8, 4))
    linear = torch.nn.Linear(3, 4, dtype=torch.float64)
    optimizer = torch.optim.SGD(map(torch.nn.init.zeros_, linear.parameters()), lr=0.1)
    for rows in 2 * [slice(0, 4), slice(4, 8)]:
        p = torch.tensor(teacher[rows] / 3).softmax(dim=1)
        log_q = (linear(torch.tensor(x - x.mean(axis=0))[rows]) / 3).log_softmax(dim=1)
        optimizer.zero_grad()
        (p.amax(dim=1) * (p * (p.log() - log_q)).sum(dim=1)).mean().backward()
        optimizer.step()
        linear.weight.data = torch.nn.functional.softshrink(linear.weight.data, 0.1 * 0.01)
    found = fit_surrogate(x, teacher, Fitting(l1=0.01, steps=4, batch_size=4, lr=0.1))
    np.testing.assert_allclose(found.weights, linear.weight.data, atol=1e-12)


def test_sparse_rows_give_the_dense_surrogate():
    rng = np.random.default_rng(0)
    x = 1.0 * (rng.random((40, 30)) < 0.1)
    x[:, 3], x[:, 4] = 0, 1
    teacher = x @ rng.normal(size=(30, 3))
    dense = fit_surrogate(x, teacher, Fitting(batch_size=16))
    assert not dense.weights[:, 3:5].any()
    for same in (csr_array(x), np.pad(x, ((0, 0), (0, 1000)))):
        found = fit_surrogate(same, teacher, Fitting(batch_size=16))
        np.testing.assert_allclose(found.weights[:, :30], dense.weights, atol=1e-10)
        np.testing.assert_allclose(found(same), dense(x), atol=1e-10)


def odds_of(*factors):
    """A linear model under which each feature multiplies the odds of class 1 by its factor."""
    return lambda x: np.column_stack([np.zeros(len(x)), x.numpy() @ np.log(factors)])


def test_both_areas_by_hand():
    # Deleting leaves odds of 6, 2, 1, and inserting gives 1, 3, 6.
    x, maps, rng = torch.ones(1, 2, dtype=torch.float64), np.array([[0.3, 0.7]]), np.random.default_rng(0)
    deletion, insertion = fidelity.curves(odds_of(2, 3), x, maps, layout(2), rng, steps=2)
    assert fidelity.area(deletion) == pytest.approx((6 / 7 / 2 + 2 / 3 + 1 / 2 / 2) / 2)
    assert fidelity.area(insertion) == pytest.approx((1 / 2 / 2 + 3 / 4 + 6 / 7 / 2) / 2)
    assert (deletion[0], deletion[-1]) == (insertion[-1], insertion[0])
    # In 20 steps, none is taken at steps 0 to 9, one at 10 to 19, and both at 20.
    deletion, _ = fidelity.curves(odds_of(2, 3), x, maps, layout(2), rng)
    assert fidelity.area(deletion) == pytest.approx((9.5 * 6 / 7 + 10 * 2 / 3 + 0.5 / 2) / 20)


def test_a_texts_curve_steps_through_its_own_words():
    words = layout(4, features=[Feature(name="note", kind="text", width=4)])
    x, maps = torch.tensor([[1.0, 1, 0, 0]]), np.array([[0.1, 0.2, 0.3, 0.4]])
    deletion, _ = fidelity.curves(odds_of(2, 3, 5, 5), x, maps, words, np.random.default_rng(0), steps=2)
    np.testing.assert_allclose(deletion[:, 0], [6 / 7, 2 / 3, 1 / 2])


def test_a_categorical_column_is_one_feature():
    columns = layout(
        4, features=[Feature(name="ward", kind="categorical", width=3), Feature(name="age", kind="numeric", width=1)]
    )
    x = torch.tensor([[1.0, 0, 0, -2], [0, 1, 0, 0.5]])
    # The ward's term is 1 or 5, so its standard deviation is 2. The third ward never occurs.
    assert columns.importances(np.array([[1.0, 5, 99, -3]]), x).tolist() == [[2, 3]]
    assert columns.keeping(x, np.array([[False, True], [True, False]])).tolist() == [[0, 0, 0, -2], [0, 1, 0, 0]]
    np.testing.assert_allclose(example_maps(np.array([0.4, 0.6]), columns.magnitudes(x))[0], [0.25, 0.75])
    assert [columns.name(0), columns.name(1)] == ["ward", "age"]


def test_a_large_images_features_are_squares_over_all_channels():
    squares = layout(3, 5, 40)
    assert (squares.image, squares.name(21)) == ((3, 20), "row 2 col 2")
    assert squares.total(np.ones((1, 600))).reshape(3, 20)[:, 0].tolist() == [12, 12, 6]
    kept = squares.keeping(torch.ones(1, 3, 5, 40), np.arange(60)[None] == 21)
    assert kept.sum() == kept[:, :, 2:4, 2:4].sum() == 12


@pytest.mark.filterwarnings("error")
def test_pooling_by_hand():
    assert coarsen(np.arange(9.0)[None], (3, 3), 2).tolist() == [[2, 2, 3.5, 2, 2, 3.5, 6.5, 6.5, 8]]


def test_terms_are_found_where_they_were_hashed():
    (terms,) = terms_of(["Café au lait, café!"])
    assert terms == ["cafe", "au", "lait", "cafe au", "au lait", "lait cafe"]
    assert set(places_of(terms, 512)) == set(hash_words(["Café au lait, café!"], 512).indices)
    assert name_own_features("a b", range(7, 8)) == {7: "a / b / a b"}


def test_a_site_names_no_word_that_few_of_its_texts_have():
    texts = ["fever one", "fever two", "fever three", *3 * ["secret"]]
    assert set(name_features(texts, np.eye(6), range(512), range(512), 3).values()) == {"fever"}


def test_the_membership_test_finds_a_gap_and_invents_none():
    members, others = np.random.default_rng(0).normal(size=(2, 2000, 5))
    assert membership.advantage(*membership.guess_members(members + 9, others))[0] > 0.99
    found, margin = membership.advantage(*membership.guess_members(members, others))
    assert abs(found) < margin < 0.05
    # With one added to each count, the rates are 0.9 and 0.2.
    assert membership.advantage(8, 1, 8) == pytest.approx((7 / 8, 1.96 * math.sqrt((0.09 + 0.16) / 10)))
    pairs = membership.matched(np.array([0, 0, 1, 2]), np.array([1, 1, 0]))
    assert [rows.tolist() for rows in pairs] == [[0, 2], [2, 0]]
