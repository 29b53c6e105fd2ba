"""Metrics against scikit-learn's, and across clients."""

import csv

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import fedsim
from fedsim.tasks.classification import Classification
from fedsim.tasks.regression import Regression
from fedsim.tasks.text import NextCharacter

from support import by_hospital, clients_csv, federation_of, tensor, visits


def figures(task, outputs, targets, pieces=1):
    statistics = task.no_statistics()
    for part in zip(outputs.chunk(pieces), targets.chunk(pieces), strict=True):
        task.count(*part, statistics)
    return task.metrics_from(statistics)


@given(st.integers(0, 99), st.sampled_from([2, 3, 6]), st.integers(1, 5))
def test_classification(seed, classes, pieces):
    rng = np.random.default_rng(seed)
    y = np.concatenate([np.arange(classes), rng.choice(classes, 400, p=rng.dirichlet(np.full(classes, 3)))])
    outputs = torch.from_numpy(rng.normal(size=(len(y), classes)) + np.eye(classes)[y])
    found = figures(Classification(list(range(classes)), 1, None), outputs, torch.from_numpy(y), pieces)
    p, predicted = outputs.softmax(dim=1).numpy(), outputs.argmax(dim=1).numpy()
    exact = {
        "accuracy": metrics.accuracy_score(y, predicted),
        "loss": metrics.log_loss(y, p),
        "macro_f1": metrics.f1_score(y, predicted, average="macro"),
        "sensitivity": metrics.recall_score(y == 1, predicted == 1),
        "specificity": metrics.recall_score(y != 1, predicted != 1),
    }
    assert {name: found[name] for name in exact} == pytest.approx(exact)
    auc = metrics.roc_auc_score(y, p[:, 1]) if classes == 2 else metrics.roc_auc_score(y, p, multi_class="ovr")
    assert found["auc"] == pytest.approx(auc)
    assert found["pr_auc"] == pytest.approx(metrics.average_precision_score(y == 1, p[:, 1]))


def test_a_figure_that_the_rows_do_not_define_is_absent():
    found = figures(Classification([0, 1], 1, None), torch.tensor([[1.0, 0.0]]), torch.tensor([0]))
    assert set(found) == {"accuracy", "loss", "macro_f1", "specificity"}
    assert "r2" not in figures(Regression(0, 1), tensor(1, 2), tensor(3, 3))


def test_regression_is_in_the_users_units():
    outputs, targets = tensor(0.5, -1, 2), tensor(1, -1, 0)
    predicted, y = outputs.numpy() * 10 + 100, targets.numpy() * 10 + 100
    found = figures(Regression(100, 10), outputs[:, None], targets, pieces=2)
    expected = metrics.root_mean_squared_error(y, predicted), metrics.r2_score(y, predicted), 25 / 3
    assert (found["rmse"], found["r2"], found["mae"]) == pytest.approx(expected)


def test_perplexity_counts_characters_not_padding():
    # The three real characters get probabilities 1/2, 1/4 and 1/8, whose geometric mean is 1/4.
    p = tensor([[1 / 2, 1 / 2], [3 / 4, 1 / 4]], [[1 / 8, 7 / 8], [0.9, 0.1]])
    found = figures(NextCharacter(["a", "b"]), p.log(), torch.tensor([[0, 1], [0, -100]]))
    assert (found["perplexity"], found["accuracy"]) == pytest.approx((4, 1 / 3))


def test_the_federations_figures_come_from_summed_counts():
    finished = fedsim.run(by_hospital(visits(400), positive="sick", validation=0.2), overrides={"rounds": 10})
    found, accuracies = finished.metrics, [float(row["accuracy"]) for row in clients_csv(finished)]
    for name in ("auc", "pr_auc", "macro_f1", "sensitivity", "validation_auc"):
        assert found[f"row_{name}"] == pytest.approx(found[name]) != found[f"client_{name}"]
    assert (found["worst_client_accuracy"], found["client_accuracy_std"]) == pytest.approx(
        (min(accuracies), np.std(accuracies))
    )
    assert found["worst_client_loss"] > found["client_loss"]
    with (finished.path / "curves.csv").open() as file:
        curve = np.array([[float(value) for value in row.values()] for row in csv.DictReader(file)])
    assert np.trapezoid([0, *curve[:, 1]], [0, *(1 - curve[:, 2])]) == pytest.approx(found["auc"])
    assert curve[curve[:, 0] >= 0.5][-1, 1] == pytest.approx(found["sensitivity"])


def test_class_weights_find_a_rare_outcome():
    table = visits(2000)
    table["outcome"] = np.where((table["outcome"] == "sick") & (table["row_id"] % 7 == 0), "yes", "no")
    scenario = by_hospital(table) | {"rounds": 10}
    plain, balanced = (
        fedsim.run(scenario, overrides={"train.class_weights": mode}).metrics for mode in (None, "balanced")
    )
    assert plain["sensitivity"] < 0.05 < 0.6 < balanced["sensitivity"]


def test_class_weights_average_one():
    table = visits().assign(outcome=np.resize(["no", "no", "no", "no", "yes"], 100))
    for wanted, weights in [("balanced", [0.625, 2.5]), ({"Yes": 6}, [0.5, 3])]:
        federation = federation_of(by_hospital(table, test=0), train={"class_weights": wanted})
        assert federation.partition.dataset.preparation.class_weights == pytest.approx(weights)
        losses = federation.client.model.criterion(torch.zeros(2, 2), torch.tensor([0, 1]))
        assert (losses / np.log(2)).tolist() == pytest.approx(weights)
