"""The metrics of the tasks with several targets, and of the user's own."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as reference
from torch import nn
from torch.nn import functional as F

import fedsim
from fedsim.common.floor import Floor
from fedsim.data.federated_statistics import FederatedStatistics, Summaries
from fedsim.data.readers.arrays import array_sheet
from fedsim.data.table import Table
from fedsim.data.targets import read_several
from fedsim.scenario.data import DataSettings
from fedsim.tasks import Targets
from fedsim.tasks.multilabel import MultiLabel
from fedsim.tasks.own import OwnTask
from fedsim.tasks.segmentation import Segmentation

from plain_torch import Listed
from support import refusal_of, run_of, tensor

DRAWS = torch.Generator().manual_seed(0)
X = torch.randn(90, 4, generator=DRAWS)
Y = (X[:, 0] + torch.randn(90, generator=DRAWS) > 0).long()
FLAGS = (X[:, :3] + torch.randn(90, 3, generator=DRAWS) > 0.3).long()


def linear(outputs):
    return nn.Linear(4, outputs)


def scenario(y, **data):
    source = {"train": (X[:50], y[:50]), "test": (X[50:], y[50:])}
    return {"data": {"source": source} | data, "model": linear, "partition": {"clients": 2}, "rounds": 2}


def counted(task, outputs, targets):
    task.count(outputs, targets, statistics := task.no_statistics())
    return statistics


def test_multi_label_metrics_are_scikit_learns():
    finished = run_of(scenario(FLAGS))
    logits, y = finished.model(X[50:]).detach(), FLAGS[50:]
    expected = {
        "auc": reference.roc_auc_score(y, logits),
        "accuracy": 1 - reference.hamming_loss(y, logits > 0),
        "macro_f1": reference.f1_score(y, logits > 0, average="macro"),
        "loss": F.binary_cross_entropy_with_logits(logits, y.float()).item(),
    }
    assert {name: finished.metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    np.testing.assert_allclose(fedsim.predict(finished, X[50:])["p_2"], logits[:, 2].sigmoid(), atol=1e-6)


def test_a_site_withholds_a_rare_one_of_several_labels():
    task, y = MultiLabel(Targets(shape=[2], names=["common", "rare"])), torch.zeros(12, 2)
    y[:6, 0] = y[0, 1] = 1
    statistics = counted(task, X[:12, :2], y)
    told = task.disclosable(statistics, Floor(5))
    assert told["counts"][0].tolist() == [6, 0]
    assert not told["histograms"][1].any()
    assert task.metrics_to_withhold(y, statistics, Floor(5)) == ("auc", "macro_f1")


def test_one_hot_rows_are_not_taken_for_several_labels():
    assert "For one-hot rows use y.argmax(1)" in refusal_of(scenario(F.one_hot(Y)))


def test_several_targets_are_scored_and_predicted_in_their_own_units():
    y = X[:, :2] * torch.tensor([3, 500]) + 10
    finished = run_of(scenario(y))
    predicted = fedsim.predict(finished, X[50:])[["prediction_0", "prediction_1"]]
    assert finished.metrics["r2"] == pytest.approx(reference.r2_score(y[50:], predicted), abs=1e-5)
    assert finished.metrics["rmse_1"] == pytest.approx(
        reference.root_mean_squared_error(y[50:, 1], predicted.iloc[:, 1]), rel=1e-5
    )


def table():
    columns = dict(zip("abcd", X.T.numpy(), strict=True))
    return pd.DataFrame(
        columns | {"cough": np.where(FLAGS[:, 0], "yes", "no"), "fever": FLAGS[:, 1], "dose": 50 * X[:, 0]}
    )


@pytest.mark.parametrize(
    ("labels", "task", "columns"),
    [
        (["cough", "fever"], "multilabel", ["prediction", "p_cough", "p_fever"]),
        (["dose", "b"], "regression", ["prediction_dose", "prediction_b"]),
    ],
)
def test_several_columns_of_a_table_are_targets_and_no_inputs(labels, task, columns):
    finished = run_of({"data": {"source": table(), "label": labels}, "rounds": 2})
    assert finished.preparation.task == task
    assert not {feature.name for feature in finished.preparation.features} & set(labels)
    assert list(fedsim.predict(finished, table().drop(columns=labels)).columns) == [*columns, "flag"]


def masks_task(classes=("0", "1", "2")):
    return Segmentation(Targets(shape=[2, 2], names=list(classes)))


def scores_for(*guesses, classes=3):
    return F.one_hot(torch.tensor(guesses), classes).movedim(-1, 1).double()


def test_dice_is_the_mean_over_the_classes_that_an_image_has():
    truth = torch.tensor([[[1, 1], [2, 0]], [[1, 0], [0, 0]], [[0, 0], [0, 0]]])
    outputs = scores_for([[1, 0], [2, 2]], [[1, 0], [0, 0]], [[0, 0], [0, 0]])
    metrics = masks_task().metrics_from(counted(masks_task(), outputs, truth))
    # The first image has 2 * 1 / (2 + 1) for each class, and the second 1 for its only one. The third has none.
    assert metrics["dice"] == pytest.approx((2 / 3 + 1) / 2)
    assert metrics["iou"] == pytest.approx((1 / 2 + 1) / 2)
    assert metrics["accuracy"] == pytest.approx((2 / 4 + 1 + 1) / 3)


def test_unlabelled_pixels_count_for_nothing():
    truth, outputs = torch.tensor([[[1, 255], [2, 255]]], dtype=torch.uint8), scores_for([[1, 2], [2, 1]])
    metrics = masks_task().metrics_from(counted(masks_task(), outputs, truth))
    assert metrics == pytest.approx({"dice": 1, "iou": 1, "accuracy": 1, "loss": np.log(1 + 2 / np.e)})


def test_masks_of_black_and_white_are_those_of_0_and_1():
    images, network = X[:80].reshape(20, 1, 4, 4), lambda: nn.Conv2d(1, 2, 1)
    ones, white = (
        run_of(
            {"data": {"source": (images, (images[:, 0] > 0).byte() * top)}, "model": network, "rounds": 1},
            partition={"clients": 2},
        )
        for top in (1, 255)
    )
    assert (white.model_sha256, white.metrics) == (ones.model_sha256, ones.metrics)
    assert fedsim.predict(ones, images[:1])["prediction"][0] == ones.model(images[:1]).argmax(dim=1)[0].tolist()


def test_a_site_withholds_the_dice_of_a_few_lesions():
    truth = torch.zeros(8, 2, 2).long()
    truth[0] = 1
    statistics = counted(masks_task(), scores_for(*truth.tolist()), truth)
    assert masks_task().metrics_to_withhold(truth, statistics, Floor(5)) == ("dice", "iou")
    assert masks_task().metrics_from(masks_task().disclosable(statistics, Floor(5))).keys() == {"accuracy", "loss"}


class Scored(fedsim.Task):
    main_metric = "hits"

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def metrics(self, model, batch):
        is_right = (model(batch[0]).argmax(dim=1) == batch[1]).float()
        return {"recall": is_right.where(batch[1] == 1, torch.nan), "hits": is_right, "mean_hits": is_right.mean()}

    def predict(self, model, batch):
        return {"margin": model(batch[0]).diff(dim=1)[:, 0]}


def lazy_scenario(task):
    pairs = list(zip(X, Y, strict=True))
    source = {"train": Listed(pairs[:50]), "test": Listed(pairs[50:])}
    return scenario(Y, source=source, task=task) | {"model": lambda: linear(2), "train": {"batch_size": 7}}


def test_own_metrics_are_means_over_the_examples_that_have_them():
    finished = run_of(lazy_scenario(Scored))
    logits, y = finished.model(X[50:]).detach(), Y[50:]
    accuracy = reference.accuracy_score(y, logits.argmax(dim=1))
    expected = {"hits": accuracy, "mean_hits": accuracy, "recall": reference.recall_score(y, logits.argmax(dim=1))}
    expected["loss"] = F.cross_entropy(logits, y).item()
    for prefix in ("", "row_"):  # the whole test set, and the clients' sums added up
        assert {name: finished.metrics[prefix + name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert finished.headline == "hits"


def test_an_own_task_predicts():
    finished = run_of(scenario(Y, task=Scored))
    expected = finished.model(X).diff(dim=1)[:, 0].detach()
    np.testing.assert_allclose(fedsim.predict(finished, X)["margin"], expected, atol=1e-6)


class OnlyALoss(fedsim.Task):
    loss = Scored.loss


@pytest.mark.parametrize("new", [X, torch.utils.data.TensorDataset(X), torch.utils.data.TensorDataset(X, Y)])
def test_a_task_without_predict_gives_the_modules_outputs(new):
    finished = run_of(scenario(Y, task=OnlyALoss))
    np.testing.assert_allclose(list(fedsim.predict(finished, new)["prediction"]), finished.model(X).detach(), atol=1e-6)


def test_a_site_withholds_an_own_metric_of_a_few_examples():
    task = OwnTask(Scored(), ["common", "rare"])
    with task.summing() as sums:
        sums.add({"common": torch.ones(6), "rare": tensor(1, 2, *[np.nan] * 4)}, 6)
        statistics = task.statistics_of(sums)
    assert task.metrics_from(statistics) == {"common": 1, "rare": 1.5}
    assert task.metrics_from(task.disclosable(statistics, Floor(5))) == {"common": 1}
    assert task.metrics_to_withhold(Y, statistics, Floor(5)) == ("rare",)


def test_torchmetrics_objects_cover_all_the_rows_and_not_one_batch():
    classification = pytest.importorskip("torchmetrics.classification")

    class WithObjects(Scored):
        main_metric = ""

        def __init__(self):
            self.auc, self.f1 = classification.BinaryAUROC(), classification.BinaryF1Score()

        def metrics(self, model, batch):
            chances = model(batch[0]).softmax(dim=1)[:, 1]
            self.auc.update(chances, batch[1])
            return {"auc": self.auc, "f1": self.f1(chances, batch[1])}

    finished = run_of(lazy_scenario(WithObjects))
    margins = finished.model(X[50:]).diff(dim=1)[:, 0].detach()
    assert finished.metrics["auc"] == pytest.approx(reference.roc_auc_score(Y[50:], margins), abs=1e-6)
    assert finished.metrics["f1"] == pytest.approx(reference.f1_score(Y[50:], margins > 0), abs=1e-6)


def test_a_tables_numbers_reach_an_own_task_as_they_are():
    seen = set()

    class Counts(fedsim.Task):
        def loss(self, model, batch):
            seen.update(batch.y.tolist())
            return F.poisson_nll_loss(model(batch.x)[:, 0], batch.y)

    counts = table()[list("abcd")].assign(visits=np.resize([0, 2, 7], 90))
    run_of(
        {"data": {"source": counts, "label": "visits", "task": Counts}, "model": lambda: linear(1), "rounds": 1},
        **{"runtime.vectorize": False},
    )
    assert seen == {0, 2, 7}


class Hiding(Scored):
    def __init__(self):
        self.loss = nn.CrossEntropyLoss()


@pytest.mark.parametrize(
    ("task", "problem"),
    [
        ("segmentaton", "Did you mean 'segmentation'?"),
        ("multilabel", "multilabel needs several columns in data.label, or a matrix"),
        (fedsim.Task, "a fedsim.Task needs `loss`"),
        (nn.Identity, "is not a task"),
        (Hiding, "sets `self.loss`, which hides that hook"),
        (type("Typo", (Scored,), {"main_metric": "hit"}), "its main_metric is 'hit'"),
        (type("Misspelt", (Scored,), {"metric": lambda self: 0}), "Use `metrics`"),
        (type("Number", (Scored,), {"loss": lambda *_: 1.0}), "`loss` returns a float"),
    ],
)
def test_a_task_that_cannot_work_is_refused(task, problem):
    assert problem in refusal_of(scenario(Y, task=task))


@pytest.mark.parametrize("task", [None, "regression", "multilabel", "segmentation"])
def test_empty_targets_are_refused(task):
    assert "its targets are empty arrays" in refusal_of(scenario(torch.zeros(90, 0), task=task))
    examples = Listed([(x, torch.zeros(0, 4)) for x in X])
    assert "its targets are empty arrays" in refusal_of(scenario(Y, source=examples, task=task))


def test_an_own_task_gets_a_datasets_empty_targets():
    class Unlabelled(fedsim.Task):
        def loss(self, model, batch):
            assert batch[1].shape[1:] == (0, 4)
            return model(batch[0]).square().mean()

    examples = Listed([(x, torch.zeros(0, 4)) for x in X])
    finished = run_of(scenario(Y, source=examples, task=Unlabelled) | {"model": lambda: linear(1)})
    losses = finished.history["train_loss"].dropna()
    assert losses.iloc[-1] < losses.iloc[0]


def test_a_target_too_large_to_train_on_is_refused():
    y = X[:, :2].double().index_fill(0, torch.tensor(7), -1e200)
    assert "index 7: a target is too large for float32" in refusal_of(scenario(y))


STRATEGIES = ["fedprox", "scaffold", "moon", "feddyn", "fednova", "qfedavg", "fedper", "fedrep", "ditto", "finetune"]
STRATEGIES += ["ifca", "heterofl", "local", "centralized", "dsgd", "gradient-tracking", "median", "fedbuff"]


class ByName(fedsim.Task):
    def loss(self, model, batch):
        return F.cross_entropy(model(batch["values"]), batch["label"], reduction="none")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_own_task_gives_the_built_in_ones_model_under_each_strategy(strategy):
    records = Listed([{"values": x, "label": y} for x, y in zip(X[:24], Y[:24], strict=True)])
    common = {"model": lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), "strategy": strategy}
    common |= {"partition": {"clients": 3}, "rounds": 2, "runtime": {"vectorize": False}}
    own = run_of(common | {"data": {"source": {"train": records, "test": records}, "task": ByName}})
    usual = run_of(common | {"data": {"source": {"train": (X[:24], Y[:24]), "test": (X[:24], Y[:24])}}})
    assert own.metrics["row_loss"] > 0
    assert own.history["train_loss"].tolist() == pytest.approx(usual.history["train_loss"].tolist(), abs=1e-6)
    torch.testing.assert_close(own.weights, usual.weights)


def test_floats_that_are_class_numbers_are_a_mask():
    masks = torch.arange(96.0).reshape(6, 4, 4) % 3
    block = {"data": {"source": (masks[:, None], masks)}, "model": lambda outputs: nn.Conv2d(1, outputs, 1)}
    finished = run_of(block | {"rounds": 1, "partition": {"clients": 2}})
    assert (finished.preparation.task, len(finished.weights["bias"])) == ("segmentation", 3)


def test_a_site_does_not_tell_of_a_class_that_few_of_its_masks_have():
    masks = np.zeros((9, 2, 2), np.uint8)
    masks[:, 0, 0], masks[:2, 1, 1] = 1, 7
    pool = FederatedStatistics("a", Summaries(), Floor(5), is_alone=True)
    read_several(Table([array_sheet("a", "a", masks, {})]), masks, DataSettings(source=""), pool)
    assert pool.shares.counts["highest class of a mask"] == {"1": 1}
