"""A run that has blown up, or has never trained, does not say that it finished."""

import numpy as np
import pytest
import torch
from torch import nn

import fedsim
from fedsim.cli.results import describe_run
from fedsim.strategies import FedAvg

from support import compare, run, run_of, write

UNSTABLE = {"data": "diabetes", "model": "linear", "train": {"lr": 1}, "rounds": 10}
FLIPPED = {"attack": {"name": "sign-flip", "share": 0.5, "scale": 1000}, "rounds": 4}


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"rounds": 1, "train.epochs": 3},
        {"evaluate.every": 0, "data.test": 0},
        {"strategy": "local"},
        {"runtime": "flower"},
        {"train.lr": 0.65},
    ],
    ids=["plain", "one round", "no test rows", "personalised", "flower", "slowly"],
)
def test_a_run_that_diverges_fails_and_names_the_rate(more):
    with pytest.raises(fedsim.RunError, match=r"training has diverged.* Lower train\.lr from [\d.]+\.$"):
        run_of(UNSTABLE, "out", **more)
    assert fedsim.load("out").status == "failed"


def test_resuming_does_not_turn_the_failure_into_a_finish():
    for resume in (False, True):
        with pytest.raises(fedsim.RunError, match="diverged"):
            run_of(UNSTABLE, "out", resume, rounds=1)


def test_a_server_step_that_blows_up_in_the_last_round_is_named():
    with pytest.raises(fedsim.RunError, match=r"diverged.* or lower server\.lr"):
        run_of(UNSTABLE, train={"lr": 0.01}, server={"name": "sgd", "lr": 1000}, rounds=1)


def test_unscaled_arrays_are_named():
    x = np.random.default_rng(0).normal(30, 5, (100, 3))
    np.savez("d.npz", x=x, y=x.sum(axis=1))
    with pytest.raises(fedsim.RunError, match=r"diverged.* data\.normalize: true"):
        fedsim.run({"data": "d.npz", "model": "linear", "rounds": 3})


def test_a_network_that_blows_up_and_collapses_to_guessing_fails():
    with pytest.raises(fedsim.RunError, match="diverged"):
        fedsim.run({"data": "digits", "train": {"lr": 10}, "rounds": 10})


def test_a_model_that_began_with_a_huge_loss_has_not_diverged():
    def far_off(inputs, outputs):
        layer = nn.Linear(inputs, outputs)
        nn.init.constant_(layer.bias, 100.0)
        return layer

    assert run_of(UNSTABLE, model=far_off, train={"lr": 1e-4}, rounds=2).metrics["loss"] > 4000


def test_an_odd_test_row_is_no_divergence():
    x = np.random.default_rng(0).normal(size=(120, 3))
    np.savez("train.npz", x=x[:100], y=x[:100, 0])
    np.savez("test.npz", x=x[100:] * np.where(np.arange(20) == 0, 1e4, 1)[:, None], y=x[100:, 0])
    scenario = {"data": {"source": "train.npz", "test": "test.npz"}, "model": "linear", "rounds": 30}
    assert fedsim.run(scenario).metrics["loss"] > 1000


def test_under_an_attack_divergence_is_a_result():
    finished = run(**FLIPPED)
    assert (finished.status, finished.rounds) == ("finished", 4)
    assert finished.metrics["diverged_round"] <= 4
    assert describe_run(finished).startswith("Diverged within 4 rounds")


def test_a_recorded_run_ends_with_its_last_finite_model():
    finished = run_of(UNSTABLE, rounds=100, evaluate={"divergence": "record"})
    assert finished.metrics["diverged_round"] < finished.rounds < 100
    assert all(tensor.isfinite().all() for tensor in finished.weights.values())


def test_a_grid_records_a_point_that_diverges_and_chooses_another():
    found = compare({"fedavg": {}}, seeds=[0], workers=1, grid={"train.lr": [1e30, 0.1]}, overrides={"model": "mlp"})
    assert not found.failures
    assert found.cells["diverged_round"].notna().tolist() == [True, False]
    assert found.cells["chosen"].tolist() == [False, True]
    assert "Diverged: 1 of 2 runs" in repr(found)


def test_a_strategy_that_never_returns_a_change_fails():
    class Forgetful(FedAvg):
        def aggregate(self, updates):
            updates.mean()

    with pytest.raises(fedsim.RunError, match="no round applied an update"):
        run(strategy=Forgetful)


def test_flowers_bulyan_does_not_finish_if_too_few_clients_ever_reply():
    bulyan = {"name": "flwr.serverapp.strategy:Bulyan", "num_malicious_nodes": 1}
    with pytest.raises(fedsim.RunError, match="no round applied an update"):
        run(strategy=bulyan, partition={"clients": 7}, devices={"dropout": 0.7})


def test_one_update_is_enough_also_before_a_resume():
    code = """
        from fedsim.strategies import FedAvg

        class Once(FedAvg):
            def aggregate(self, updates):
                return updates.mean() if updates.round.number == 1 else None
    """
    write("once.py", code)
    first = run("out", strategy="./once.py:Once", rounds=1).weights
    torch.testing.assert_close(run("out", resume=True, strategy="./once.py:Once", rounds=3).weights, first)
