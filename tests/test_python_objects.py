"""Scenarios that hold Python objects, as a notebook's do."""

import copy

import pandas
import pytest
import torch
from sklearn.datasets import load_diabetes
from sklearn.linear_model import SGDClassifier
from torch import nn

import fedsim
from fedsim.strategies import FedProx

from support import compare, run


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def test_a_built_model_gives_the_starting_weights_and_is_left_alone():
    net = network(0)
    before = copy.deepcopy(net.state_dict())
    torch.testing.assert_close(run(model=net, train={"lr": 0}).weights, before)
    finished = run("out", model=net, strategy=FedProx)
    torch.testing.assert_close(net.state_dict(), before)
    torch.testing.assert_close(dict(finished.model.state_dict()), finished.weights)

    assert run("out", resume=True, model=network(0), strategy=FedProx, rounds=4).rounds == 4
    with pytest.raises(fedsim.InputError, match=r"model\.name was '<Sequential"):
        run("out", resume=True, model=network(1), strategy=FedProx, rounds=5)
    with pytest.raises(fedsim.InputError, match=r"from Python\. Pass it again, or load the run's \.weights"):
        _ = fedsim.load("out").model


def test_a_local_class_with_options_comes_back_as_the_model():
    class Net(nn.Sequential):
        def __init__(self, inputs, outputs, width: int = 2):
            super().__init__(nn.Flatten(), nn.Linear(inputs, width), nn.Linear(width, outputs))

    model = run(model={"name": Net, "width": 7}).model
    assert (type(model), model[1].out_features) == (Net, 7)


def test_a_built_estimator_equals_a_named_one():
    named = run(model={"name": "sklearn.linear_model:SGDClassifier", "alpha": 0.01}, train=None)
    assert run(model=SGDClassifier(alpha=0.01), train=None).model_sha256 == named.model_sha256


def test_objects_can_be_arms_and_grid_values():
    comparison = compare({"a": {"strategy": FedProx}}, seeds=[0], grid={"model": [network(0), network(1)]}, workers=2)
    assert comparison.cells["model_sha256"].nunique() == 2
    assert "<table" in comparison._repr_html_()


def test_a_regression_on_a_dataframe_is_compared_by_rmse():
    data = {"source": load_diabetes(as_frame=True).frame, "label": "target"}
    arms = {"fedavg": {}, "local": {"strategy": "local"}}
    comparison = compare(arms, grid={"train.lr": [1e-6, 0.1]}, overrides={"data": data})
    assert isinstance(comparison.table, pandas.DataFrame)
    assert comparison.table[["metric", "chosen"]].values.tolist() == [["rmse", "train.lr=0.1"]] * 2
    for row in comparison.cells.itertuples():  # the root of the mean over all rows, not a mean of roots
        clients = comparison.runs[row.folder].clients
        assert row.rmse == pytest.approx(
            (clients["rmse"] ** 2 @ clients["test_rows"] / clients["test_rows"].sum()) ** 0.5
        )
