import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import multivariate_logrank_test

import fedsim
from fedsim.clients.statistics.likelihoods import partial_likelihood

from cohorts import analyse, lung, patients, redealt, said, scenario_of, with_only, written
from support import needs_data, refusal_of

DIED = {"label": "died", "time": "day"}
LUNG = {"label": "status", "time": "time"}


def assert_equals_cox(run, table, label, time):
    table = table.dropna()
    table = pd.get_dummies(table, columns=list({"arm"} & set(table)), prefix_sep="=", drop_first=True, dtype=float)
    theirs = CoxPHFitter().fit(
        table, time, label, strata="site", fit_options={"precision": 1e-11, "r_precision": 1e-15}
    )
    ours = written(run, "coefficients.csv").set_index("term")
    assert set(ours.index) == set(theirs.summary.index)
    expected = theirs.summary.loc[ours.index, ["coef", "se(coef)", "coef lower 95%", "coef upper 95%", "p"]]
    np.testing.assert_allclose(ours[["estimate", "std_error", "low", "high", "p_value"]], expected, 1e-5, 1e-8)
    assert run.metrics["c_index"] == pytest.approx(theirs.concordance_index_, abs=1e-9)
    assert run.metrics["log_likelihood"] == pytest.approx(theirs.log_likelihood_)


def test_efrons_ties_by_hand():
    # Two of three rows die together. With risks 1, 1 and 1, the risk sets count 3 and 3 - 2/2 = 2, and their means of
    # x = (1, 0, 0) are 1/3 and (1 - 1/2) / 2 = 1/4.
    found = partial_likelihood(np.array([[1.0], [0], [0]]), np.array([4.0, 4, 9]), np.array([1.0, 1, 0]), np.zeros(3))
    assert found.value == pytest.approx(-np.log(3 * 2))
    assert found.score[0] == pytest.approx(1 - 1 / 3 - 1 / 4)
    assert found.information[0, 0] == pytest.approx(1 / 3 * 2 / 3 + 1 / 4 * 3 / 4)


@pytest.mark.parametrize("is_secure", [False, True])
def test_cox_equals_the_stratified_pooled_fit(is_secure):
    table = with_only(patients(), "day", "died")
    assert_equals_cox(analyse(table, "cox", {"min_count": 1, "secure_sum": is_secure}, **DIED), table, **DIED)


@needs_data("lung")
@pytest.mark.parametrize("sites", [None, 1, 4])
def test_cox_on_the_lung_trial_however_it_is_dealt(sites):
    table = redealt(lung(), sites) if sites else lung()
    assert_equals_cox(analyse(table, "cox", **LUNG), table, **LUNG)


@needs_data("tcga_brca")
@pytest.mark.slow
def test_cox_on_six_regions_of_tcga():
    folder = Path(os.environ["FEDSIM_DATA"], "tcga_brca")
    regions = pd.read_csv(folder / "train_test_split.csv").set_index("pid")["fold2"].str[-1]
    whole = pd.read_csv(folder / "brca.csv").set_index("pid").join(("r" + regions).rename("site"), how="inner")
    with pytest.raises(fedsim.InputError, match="collinear"):
        analyse(whole, "cox", label="E", time="T")
    table = whole[["site", "age_at_index", *whole.filter(regex="tumor_stage_stage i+a$"), "E", "T"]]
    assert_equals_cox(analyse(table, "cox", label="E", time="T"), table, "E", "T")


def test_cox_with_a_site_that_has_no_events_and_one_that_lacks_a_category():
    table = with_only(patients(), "day", "died").query("site != 'north' or arm != 'control'").copy()
    table.loc[table["site"] == "west", "died"] = 0
    assert_equals_cox(analyse(table, "cox", {}, **DIED), table, **DIED)


def test_cox_predicts_the_log_relative_hazard():
    table = patients()[["site", "age", "day", "died"]]
    run = analyse(table, "cox", **DIED)
    expected = written(run, "coefficients.csv")["estimate"][0] * (table["age"] - table["age"].mean())
    np.testing.assert_allclose(fedsim.predict(run, table)["risk"], expected, atol=1e-10)


def test_with_test_rows_the_c_index_is_theirs():
    metrics = analyse(with_only(patients(), "day", "died"), "cox", test=0.3, **DIED).metrics
    assert 0.55 < metrics["c_index"] != metrics["train_c_index"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("died = died * (arm != 'low')", "separation in 'arm'"),
        ("twice = 2 * age", "'age' and 'twice' are collinear|'twice' and 'age' are collinear"),
        ("day = day - 50", "line .*negative"),
    ],
)
def test_cox_names_what_cannot_be_fitted(change, words):
    with pytest.raises(fedsim.InputError, match=words):
        analyse(with_only(patients(), "day", "died").eval(change), "cox", **DIED)


@pytest.mark.parametrize("strategy", ["cox", "kaplan-meier"])
def test_a_missing_time_is_asked_for(strategy):
    assert "data.time: a survival analysis needs" in refusal_of(scenario_of(patients(60), strategy, label="died"))


def assert_equals_curves(run, table, by, label, time):
    ours = written(run, "survival.csv")
    for group, rows in table.groupby(by) if by else [("all", table)]:
        theirs, own = KaplanMeierFitter().fit(rows[time], rows[label]), ours[ours["group"] == group]
        expected = pd.concat([theirs.event_table, theirs.survival_function_, theirs.confidence_interval_], axis=1)
        assert set(own["time"]) >= set(rows.loc[rows[label] == 1, time])
        expected = expected.reindex(own["time"], method="ffill")
        np.testing.assert_allclose(own[["survival", "low", "high"]], expected.iloc[:, -3:], atol=1e-10)
        if not run.settings["strategy"]["times"]:
            np.testing.assert_equal(own[["at_risk", "events", "censored"]].values, expected.iloc[:, [4, 1, 2]].values)
    if by:
        test = multivariate_logrank_test(table[time], table[by], table[label])
        assert (run.metrics["log_rank"], run.metrics["p_value"]) == pytest.approx((test.test_statistic, test.p_value))


@needs_data("lung")
@pytest.mark.parametrize(("sites", "by"), [(None, "sex"), (1, None), (5, "ph.ecog")])
def test_kaplan_meier_on_the_lung_trial_however_it_is_dealt(sites, by):
    table = redealt(lung(), sites) if sites else lung()
    run = analyse(table, {"name": "kaplan-meier", "by": by}, **LUNG)
    assert_equals_curves(run, table.dropna(subset=by or "time"), by, **LUNG)


def test_kaplan_meier_finds_times_that_are_no_short_decimals():
    table = patients(120).eval("day = day / 365.25")
    table.loc[:2, "day"] = 0
    run = analyse(table, {"name": "kaplan-meier", "by": "arm"}, {"min_count": 1, "secure_sum": True}, **DIED)
    assert_equals_curves(run, table, "arm", **DIED)


def test_a_stated_grid_of_the_event_times_is_exact():
    table = patients().eval("day = day + 3 * (1 - died) * (age > 60)").query("site != 'west' or died == 0")
    strategy = {"name": "kaplan-meier", "by": "arm", "times": table.query("died == 1")["day"].tolist()}
    assert_equals_curves(analyse(table, strategy, **DIED), table, "arm", **DIED)


@pytest.mark.parametrize(("copies", "privacy"), [(1, {"min_count": 1}), (5, {})])
def test_a_coarse_grid_gives_the_life_table(copies, privacy):
    # To day 10: 10 rows, 2 events, and 2 censored who count as 1, so 1 - 2/9. To day 20: 6 rows and 3 events.
    table = pd.DataFrame({"day": [2, 3, 5, 8, 11, 12, 19, 25, 31, 44], "died": [1, 0, 1, 0, 1, 1, 1, 0, 1, 0]})
    table = pd.concat([table.assign(site=["a", "b"] * 5)] * copies)
    run = analyse(table, {"name": "kaplan-meier", "times": [10, 20]}, privacy, **DIED)
    assert written(run, "survival.csv")["survival"].tolist() == pytest.approx([7 / 9, 7 / 9 * 3 / 6])
    assert run.metrics["median"] == 17.1  # 10 + 10 * (7/9 - 1/2) / (7/9 - 7/18)


@needs_data("lung")
def test_under_the_floor_the_curves_stay_near_the_exact_ones():
    table = redealt(lung(), 3)
    run = analyse(table, {"name": "kaplan-meier", "by": "sex"}, {}, **LUNG)
    for sex, own in written(run, "survival.csv").query("events > 0").groupby("group"):
        exact = KaplanMeierFitter().fit(*table[table["sex"] == sex][["time", "status"]].T.values)
        np.testing.assert_allclose(own["survival"], exact.predict(own["time"]), atol=0.03)
    exact_test = multivariate_logrank_test(table["time"], table["sex"], table["status"])
    assert run.metrics["log_rank"] == pytest.approx(exact_test.test_statistic, rel=0.1)
    assert "Under privacy.min_count, times are merged" in said(run)
