"""Whole runs of boosted trees, against scikit-learn and XGBoost."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import xgboost
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import roc_auc_score

import fedsim
from fedsim.clients.trees import rows as rows_module
from fedsim.clients.trees.ensemble import Ensemble
from fedsim.strategies.trees import strategy as strategy_module

from boosting import INPUTS, LABELS, by_xgboost, patients, predicted, scenario
from cohorts import NO_FLOOR, heart, lung
from reader import follow
from support import federation_of, needs_data, read_csv, refusal_of, run_of

slow = pytest.mark.slow
tasks = pytest.mark.parametrize("task", LABELS)


@tasks
def test_the_trees_are_the_same_however_the_rows_are_dealt(task):
    shuffled = scenario(task, patients().sample(frac=1, random_state=1))
    shuffled["data"]["drop"] = ["hospital"]
    files = {(run_of(scenario(task), privacy=NO_FLOOR).path / "model.json").read_bytes()}
    for clients in (1, 7):
        run = run_of(shuffled | {"partition": {"name": "iid", "clients": clients}}, privacy=NO_FLOOR)
        files.add((run.path / "model.json").read_bytes())
    assert len(files) == 1


@tasks
def test_the_secure_sum_changes_no_tree(task):
    plain, secure = (run_of(scenario(task), rounds=2, privacy={"secure_sum": choice}) for choice in (None, True))
    assert plain.model_sha256 == secure.model_sha256
    assert (secure.history["bytes_up"] > 1.5 * plain.history["bytes_up"]).all()


@pytest.mark.parametrize("task", ["binary", "classes", "regression"])
def test_the_trees_are_those_of_scikit_learn_on_the_pooled_rows(task):
    # It has other rules for small groups of gaps and categories, and other cuts between the training values.
    table = patients().fillna({"dose": 3})
    run = run_of(scenario(task, table, ("age", "dose")), rounds=8, privacy=NO_FLOOR)
    kind = HistGradientBoostingRegressor if task == "regression" else HistGradientBoostingClassifier
    pooled = kind(max_iter=8, max_depth=3, min_samples_leaf=10, l2_regularization=1.0)
    pooled.fit(x := table[["age", "dose"]], table[LABELS[task]])
    expected = pooled.predict(x) if task == "regression" else pooled.predict_proba(x)
    np.testing.assert_allclose(predicted(run, table), expected[:, 1] if task == "binary" else expected, rtol=1e-5)


@pytest.mark.parametrize(("task", "precision"), [*((task, "float64") for task in LABELS), ("binary", "float32")])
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


def test_blocks_of_rows_add_up_to_the_same_trees(monkeypatch):
    table = patients(1500)
    whole = run_of(scenario("classes", table, bins=4), rounds=2)
    monkeypatch.setattr(rows_module, "_VALUES_AT_ONCE", 1)
    assert run_of(scenario("classes", table, bins=4), rounds=2).model_sha256 == whole.model_sha256


def test_survival_trees_are_those_of_xgboost_on_the_pooled_rows():
    table = patients().fillna({"dose": 3})
    table.loc[table["hospital"] == "east", "died"] = 0  # a site with no events
    run = run_of(scenario("survival", table, ("age", "dose"), min_leaf=1), rounds=6, privacy=NO_FLOOR)
    pooled = xgboost.DMatrix(table[["age", "dose"]], table["days"].where(table["died"] == 1, -table["days"]))
    options = {"tree_method": "exact", "max_depth": 3, "eta": 0.1, "min_child_weight": 1e-3, "base_score": 1}
    booster = xgboost.train({"objective": "survival:cox"} | options, pooled, 6)
    np.testing.assert_allclose(predicted(run, table), booster.predict(pooled), rtol=1e-5)


def test_class_weights_are_scikit_learns():
    table = patients().fillna({"dose": 3})
    run = run_of(scenario("binary", table, ("age", "dose")), train={"class_weights": "balanced"}, privacy=NO_FLOOR)
    options = {"max_iter": 4, "max_depth": 3, "min_samples_leaf": 10, "l2_regularization": 1.0}
    pooled = HistGradientBoostingClassifier(class_weight="balanced", **options).fit(
        x := table[["age", "dose"]], table["sick"]
    )
    np.testing.assert_allclose(predicted(run, table), pooled.predict_proba(x)[:, 1], rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_a_labels_unit_changes_no_split(scale):
    table = patients()
    usual, scaled = (run_of(scenario("regression", table.assign(cost=table["cost"] * by))) for by in (1, scale))
    np.testing.assert_allclose(predicted(scaled, table), scale * predicted(usual, table), rtol=1e-5)


def test_a_label_in_the_billions_passes_the_secure_sum():
    table = patients().assign(cost=lambda rows: rows["cost"] * 1e7)
    assert run_of(scenario("regression", table), rounds=2, privacy={"secure_sum": True}).rounds == 2


def test_values_that_float32_cannot_tell_apart_get_a_warning(caplog):
    table = patients()
    run_of(scenario("regression", table.assign(age=table["age"] + 17e8, cost=table["cost"] + 1e10)), rounds=1)
    assert all(
        f"the values of {name} differ mostly in later ones" in caplog.text for name in ("column 'age'", "the label")
    )
    assert "'dose'" not in caplog.text


def test_a_label_beyond_float32_is_refused():
    with pytest.raises(fedsim.InputError, match="Use another unit"):
        run_of(scenario("regression", patients().assign(cost=lambda rows: rows["cost"] * 1e40)))


def test_a_copy_of_a_column_and_a_constant_change_no_prediction():
    table = patients()
    wider = table.assign(months=12 * table["age"], ward=1)
    plain, collinear = run_of(scenario()), run_of(scenario(table=wider, inputs=[*INPUTS, "months", "ward"]))
    np.testing.assert_array_equal(predicted(collinear, wider), predicted(plain, table))
    assert {row["column"]: row["splits"] for row in read_csv(collinear.path / "importances.csv")}["months"] == "0"


def test_separation_leaves_the_predictions_finite():
    table = patients().assign(sick=lambda rows: np.where(rows["age"] > 50, "yes", "no"))
    run = run_of(scenario(table=table, l2=0, learning_rate=1), rounds=40, evaluate={"every": 0})
    chances = predicted(run, table)
    assert ((chances > 0.999) == (table["sick"] == "yes")).all() and 0 < chances.min() < chances.max() < 1


def test_a_category_that_two_sites_lack_is_learnt_from_the_third():
    table = patients()
    run, rows = run_of(scenario("regression"), rounds=15), table.assign(age=50, dose=0)[:1]
    rare, high, low = (predicted(run, rows.assign(blood=blood))[0] for blood in ("früh", "b", "a"))
    assert set(table.loc[table["blood"] == "früh", "hospital"]) == {"north"}
    assert min(rare, high) > low + 300  # the true effect of both is 600


def test_a_column_with_more_categories_than_bins_keeps_the_commonest():
    rng = np.random.default_rng(0)
    codes = np.concatenate([np.arange(300).repeat(3), rng.integers(290, 300, 600)])
    table = patients(len(codes)).assign(blood=[f"c{code}" for code in codes], cost=100.0 * (codes % 2) + codes / 7)
    run = run_of(scenario("regression", table, ["blood"], min_leaf=1), data={"categorical": "blood"}, privacy=NO_FLOOR)
    assert run.weights["category_bins"].max() == 255 and len(run.weights["category_bins"]) == 301
    np.testing.assert_allclose(by_xgboost(run, table), predicted(run, table), rtol=1e-5)
    assert np.corrcoef(predicted(run, table)[900:], table["cost"][900:])[0, 1] > 0.99


def test_arrays_grow_trees_too():
    run = run_of({"data": "digits", "strategy": {"name": "boosted-trees", "depth": 3}, "rounds": 3})
    assert run.metrics["accuracy"] > 0.8 and run.model(torch.zeros(2, 1, 8, 8)).shape == (2, 10)


@pytest.mark.parametrize("task", ["classes", "survival"])
def test_raising_the_rounds_extends_a_finished_run(task):
    unbroken = run_of(scenario(task))
    run_of(scenario(task), "extended", rounds=2)
    extended = run_of(scenario(task), "extended", resume=True)
    assert (extended.path / "model.json").read_bytes() == (unbroken.path / "model.json").read_bytes()


def open_ended(**options):
    values = scenario(**options)
    del values["rounds"], values["data"]["test"]
    return values


def test_without_rounds_it_stops_early_and_keeps_the_best_trees():
    run = run_of(open_ended(learning_rate=0.3))
    losses, best = run.history.set_index("round")["validation_loss"].dropna(), run.metrics["best_round"]
    assert (best, run.rounds, run.metrics["validation_loss"]) == (losses.idxmin(), best + 50, losses.min())
    assert xgboost.Booster(model_file=run.path / "model.json").num_boosted_rounds() == best


def test_a_run_that_ended_before_it_could_stop_early_is_extended_too(monkeypatch):
    monkeypatch.setattr(strategy_module.BoostedTrees, "most_rounds", 5)
    assert run_of(open_ended(), "extended").rounds == 5
    assert run_of(open_ended(), "extended", resume=True, rounds=10).rounds == 10


def test_each_evaluation_walks_only_the_new_trees(monkeypatch):
    walked, sum_of_leaves = [], Ensemble.sum_of_leaves

    def counting(self, weights, x, first_round=0):
        walked.append((len(x), len(weights["roots"]) - first_round))
        return sum_of_leaves(self, weights, x, first_round)

    once = run_of(open_ended(), rounds=10, evaluate={"every": 0})
    monkeypatch.setattr(Ensemble, "sum_of_leaves", counting)
    often = run_of(open_ended(), rounds=10, evaluate={"every": 2})
    assert [rounds for rows, rounds in walked if rows == often.clients["test_rows"].sum()] == [2, 4, 2, 2, 2]
    assert often.metrics == once.metrics


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        ("binary", {"model": "mlp"}, "boosted-trees grows its own model"),
        ("binary", {"strategy.bins": 256}, "strategy.bins"),
        ("binary", {"clients_per_round": 2}, "exact result of all the clients' rows"),
        (
            "binary",
            {"strategy": "fedavg", "model": "trees"},
            "this model grows by appended rows, and fedavg trains by gradient steps",
        ),
        ("regression", {"data.label": ["cost", "age"]}, "one class, one number or the time to an event"),
        ("survival", {"data.intervals": 3}, "fit the Cox loss"),
    ],
)
def test_what_trees_cannot_do_is_refused(task, changes, message):
    assert message in refusal_of(scenario(task), **changes)


def test_a_networks_learning_rate_is_said_to_have_no_effect(caplog):
    federation_of(scenario())
    assert "train.lr" not in caplog.text
    federation_of(scenario(), train={"lr": 0.3})
    assert "train.lr has no effect under boosted-trees" in caplog.text


def test_a_negative_time_is_refused_with_its_place():
    table = patients()
    table.loc[7, "days"] = -3
    assert "'days'" in (message := refusal_of(scenario("survival", table))) and "-3" in message


def test_the_manuals_page():
    patients().drop(columns=["grade", "cost", "days", "died"]).to_csv("patients.csv", index=False)
    patients(9, seed=1).assign(blood=lambda rows: rows["blood"].str.upper()).to_csv("new.csv", index=False)
    names = follow("trees", "rounds=5").names
    np.testing.assert_allclose(names["chances"], pd.read_csv("predictions.csv")["p_yes"], atol=1e-5)


@slow
@tasks
def test_onnxruntime_predicts_the_same_from_the_export(task):
    run, new = run_of(scenario(task, inputs=INPUTS[:3]), rounds=12), patients(300, seed=1)
    new.loc[::7, "blood"], new.loc[::5, "age"] = "never seen", np.nan
    fedsim.export(run, "model.onnx")
    session, expected = onnxruntime.InferenceSession("model.onnx"), fedsim.predict(run, new)
    feed = {name: new[name].to_numpy(float) for name in ("age", "dose")} | {
        "blood": new["blood"].fillna("").to_numpy(object)
    }
    for output, values in zip(session.get_outputs(), session.run(None, feed), strict=True):
        assert values.tolist() == pytest.approx(expected[output.name].tolist())


@slow
@pytest.mark.parametrize("name", [pytest.param(name, marks=needs_data(name)) for name in ("heart_disease", "lung")])
def test_real_tables_give_the_same_trees_at_their_own_sites_as_pooled(name):
    table, data = (lung(), {"label": "status", "time": "time"}) if name == "lung" else (heart(), {"label": "disease"})
    values = {"data": {"source": table, "test": 0} | data, "strategy": "boosted-trees", "rounds": 20}
    pooled = run_of(values, privacy=NO_FLOOR, partition={"clients": 1}, data={"drop": "site"})
    at_sites = run_of(values, privacy=NO_FLOOR | {"secure_sum": True}, partition={"name": "site", "column": "site"})
    assert at_sites.model_sha256 == pooled.model_sha256
    np.testing.assert_allclose(by_xgboost(at_sites, table), predicted(at_sites, table), rtol=1e-5)


@slow
@needs_data("adult")
def test_adult_at_skewed_sites_is_as_good_as_scikit_learn_pooled():
    files = [Path(os.environ["FEDSIM_DATA"], "adult", f"{name}.csv.gz") for name in ("train", "test")]
    data = {"source": str(files[0]), "test": str(files[1]), "label": "income"}
    run = run_of({"data": data, "partition": {"name": "dirichlet", "clients": 10}, "strategy": "boosted-trees"})
    train, test = (pd.read_csv(file, skipinitialspace=True, na_values="?") for file in files)
    y, expected = (table.pop("income").str.startswith(">") for table in (train, test))
    words = dict.fromkeys(train.select_dtypes(exclude="number"), "category")
    pooled = HistGradientBoostingClassifier(random_state=0).fit(train.astype(words), y)
    assert run.metrics["auc"] > roc_auc_score(expected, pooled.predict_proba(test.astype(words))[:, 1]) - 0.003
