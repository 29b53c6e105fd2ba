import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.stats import chi2

import fedsim
from fedsim.strategies.statistics.terms import Inputs
from fedsim.toolkit.data import Feature

from cohorts import analyse, heart, patients, redealt, said, scenario_of, with_only, written
from support import ROOT, needs_data, refusal_of

FAMILIES = {"sick": sm.families.Binomial(), "visits": sm.families.Poisson(), "cost": sm.families.Gaussian()}


def pooled(table, label, family, site_effects=True, **options):
    table = table.dropna()
    x = pd.get_dummies(table.drop(columns=[label] + ["site"] * (not site_effects)), prefix_sep="=", drop_first=True)
    return sm.GLM(table[label], x.assign(intercept=1).astype(float), family, **options).fit(tol=1e-13)


def assert_equal(run, reference, site_effects=True):
    ours = written(run, "coefficients.csv").set_index("term").iloc[int(site_effects) :]
    terms = [term for term in reference.params.index if not term.startswith("site=")]
    assert set(ours.index) == set(terms) - ({"intercept"} if site_effects else set())
    theirs = pd.concat([reference.params, reference.bse, reference.conf_int(), reference.pvalues], axis=1)
    columns = ["estimate", "std_error", "low", "high", "p_value"]
    np.testing.assert_allclose(ours[columns], theirs.loc[ours.index], rtol=1e-6, atol=1e-9)


def error_of(table, strategy="glm", **options):
    with pytest.raises(fedsim.InputError) as caught:
        analyse(table, strategy, **{"label": "sick"} | options)
    return str(caught.value)


@pytest.mark.parametrize("label", FAMILIES)
@pytest.mark.parametrize("site_effects", [True, False])
def test_the_family_follows_from_the_label_and_the_fit_is_the_pooled_one(label, site_effects):
    table = with_only(patients(), label)
    run = analyse(table, {"name": "glm", "site_effects": site_effects}, label=label)
    assert_equal(run, reference := pooled(table, label, FAMILIES[label], site_effects), site_effects)
    assert run.metrics["log_likelihood"] == pytest.approx(reference.llf, rel=1e-8)
    assert (run.metrics["rows"], run.metrics["rows_left_out"]) == (reference.nobs, len(table) - reference.nobs)


@needs_data("heart_disease")
@pytest.mark.parametrize("label", ["disease", "thalach"])
def test_four_hospitals_give_the_pooled_fit(label):
    run = analyse(table := heart(), "glm", label=label)
    assert_equal(run, pooled(table, label, FAMILIES["sick" if label == "disease" else "cost"]))


@needs_data("heart_disease")
@pytest.mark.parametrize(("sites", "is_secure"), [(1, False), (4, True), (30, False)])
def test_the_fit_does_not_depend_on_how_the_rows_are_dealt(sites, is_secure):
    privacy = {"min_count": 1, "secure_sum": is_secure}
    run = analyse(redealt(table := heart(), sites), {"name": "glm", "site_effects": False}, privacy, label="disease")
    assert_equal(run, pooled(table, "disease", FAMILIES["sick"], site_effects=False), site_effects=False)


def test_site_effects_undo_simpsons_paradox():
    # At each site the odds ratio of treatment is 2: (80/20) / (8/4) and (4/8) / (20/80). Pooled it is 9.
    cells = [("a", 1, 1, 80), ("a", 1, 0, 20), ("a", 0, 1, 8), ("a", 0, 0, 4)]
    cells += [("b", 1, 1, 4), ("b", 1, 0, 8), ("b", 0, 1, 20), ("b", 0, 0, 80)]
    table = pd.DataFrame([cell[:3] for cell in cells for _ in range(cell[3])], columns=["site", "treated", "sick"])
    for site_effects, ratio in (True, 2), (False, 9):
        run = analyse(table, {"name": "glm", "site_effects": site_effects}, label="sick")
        assert written(run, "coefficients.csv")["ratio"][1] == pytest.approx(ratio, rel=1e-9)


@pytest.mark.parametrize("option", ["exposure", "offset"])
def test_rates_are_fitted_and_predicted(option):
    table = with_only(patients(), "visits", "years").dropna()
    offset = np.log(table["years"])
    given = table if option == "exposure" else table.assign(years=offset)
    run = analyse(given, {"name": "glm", option: "years", "site_effects": False}, label="visits")
    reference = pooled(table.drop(columns="years"), "visits", FAMILIES["visits"], False, offset=offset)
    assert_equal(run, reference, site_effects=False)
    np.testing.assert_allclose(fedsim.predict(run, given)["prediction"], reference.fittedvalues, rtol=1e-8)


@pytest.mark.parametrize("positive", [0, 1])
def test_with_site_effects_the_predictions_add_up_to_the_events(positive):
    table = with_only(patients(), "sick").dropna()
    run = analyse(table, "glm", label="sick", positive=positive)
    assert fedsim.predict(run, table)["p_1"].sum() == pytest.approx(table["sick"].sum())
    assert (written(run, "coefficients.csv").set_index("term")["estimate"]["age"] > 0) == positive


def test_a_stated_reference_is_the_one_compared_with():
    table = with_only(patients(), "sick")
    ours = written(analyse(table, {"name": "glm", "reference": {"Arm": "Low"}}, label="sick"), "coefficients.csv")
    first = pooled(table, "sick", FAMILIES["sick"]).params
    assert ours.set_index("term")["estimate"]["arm=high"] == pytest.approx(first["arm=high"] - first["arm=low"])
    assert ours["reference"].dropna().tolist() == ["low", "low"]


def test_imputation_fills_a_gap_with_the_pooled_mean():
    table = with_only(patients(), "sick")
    run = analyse(table, {"name": "glm", "impute": True}, label="sick")
    assert_equal(run, pooled(table.fillna({"dose": table["dose"].mean()}), "sick", FAMILIES["sick"]))


def test_the_ridge_equals_scikit_learns_on_standardised_columns():
    from sklearn.linear_model import LogisticRegression

    table = patients().dropna()[["site", "age", "dose", "sick"]]
    run = analyse(table, {"name": "glm", "ridge": 20, "site_effects": False}, label="sick")
    spreads = table[["age", "dose"]].std(ddof=0)
    theirs = LogisticRegression(C=1 / 20, solver="newton-cholesky", tol=1e-12)
    theirs.fit(table[["age", "dose"]] / spreads, table["sick"])
    np.testing.assert_allclose(written(run, "coefficients.csv")["estimate"][1:], theirs.coef_[0] / spreads, rtol=1e-6)


def test_the_sites_own_estimates_are_compared_by_cochrans_q():
    table = patients(400)[["site", "age", "cost"]]
    table["cost"] += 40 * table["age"] * (table["site"] == "west")
    run = analyse(table, "glm", label="cost")
    slopes = np.array([np.polyfit(own["age"], own["cost"], 1)[0] for _, own in table.groupby("site")])
    weights = table.groupby("site")["age"].agg(lambda age: age.var(ddof=0) * len(age)).to_numpy()
    q = weights @ (slopes - np.average(slopes, weights=weights)) ** 2 / pooled(table, "cost", FAMILIES["cost"]).scale
    ours = written(run, "coefficients.csv").iloc[1]
    assert (ours["i_squared"], ours["p_heterogeneity"]) == pytest.approx((1 - 2 / q, chi2.sf(q, 2)))
    assert "The sites' own estimates differ for 'age'" in said(run)


def test_the_sites_own_logistic_fits_are_statsmodels_unless_they_separate():
    table = patients(400)[["site", "age", "sick"]]
    table.loc[table["site"] == "west", "sick"] = 1 * (table["age"] > 50)
    fits = [pooled(table[table["site"] == site], "sick", FAMILIES["sick"]) for site in ("east", "north")]
    q = (fits[0].params["age"] - fits[1].params["age"]) ** 2 / sum(fit.bse["age"] ** 2 for fit in fits)
    ours = written(analyse(table, "glm", label="sick"), "coefficients.csv")
    assert ours["p_heterogeneity"][1] == pytest.approx(chi2.sf(q, 1), rel=1e-4)


@pytest.mark.parametrize("is_secure", [False, True])
def test_huge_and_tiny_units_cost_no_digits(is_secure):
    table = with_only(patients(), "cost")
    scaled = table.assign(cost=table["cost"] * 1e9, dose=table["dose"] * 1e-9, age=table["age"] + 1e5)
    run = analyse(scaled, "glm", {"min_count": 1, "secure_sum": is_secure}, label="cost")
    ours, theirs = written(run, "coefficients.csv").set_index("term")["estimate"], pooled(table, "cost", None).params
    assert (ours["dose"], ours["age"]) == pytest.approx((1e18 * theirs["dose"], 1e9 * theirs["age"]), rel=1e-7)


def test_the_last_digits_of_the_preprocessing_do_not_reach_the_fit():
    inputs = [
        Inputs([Feature(name="x", kind="numeric", width=1, mean=0.5 * factor, spread=1.091 * factor)], {})
        for factor in (1 - 1e-15, 1 + 1e-15)
    ]
    assert (inputs[0].centres, inputs[0].scales) == (inputs[1].centres, inputs[1].scales)


def test_a_step_that_overshoots_is_halved():
    rng = np.random.default_rng(0)
    x = rng.exponential(1, 200).round(2)
    table = pd.DataFrame({"site": ["a", "b"] * 100, "x": x, "visits": rng.poisson(np.exp(2 * x - 3))})
    table.loc[0, ["x", "visits"]] = 9, 3_000_000
    assert_equal(analyse(table, "glm", label="visits"), pooled(table, "visits", FAMILIES["visits"]))


@pytest.mark.parametrize("label", ["sick", "visits"])
def test_a_site_with_no_events_adds_nothing(label):
    table = with_only(patients(), label)
    table.loc[table["site"] == "west", label] = 0
    run = analyse(table, "glm", label=label)
    assert_equal(run, pooled(table[table["site"] != "west"], label, FAMILIES[label]))
    assert "Sites with only one outcome tell nothing about the terms: 1 of 3" in said(run)


@pytest.mark.parametrize("lacking", ["control", "high"])
def test_a_site_may_lack_a_category(lacking):
    table = with_only(patients(), "sick").query("site != 'north' or arm != @lacking")
    assert_equal(analyse(table, "glm", {}, label="sick"), pooled(table, "sick", FAMILIES["sick"]))


@pytest.mark.parametrize("site_effects", [True, False])
@pytest.mark.parametrize(
    ("label", "change", "named"),
    [
        ("sick", "age > 60", "'age'"),
        ("sick", "sick * (arm != 'low')", "'arm': the outcome of some rows follows exactly from 'arm=low',"),
        ("sick", "sick * (arm != 'control')", "'arm'"),
        ("visits", "visits * (arm != 'high')", "'arm'"),
    ],
)
def test_separation_names_its_column(label, change, named, site_effects):
    table = with_only(patients(), label)
    table[label] = table.eval(change).astype(int)
    assert f"separation in {named}" in error_of(table, {"name": "glm", "site_effects": site_effects}, label=label)


def test_a_ridge_gives_separated_rows_a_finite_fit():
    table = with_only(patients(), "sick").eval("sick = 1 * (age > 60)")
    ours = written(analyse(table, {"name": "glm", "ridge": 1}, label="sick"), "coefficients.csv")
    assert 0.1 < ours.set_index("term")["estimate"]["age"] < 2


def test_collinear_columns_are_named_and_no_others():
    message = error_of(with_only(patients(), "sick").eval("months = 12 * age + dose / 10"))
    assert all(f"'{name}'" in message for name in ("age", "dose", "months")) and "arm" not in message
    assert "collinear" in message


def test_a_column_that_only_tells_the_sites_apart_is_named():
    table = with_only(patients(), "sick")
    table["beds"] = table["site"].map({"east": 300, "north": 410, "west": 355})
    assert "'beds' does not vary within any site" in error_of(table)


@pytest.mark.parametrize(
    ("options", "data", "words"),
    [
        ({}, {"label": "arm"}, "it has 3 classes, and a logistic regression takes two"),
        ({}, {"label": ["cost", "visits"]}, "a regression predicts one column"),
        ({}, {"label": "cost", "task": f"{ROOT}/tests/crossing_code.py:Squares"}, "a regression has its own loss"),
        ({}, {"label": "died", "time": "day"}, "For a time to an event, use cox"),
        ({"reference": {"arm": "placebo"}}, {}, "column 'arm' has no category 'placebo'"),
        ({"reference": {"age": 30}}, {}, "column 'age' holds numbers"),
        ({"offset": "yaers"}, {}, "Did you mean 'years'"),
        ({"family": "binomial", "exposure": "years"}, {}, "it is for the family poisson"),
    ],
)
def test_a_scenario_that_does_not_fit_is_refused_before_the_run(options, data, words):
    assert words in refusal_of(scenario_of(patients(60), {"name": "glm"} | options, **{"label": "sick"} | data))


@pytest.mark.parametrize(
    ("options", "change", "words"),
    [
        ({"family": "poisson"}, "visits = visits - 1", "the label is negative"),
        ({"exposure": "years"}, "years = years - 1", "'years' is not above 0"),
        ({"offset": "years"}, "years = years * 365", "use strategy.exposure"),
    ],
)
def test_values_that_do_not_fit_the_family_are_named(options, change, words):
    table = with_only(patients(), "visits", "years").eval(change)
    assert words in error_of(table, {"name": "glm"} | options, label="visits")


def test_numbered_classes_are_not_taken_for_counts():
    table = with_only(patients()).eval("stage = age % 3")
    assert "could be a count, a score or the number of a class" in error_of(table, label="stage")


def test_counts_that_vary_too_much_are_pointed_out():
    table = with_only(patients(), "visits").eval("visits = 6 * visits")
    assert "the intervals are too narrow" in said(analyse(table, "glm", label="visits"))


@pytest.mark.parametrize(
    ("key", "value"), [("clients_per_round", 2), ("model", "mlp"), ("privacy", {"level": "client", "epsilon": 1})]
)
def test_settings_that_would_change_the_result_are_refused(key, value):
    assert key in refusal_of(scenario_of(with_only(patients(60), "sick"), "glm", label="sick") | {key: value})
