"""Importances and reasons measured on the model itself, their signs, and the check behind the headline."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import fedsim
from fedsim.clients.explaining.layout import Layout
from fedsim.clients.explaining.reasons import MOST_REMOVED, effects, typical_inputs
from fedsim.clients.explaining.shuffling import shuffles
from fedsim.clients.explaining.tables import leanings
from fedsim.data.features import Feature
from fedsim.data.preprocessor import Preprocessor
from fedsim.report.sections import conclusion
from fedsim.strategies.xfedalign.check import Check, Mean
from fedsim.strategies.xfedalign.findings import Findings, directions_of
from fedsim.strategies.xfedalign.headline import headline

from support import ROOT

few = settings(max_examples=10)
generators = st.integers(0, 2**32).map(np.random.default_rng)
WARD = Feature(name="ward", kind="categorical", width=3, categories=["a", "b", "c"])
CLEAR, UNCLEAR = Mean(0.5, 0.01, 100), Mean(0.01, 0.01, 100)


def layout_of(*columns):
    features = [Feature(name=own, kind="numeric", width=1) if isinstance(own, str) else own for own in columns]
    shape = [sum(feature.width for feature in features)]
    return Layout(
        Preprocessor(task="classification", shape=shape, classes=["no", "yes"], positive=1, features=features)
    )


def with_odds(log_odds):
    return lambda x: np.column_stack([np.zeros(len(x)), log_odds(*x.double().numpy().T)])


@few
@given(generators)
def test_shuffling_a_linear_model_gives_each_terms_standard_deviation(rng):
    # With 8 donors, each of 9 rows meets every other, and half the mean squared difference is the sample variance.
    x, weights = np.column_stack([np.eye(3)[np.arange(9) % 3], rng.normal(size=9)]), rng.normal(size=(4, 3))
    ward, age = shuffles(lambda x: x.numpy() @ weights, torch.from_numpy(x), layout_of(WARD, "age"), [0, 1], 72)
    centred = weights - weights.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(ward.sizes(), (x[:, :3] @ centred[:3]).std(axis=0, ddof=1))
    np.testing.assert_allclose(age.sizes(), np.abs(centred[3]) * x[:, 3].std(ddof=1))
    np.testing.assert_array_equal(age.directions(), np.sign(centred[3]))


def test_shuffling_finds_a_u_and_a_product():
    x, model = np.random.default_rng(0).normal(size=(4000, 5)), with_odds(lambda u, a, b, c, _: u**2 + a * b - c / 2)
    found = list(shuffles(model, torch.from_numpy(x), layout_of(*"uabcn"), range(5), 32_000))
    # The total effects are Var(u^2) = 2, Var(ab) = 1 for both, and 1/4. Each of two classes has half of a move.
    np.testing.assert_allclose([2 * each.sizes()[1] for each in found], [2**0.5, 1, 1, 0.5, 0], atol=0.06)
    assert [each.directions()[1] for each in found] == [0, 0, 0, -1, 0]


def test_the_sign_of_a_u_shaped_reason_depends_on_the_row():
    x = torch.tensor([[0.0, 1, 0, 0, 2], [2, 0, 0, 1, 0]], dtype=torch.float64)
    model = with_odds(lambda u, a, b, c, dose: u**2 + 3 * c - dose)
    # Typical values have mean 0 and mean square 1, so u's effect is u^2 - 1. The wards' mean term is 1.
    for row, sign in ((1, 1), (0, -1)):
        found = effects(model, x, layout_of("u", WARD, "dose"), np.full(2, row), np.zeros((2, 3)))
        np.testing.assert_allclose(sign * found, [[-1, -1, -2], [3, 2, 0]], atol=1e-12)


def test_a_raw_columns_typical_values_are_as_written():
    values = typical_inputs(Feature(name="age", kind="numeric", width=1, mean=50, spread=10, is_raw=True))
    assert (values.mean(), values.std()) == pytest.approx((50, 10))
    assert typical_inputs(WARD.model_copy(update={"is_raw": True, "width": 1})).tolist() == [[0], [1], [2]]


def test_of_many_words_the_tables_first_are_removed():
    count = MOST_REMOVED + 2
    x, weights = torch.ones(1, count, dtype=torch.float64), np.arange(count) - 9.5
    x[0, -1] = 0
    table, words = np.tile(np.arange(count), (2, 1)), layout_of(Feature(name="note", kind="text", width=count))
    (found,) = effects(with_odds(lambda *x: weights @ x), x, words, np.ones(1, int), table)
    np.testing.assert_allclose(found, [0, *weights[1:-1], 0])


@few
@given(generators)
def test_a_mean_from_sums_has_students_interval(rng):
    values = rng.normal(size=12)
    mean = Mean.of(12, values.sum(), np.square(values).sum())
    interval = stats.ttest_1samp(values, 0).confidence_interval()
    assert (mean.value - mean.margin(), mean.value + mean.margin()) == pytest.approx(tuple(interval))


def test_sites_that_see_opposite_sides_of_a_u_give_it_no_direction():
    table = np.array([[0.6, 0.4, 0]])
    votes = leanings(table, np.array([[1, -1, 0]])) + leanings(np.array([[0.7, 0.3, 0]]), np.array([[-1, -1, 0]]))
    np.testing.assert_array_equal(directions_of(votes, layout_of(*"uan")), [[0, -1, np.nan]])


def opening(layout, table, **facts):
    return headline(Findings(layout, np.array([table, table]), np.array([[0, 1, 1], [0, -1, -1.0]]), **facts))


def test_the_headline_names_only_columns_that_help():
    check = Check({0: 0.5, 1: 0.3, 2: 0.2}, {0: CLEAR, 1: UNCLEAR, 2: CLEAR}, CLEAR)
    assert opening(layout_of("u", "noise", "dose"), [0.5, 0.3, 0.2], check=check).endswith(
        "relies most on u and dose. A higher dose speaks against yes. The effect of u depends on the row."
    )


def test_the_headline_says_when_the_table_misses_a_column():
    check = Check({0: 0.6, 1: 0.1, 2: 0.3}, {0: CLEAR, 1: UNCLEAR, 2: CLEAR}, CLEAR)
    text = opening(layout_of("u", "noise", "dose"), [0.1, 0.2, 0.7], check=check)
    assert text.startswith("The global table is not faithful to the model: it gives u 10%")
    assert text.endswith("relies most on u and dose.")


@pytest.mark.parametrize(
    ("facts", "start"),
    [
        ({"check": Check(table_gain=UNCLEAR)}, "The global table is not shown to be faithful"),
        ({"check": Check(table_gain=CLEAR), "metrics": {"agreement": 0.4}}, "The global table is not faithful"),
        ({}, "No test rows checked"),
        ({"is_noised": True}, "The uploads carry noise"),
    ],
)
def test_the_headline_opens_with_a_doubt_about_words(facts, start):
    assert opening(layout_of(Feature(name="note", kind="text", width=3)), [0.5, 0.3, 0.2], **facts).startswith(start)


@pytest.mark.parametrize("positive", ["no", pytest.param("yes", marks=pytest.mark.slow)])
def test_signs_follow_the_positive_label(positive):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 2)), columns=["dose", "noise"])
    data = {"source": table.assign(label=np.where(table["dose"] > 0, "yes", "no")), "positive": positive}
    strategy, way = {"name": "xfedalign", "local_steps": 0}, "for" if positive == "yes" else "against"
    scenario = {"data": data, "partition": {"clients": 2}, "model": "linear", "rounds": 2, "strategy": strategy}
    finished = fedsim.run(scenario, report=False)
    assert conclusion(finished).endswith(f"relies most on dose. A higher dose speaks {way} {positive}.")
    first = pd.read_csv(finished.path / "attributions.csv").iloc[0]
    assert list(first[["class", "feature", "direction"]]) == [positive, "dose", way]
    new = pd.DataFrame({"dose": [2, finished.preparation.features[0].mean], "noise": 0})
    explained = fedsim.predict(finished, new, explain=True, top=1)
    odds = np.log(explained[f"p_{positive}"] / (1 - explained[f"p_{positive}"]))
    assert explained["effect_1"][0] == pytest.approx(odds[0] - odds[1], rel=1e-3)
    assert explained["direction_1"][0] == f"{way} {positive}"


def planted(shape, **options):
    planted_run = runpy.run_path(str(ROOT / "benchmarks/xfedalign.py"))["planted_run"]
    return planted_run(Path("out"), 0, shape, {"strategy": options | {"every": 10}})


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["U", "product", "noise"])
def test_planted_columns_are_found_and_noise_is_not_named(shape):
    is_planted = shape != "noise"
    assert list(planted(shape).values()) == [is_planted, is_planted, False, False]


@pytest.mark.slow
def test_the_papers_surrogate_is_said_to_miss_a_u():
    found = planted("U", surrogate="linear")
    assert (found["it says not faithful"], found["it names noise"]) == (True, False)
