"""Whole runs of boosted trees, against scikit-learn and XGBoost."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import fedsim
from fedsim.strategies.trees import strategy as strategy_module

from support import read_csv, run_of

LABELS = {"binary": "sick", "classes": "grade", "regression": "cost"}
tasks = pytest.mark.parametrize("task", LABELS)
DEALS = [
    {"name": "iid", "clients": 1},
    {"name": "iid", "clients": 7},
    {"name": "site", "column": "hospital"},
]


def patients(rows=400, seed=0):
    """Numbers with gaps that tell, a date, and categories of which one is only at the hospital "north"."""
    rng = np.random.default_rng(seed)
    age, dose = rng.integers(20, 80, rows), rng.normal(0, 1, rows).round(1)
    hospital = rng.choice(["north", "south", "east"], rows, p=[0.5, 0.3, 0.2])
    blood = np.where((hospital == "north") & (rng.random(rows) < 0.3), "früh", rng.choice(["a", "b", "ab", "o"], rows))
    is_gap = rng.random(rows) < 0.2
    score = (age - 50) / 15 + np.where(is_gap, 1.5, dose) + 2 * np.isin(blood, ["b", "früh"]) - 1
    noisy = score + rng.normal(0, 0.7, rows)
    columns = {
        "hospital": hospital,
        "age": age,
        "dose": np.where(is_gap, np.nan, dose),
        "blood": np.where(rng.random(rows) < 0.1, None, blood),
        "seen": (np.datetime64("2021-01-13") + rng.integers(0, 200, rows)).astype(str),
        "sick": np.where(noisy > 0, "yes", "no"),
        "grade": np.array(["high", "low", "mid"])[np.digitize(noisy, [-1, 1])],
        "cost": (1000 + 300 * noisy).round(2),
    }
    return pd.DataFrame(columns)


def scenario(task="binary", table=None, inputs=("age", "dose", "blood", "seen"), **options):
    table = patients() if table is None else table
    return {
        "data": {"source": table[["hospital", *inputs, LABELS[task]]], "label": LABELS[task], "test": 0},
        "partition": {"name": "site", "column": "hospital"},
        "strategy": {"name": "boosted-trees", "depth": 3, "min_leaf": 10} | options,
        "rounds": 4,
    }


def predicted(run, table):
    """The numbers that `fedsim predict` gives, in the form that XGBoost gives them."""
    columns, preparation = fedsim.predict(run, table), run.preparation
    if len(preparation.classes) > 2:
        return columns[[f"p_{label}" for label in preparation.classes]].to_numpy()
    if preparation.classes:
        return columns[f"p_{preparation.positive_label}"].to_numpy()
    return columns["prediction"].to_numpy()


def by_xgboost(run, table, unknown=np.nan):
    """From nothing but the file."""
    booster = xgboost.Booster(model_file=run.path / "model.json")
    inputs = table[booster.feature_names].copy()
    for name, categories in json.loads(booster.attr("categories")).items():
        codes = inputs[name].map({category: code for code, category in enumerate(categories)})
        inputs[name] = codes.astype(float).mask(codes.isna() & inputs[name].notna(), unknown)
    if "seen" in inputs:
        inputs["seen"] = (pd.to_datetime(inputs["seen"]) - pd.Timestamp(0)).dt.days
    return booster.inplace_predict(inputs.to_numpy(float))


def leaves_of(run):
    weights = run.weights
    return weights["rows"][weights["left"] == torch.arange(len(weights["left"]))]


def notes_of(run):
    return " ".join(exhibit["text"] for exhibit in run.details["exhibits"] if exhibit["form"] == "note")


@tasks
def test_the_trees_are_the_same_however_the_rows_are_dealt(task):
    shuffled = scenario(task, patients().sample(frac=1, random_state=1))
    shuffled["data"]["drop"] = ["hospital"]
    files = {(run_of(scenario(task), privacy={"min_count": 1}).path / "model.json").read_bytes()}
    for partition in DEALS[:2]:
        run = run_of(shuffled | {"partition": partition}, privacy={"min_count": 1})
        files.add((run.path / "model.json").read_bytes())
    assert len(files) == 1


@tasks
def test_the_secure_sum_changes_no_tree(task):
    plain, secure = (run_of(scenario(task), rounds=2, privacy={"secure_sum": choice}) for choice in (None, True))
    assert plain.model_sha256 == secure.model_sha256
    assert (secure.history["bytes_up"] > 1.5 * plain.history["bytes_up"]).all()


@tasks
def test_the_trees_are_those_of_scikit_learn_on_the_pooled_rows(task):
    # It has other rules for small groups of gaps and categories, and other cuts between the training values.
    table = patients().fillna({"dose": 3})
    run = run_of(scenario(task, table, ("age", "dose")), rounds=8, privacy={"min_count": 1})
    kind = HistGradientBoostingRegressor if task == "regression" else HistGradientBoostingClassifier
    pooled = kind(max_iter=8, max_depth=3, min_samples_leaf=10, l2_regularization=1.0)
    pooled.fit(x := table[["age", "dose"]], table[LABELS[task]])
    expected = pooled.predict(x) if task == "regression" else pooled.predict_proba(x)
    np.testing.assert_allclose(predicted(run, table), expected[:, 1] if task == "binary" else expected, rtol=1e-5)


@tasks
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_xgboost_predicts_the_same_from_the_file(task, precision):
    run, new = run_of(scenario(task, depth=4), runtime={"precision": precision}), patients(300, seed=1)
    new.loc[::7, "blood"], new.loc[::5, "age"], new.loc[::11, "dose"] = "never seen", np.nan, 1e30
    assert run.weights["sets"].any() and (run.weights["input"] >= 4).any()  # categories, and gaps that go right
    for unknown in (np.nan, -1):
        np.testing.assert_allclose(by_xgboost(run, new, unknown), predicted(run, new), rtol=1e-5)


def test_the_file_gives_the_chance_of_the_positive_class_where_that_is_the_first():
    run, table = run_of(scenario(), data={"positive": "no"}), patients()
    chances = by_xgboost(run, table)
    np.testing.assert_allclose(chances, fedsim.predict(run, table)["p_no"], rtol=1e-5)
    assert chances[table["sick"] == "no"].mean() > chances[table["sick"] == "yes"].mean() + 0.1


def test_the_importances_are_xgboosts_total_gains():
    run = run_of(scenario())
    booster, rows = xgboost.Booster(model_file=run.path / "model.json"), read_csv(run.path / "importances.csv")
    used = [row for row in rows if row["splits"] != "0"]
    gains, splits = (booster.get_score(importance_type=kind) for kind in ("total_gain", "weight"))
    assert {row["column"]: float(row["gain"]) for row in used} == pytest.approx(gains, rel=1e-5)
    assert {row["column"]: int(row["splits"]) for row in used} == splits
    assert sum(float(row["importance"]) for row in rows) == pytest.approx(1) and rows[-1]["column"] == "seen"


def test_classes_that_grow_in_separate_requests_give_the_same_predictions(monkeypatch):
    together = run_of(scenario("classes"))
    monkeypatch.setattr(strategy_module, "_CELLS_IN_A_REPLY", 1)
    apart, table = run_of(scenario("classes")), patients()
    assert apart.model_sha256 != together.model_sha256  # the nodes are in another order
    np.testing.assert_array_equal(predicted(apart, table), predicted(together, table))
    np.testing.assert_array_equal(by_xgboost(apart, table), by_xgboost(together, table))
