"""Intervals and calibration, against scikit-learn, statsmodels and scipy."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import special, stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, roc_auc_score

from fedsim.common.floor import Floor
from fedsim.tasks.classification import Classification
from fedsim.tasks.intervals import student
from fedsim.tasks.regression import Regression

BINARY = Classification(["no", "yes"], 1, None)


def detailed(task, outputs, y):
    statistics = task.no_statistics()
    for part in np.array_split(np.arange(len(y)), 3):
        task.count(torch.from_numpy(outputs[part]), torch.from_numpy(y[part]), statistics)
    return task.detailed(statistics)


def from_sites(task, outputs, y, sites=3):
    """As a server has them: each site's after the floor, added up."""
    told = [task.disclosable(detailed(task, outputs[n::sites], y[n::sites]), Floor(5)) for n in range(sites)]
    return {name: sum(own[name] for own in told) for name in told[0]}


def overconfident(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    odds = rng.normal(0, 2, rows)
    return np.column_stack([np.zeros(rows), odds]), (rng.random(rows) < special.expit(0.6 * odds - 0.4)).astype(int)


def amounts(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    predicted = rng.normal(size=rows)
    return predicted, 0.8 * predicted + 0.1 + rng.normal(0, 0.5, rows)


@pytest.mark.parametrize("freedom", [1, 29, 30, 100, 10**6])
def test_students_quantile_is_scipys(freedom):
    assert student(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-7)


def test_proportions_have_wilsons_interval():
    outputs, y = overconfident()
    found, is_right = BINARY.estimates(detailed(BINARY, outputs, y)), outputs.argmax(axis=1) == y
    for name, hits in {"accuracy": is_right, "sensitivity": is_right[y == 1], "specificity": is_right[y == 0]}.items():
        interval = stats.binomtest(hits.sum(), len(hits)).proportion_ci(method="wilson")
        assert found[name] == pytest.approx((hits.mean(), *interval))


def test_the_auc_has_delongs_interval_also_with_ties():
    outputs, y = overconfident()
    outputs = outputs.round()
    wins = (np.sign(outputs[y == 1, 1][:, None] - outputs[y == 0, 1]) + 1) / 2
    error = np.sqrt(sum(wins.mean(axis=axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1)))
    auc = roc_auc_score(y, outputs[:, 1])
    ends = special.expit(stats.norm.interval(0.95, special.logit(auc), error / auc / (1 - auc)))
    assert BINARY.estimates(detailed(BINARY, outputs, y))["auc"] == pytest.approx((auc, *ends))


def test_the_slope_and_the_intercept_are_those_of_logistic_regressions():
    outputs, y = overconfident()
    found, odds = BINARY.estimates(detailed(BINARY, outputs, y)), outputs[:, 1]
    free = sm.GLM(y, sm.add_constant(odds), sm.families.Binomial()).fit(tol=1e-12)
    fixed = sm.GLM(y, np.ones(len(y)), sm.families.Binomial(), offset=odds).fit(tol=1e-12)
    assert found["calibration_slope"] == pytest.approx((free.params[1], *free.conf_int()[1]), abs=1e-7)
    assert found["calibration_intercept"] == pytest.approx((fixed.params[0], *fixed.conf_int()[0]), abs=1e-7)


@pytest.mark.parametrize("odds", [[-2, -1, 1, 2], [0, 0, 0, 0], [900, 800, -800, -900]])
def test_separated_or_constant_scores_have_no_slope(odds):
    outputs = np.column_stack([np.zeros(4), odds])
    assert "calibration_slope" not in BINARY.estimates(detailed(BINARY, outputs, np.array([0, 0, 1, 1])))


def test_the_bins_are_scikit_learns_deciles():
    outputs, y = overconfident()
    bins = BINARY.calibration(detailed(BINARY, outputs, y), 5)
    observed, predicted = calibration_curve(y, special.expit(outputs[:, 1]), n_bins=10, strategy="quantile")
    assert [row["observed"] for row in bins] == pytest.approx(observed)
    assert [row["predicted"] for row in bins] == pytest.approx(predicted)


@pytest.mark.parametrize("classes", [2, 4])
def test_the_brier_score_is_scikit_learns(classes):
    rng = np.random.default_rng(1)
    task, outputs = Classification(list(range(classes)), None, None), rng.normal(size=(200, classes))
    y, chances = rng.integers(classes, size=200), special.softmax(outputs, axis=1)
    assert task.estimates(detailed(task, outputs, y))["brier"].value == pytest.approx(brier_score_loss(y, chances))


def test_without_a_positive_label_the_predicted_class_is_calibrated():
    rng = np.random.default_rng(1)
    task, outputs, y = Classification([0, 1, 2], None, None), rng.normal(size=(100, 3)), rng.integers(3, size=100)
    bins, chances = task.calibration(detailed(task, outputs, y), 5), special.softmax(outputs, axis=1)
    observed, predicted = calibration_curve(chances.argmax(1) == y, chances.max(1), n_bins=10, strategy="quantile")
    assert [(row["observed"], row["predicted"]) for row in bins] == pytest.approx(np.c_[observed, predicted])


@pytest.mark.parametrize("seed", range(20))
def test_every_row_is_in_a_bin_and_no_bin_is_under_the_floor(seed):
    rng = np.random.default_rng(seed)
    rows, floor, digits = rng.integers(30, 200), rng.integers(1, 30), rng.integers(0, 3)
    outputs, y = overconfident(rows, seed)
    for task, own in ((BINARY, (outputs.round(digits), y)), (Regression(0, 1), amounts(rows, seed))):
        sizes = [row["rows"] for row in task.calibration(detailed(task, *own), floor)]
        assert sum(sizes) == rows and min(sizes) >= floor and len(sizes) <= 10


def test_a_regressions_calibration_is_least_squares_in_the_users_units():
    task, (predicted, y) = Regression(100, 20), amounts()
    statistics = detailed(task, predicted, y)
    found, predicted, y = task.estimates(statistics), 100 + 20 * predicted, 100 + 20 * y
    fit = sm.OLS(y, sm.add_constant(predicted)).fit()
    assert found["calibration_slope"] == pytest.approx((fit.params[1], *fit.conf_int()[1]))
    interval = stats.ttest_rel(y, predicted).confidence_interval()
    assert found["calibration_intercept"] == pytest.approx(((y - predicted).mean(), *interval))
    lowest = task.calibration(statistics, 5)[0]
    own = np.argsort(predicted)[: lowest["rows"]]
    assert (lowest["predicted"], lowest["observed"]) == pytest.approx((predicted[own].mean(), y[own].mean()))


def test_the_intervals_of_errors_agree_with_a_bootstrap():
    task, (predicted, y), (outputs, labels) = Regression(0, 1), amounts(2000), overconfident(2000)
    found = task.estimates(detailed(task, predicted, y)) | BINARY.estimates(detailed(BINARY, outputs, labels))
    draws = np.random.default_rng(0).integers(2000, size=(1500, 2000))
    errors = (predicted - y)[draws]
    resampled = {
        "rmse": np.sqrt(np.square(errors).mean(axis=1)),
        "mae": np.abs(errors).mean(axis=1),
        "r2": 1 - np.square(errors).mean(axis=1) / y[draws].var(axis=1),
        "brier": np.square(special.expit(outputs[:, 1]) - labels)[draws].mean(axis=1),
    }
    for name, values in resampled.items():
        low, high = np.quantile(values, [0.025, 0.975])
        assert found[name][1:] == pytest.approx((low, high), abs=0.07 * (high - low)), name


def test_what_sites_may_send_gives_nearly_the_exact_estimates():
    outputs, y = overconfident(300)
    exact, summed = (BINARY.estimates(way(BINARY, outputs, y)) for way in (detailed, from_sites))
    assert summed.keys() == exact.keys()
    for name, estimate in exact.items():
        is_binned = name in ("auc", "calibration_slope", "calibration_intercept")
        assert summed[name] == pytest.approx(estimate, abs=0.01 if is_binned else 1e-12), name


def test_a_regressions_estimates_from_sites_are_exact():
    task, own = Regression(3, 2), amounts()
    exact, summed = (task.estimates(way(task, *own)) for way in (detailed, from_sites))
    assert np.array(list(summed.values())) == pytest.approx(np.array(list(exact.values())))


@pytest.mark.parametrize("rows", [5, 19, 20, 47])
def test_a_site_sends_no_bin_under_the_floor_and_no_moments_of_few_rows(rows):
    task = Regression(0, 1)
    sent = from_sites(task, *amounts(rows), sites=1)
    sizes = sent["calibration"][:, 0]
    assert sizes.sum() == rows and sizes[sizes > 0].min() >= 5
    assert sent["moments"].any() == (rows >= 20)
