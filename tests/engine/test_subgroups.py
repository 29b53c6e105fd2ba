"""Metrics by subgroup, and the floor that they keep."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import fedsim
from fedsim.common.floor import separable_groups

from support import HOSTILE, by_hospital, refusal_of, run_of, visits


def subgroups_of(test, subgroups, train=None, data={}, **overrides):  # noqa: B006
    """The run, and its subgroups.csv by group."""
    scenario = by_hospital(visits(200) if train is None else train, test=test, **data)
    finished = run_of(scenario | {"evaluate": {"subgroups": subgroups}}, **overrides)
    return finished, finished.table("subgroups.csv").set_index("group")


def test_the_metrics_are_scikit_learns_on_each_groups_rows_also_for_a_column_that_is_no_input():
    test = visits(300, 1)
    finished, table = subgroups_of(test, ["smoker", {"age": [60, 45]}], data={"drop": ["row_id", "smoker"]})
    assert "smoker" not in [feature.name for feature in finished.preparation.features]
    predicted = fedsim.predict(finished, test)
    groups = {"yes": test["smoker"] == "yes", "45 to under 60": test["age"].between(45, 59), "(all)": test["age"] > 0}
    for group, rows in groups.items():
        is_sick, chances = test["outcome"][rows] == "sick", predicted["p_sick"][rows]
        expected = rows.sum(), metrics.roc_auc_score(is_sick, chances), metrics.brier_score_loss(is_sick, chances)
        assert table.loc[group, ["rows", "auc", "brier"]].tolist() == pytest.approx(expected)
    assert table.loc["(all)", ["auc_low", "auc_high"]].tolist() == pytest.approx(finished.intervals["auc"])


def test_asking_for_subgroups_leaves_the_model_as_it_is():
    scenario = by_hospital(visits())
    assert run_of(scenario, **{"evaluate.subgroups": "smoker"}).model_sha256 == run_of(scenario).model_sha256


@pytest.mark.parametrize("strategy", ["fedavg", "local"])
def test_a_small_group_is_withheld_with_the_next_smallest(strategy):
    test = visits(103, 1).assign(smoker=["yes"] * 60 + ["no"] * 40 + ["früher"] * 3)
    _, table = subgroups_of(test, "smoker", strategy=strategy)
    assert table["rows"].dropna().to_dict() == {"(all)": 103, "yes": 60}
    assert table.loc[["no", "früher"]].drop(columns="column").isna().all(axis=None)


def test_a_group_with_a_rare_label_has_no_metric_by_label_and_nor_has_its_complement():
    test = visits(80, 1).assign(smoker=["yes", "no"] * 40, outcome=["sick"] * 4 + ["sick", "well"] * 8 + ["well"] * 60)
    _, table = subgroups_of(test, "smoker")
    assert table.loc[["yes", "no"], ["accuracy", "brier"]].notna().all(axis=None)
    assert table.loc[["yes", "no"], ["auc", "sensitivity", "calibration_slope"]].isna().all(axis=None)


def test_two_columns_that_differ_in_a_few_rows_do_not_give_those_away():
    train, test = visits(200).assign(ward=["p", "q"] * 100), visits(100, 1).assign(smoker=["yes"] * 50 + ["no"] * 50)
    _, table = subgroups_of(test.assign(ward=["p"] * 52 + ["q"] * 48), ["smoker", "ward"], train)
    assert set(table["rows"].dropna().index) == {"(all)", "yes", "no"}


@pytest.mark.parametrize("seed", range(30))
def test_no_combination_of_the_groups_that_are_told_singles_out_a_few_rows(seed):
    rng = np.random.default_rng(seed)
    places = np.column_stack([rng.choice(3, 16, p=rng.dirichlet([2, 2, 2])) for _ in range(2)])
    groups = [own == group for own in places.T for group in range(3)]
    told = np.array([np.ones(16), *(groups[index] for index in separable_groups(groups, [(np.ones(16), 3)]))])
    rank = np.linalg.matrix_rank(told)
    assert all(np.linalg.matrix_rank(np.delete(told, rows, axis=1)) == rank for rows in combinations(range(16), 2))


def test_a_regression_has_its_errors_by_group():
    test = visits(300, 1)
    finished, table = subgroups_of(test, "smoker", data={"label": "age"})
    errors = (fedsim.predict(finished, test)["prediction"] - test["age"])[test["smoker"] == "no"]
    assert table.loc["no", ["mae", "calibration_intercept"]].tolist() == pytest.approx(
        [errors.abs().mean(), -errors.mean()], abs=1e-4
    )


def test_a_survival_task_has_its_c_index_by_group():
    concordance_index = pytest.importorskip("lifelines.utils").concordance_index
    train, test = (visits(200, seed).assign(days=lambda own: 900 - 9 * own["age"] + own["row_id"]) for seed in (0, 1))
    finished, table = subgroups_of(test, "smoker", train, {"time": "days", "positive": "sick"})
    own = test.assign(risk=fedsim.predict(finished, test)["risk"]).query("smoker == 'no'")
    expected = concordance_index(own["days"], -own["risk"], own["outcome"] == "sick")
    assert table.loc["no", "c_index"] == pytest.approx(expected)


@pytest.mark.usefixtures("with_reports")
def test_the_names_of_groups_stay_text():
    train = visits(200).assign(smoker=np.resize(HOSTILE, 200))
    finished, table = subgroups_of(train, "smoker", train, rounds=1)
    assert (
        set(HOSTILE) <= set(table.index)
        and "=1+1" not in pd.read_csv(finished.path / "subgroups.csv")["group"].tolist()
    )
    page = (finished.path / "report.html").read_text()
    assert "smoker: &lt;script&gt;" in page and "<script>" not in page and "Calibration" in page


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"evaluate.subgroups": "smokr"}, "no column 'smokr', which evaluate.subgroups names. Did you mean 'smoker'?"),
        ({"evaluate.subgroups": "age"}, "Give the points at which to cut it, as in {age: [40, 65]}"),
        ({"evaluate.subgroups": {"age": "old"}}, "Make it columns, with numbers for any cut points"),
        ({"evaluate.subgroups": "smoker", "data.test": 0}, "there are no test rows"),
    ],
)
def test_subgroups_that_cannot_be_made_are_refused(overrides, message):
    assert message in refusal_of(by_hospital(visits()), **overrides)
