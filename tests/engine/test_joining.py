"""`evaluate.alone`: what each site gains on a model of its own."""

import pytest
from scipy import stats

import fedsim
from fedsim.cli.results import describe_run

from support import by_hospital, refusal_of, run_of, visits

ALONE = {"evaluate.alone": True}


def gains_of(finished, metric):
    return finished.table("joining.csv").query("metric == @metric").set_index("client")


def test_the_two_models_are_the_federations_and_that_of_the_strategy_local():
    scenario = by_hospital(visits(200))
    finished, local = run_of(scenario, **ALONE), run_of(scenario, strategy="local")
    gains = gains_of(finished, "loss")
    assert gains["federated"].tolist() == pytest.approx(finished.clients["loss"].tolist())
    assert gains["alone"].tolist() == pytest.approx(local.clients["loss"].tolist(), rel=1e-5)
    assert gains["gain"].tolist() == pytest.approx((gains["alone"] - gains["federated"]).tolist())
    assert finished.model_sha256 == run_of(scenario).model_sha256
    assert "of 4 sites" in describe_run(finished)


def test_the_interval_of_a_mean_is_that_of_a_paired_t_test():
    test = visits(100, 1)
    scenario, north = by_hospital(visits(), test=test, label="age"), test.query("hospital == 'North'")
    finished, local = run_of(scenario, **ALONE), run_of(scenario, strategy="local")
    ours, theirs = fedsim.predict(finished, north), fedsim.predict(local, north, client="North")
    errors = [(own["prediction"] - north["age"].to_numpy()).abs() for own in (theirs, ours)]
    found = gains_of(finished, "mae").loc["North", ["gain_low", "gain_high"]]
    assert found.tolist() == pytest.approx(stats.ttest_rel(*errors).confidence_interval(), abs=1e-4)


def test_a_site_alone_needs_no_robust_rule():
    finished = run_of(by_hospital(visits()), strategy="krum", **ALONE)
    assert len(gains_of(finished, "accuracy")) == 4


def test_a_metric_that_rests_on_a_few_rows_of_a_label_has_no_interval():
    gains = gains_of(run_of(by_hospital(visits()), **ALONE), "auc")  # five test rows at each site
    assert gains["gain"].notna().any() and gains["gain_low"].isna().all()


def test_it_needs_test_rows():
    assert "no site that trains has test rows" in refusal_of(by_hospital(visits(), test=0), **ALONE)


def test_it_needs_a_method_that_trains_a_model():
    assert "describe trains no model to compare" in refusal_of(by_hospital(visits()), **ALONE, strategy="describe")
