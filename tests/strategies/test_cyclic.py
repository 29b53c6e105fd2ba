from types import SimpleNamespace

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord

import fedsim
from fedsim.strategies import Cyclic

from by_hand import ByHand
from quadratics import quadratic, solve
from support import refusal, run, sites, write

slow = pytest.mark.slow


def visits(finished):
    return [[tuple(visit) for visit in timeline] for timeline in finished.history["timeline"]]


def test_two_rounds_by_hand():
    # Each closes half of its gap, to 4 and then to 8: 2 and 5 in round 1, and 4.5 and 6.25 in round 2.
    assert solve("cyclic").weights["layers.0.w"].item() == 6.25


@slow
def test_the_usual_recipe_against_torch():
    hand = ByHand(strategy="cyclic")
    x = hand.start
    for round in (1, 2):
        for client in hand.clients:
            x = hand.descend(x, client, round)[0]
    hand.assert_model(x)


@slow
def test_a_cohort_of_one_is_fedavg():
    scenario = sites(5, 9, 7) | {"model": {"name": "mlp", "hidden": [4], "norm": "batch"}, "clients_per_round": 1}
    torch.testing.assert_close(run(**scenario, strategy="cyclic").weights, run(**scenario).weights)


@slow
def test_a_round_has_fedavgs_clients_and_traffic():
    scenario, columns = sites(5, 9, 7) | {"clients_per_round": 2, "train.lr": 0}, ["clients", "bytes_up", "bytes_down"]
    ours, fedavg = run(**scenario, strategy="cyclic").history, run(**scenario).history
    assert ours[columns].equals(fedavg[columns])
    assert ours["train_loss"].tolist() == pytest.approx(fedavg["train_loss"].tolist())


def test_each_client_waits_for_the_one_before():
    assert visits(solve("cyclic", devices={"speed": 2})) == [
        [("0", 0, 0.5, "replied"), ("1", 0.5, 2, "replied")],
        [("0", 2, 2.5, "replied"), ("1", 2.5, 4, "replied")],
    ]


@slow
def test_a_client_that_is_late_is_passed_over():
    finished = solve("cyclic", optima=(4, 100, 8), rows=(1, 9, 3), devices={"speed": 1, "deadline": 5})
    assert visits(finished)[0] == [("0", 0, 1, "replied"), ("1", 1, 6, "late"), ("2", 6, 9, "replied")]
    assert finished.weights["layers.0.w"].item() == 6.25


@slow
def test_a_client_that_has_gone_offline_by_its_turn_is_passed_over():
    write("devices.csv", "client,speed,start,end\n0,1,0,100\n1,1,0,3.5\n")
    finished = solve("cyclic", rows=(4, 3), rounds=1, devices={"trace": "devices.csv"})
    assert visits(finished) == [[("0", 0, 4, "replied"), ("1", 4, 4, "went offline")]]


@slow
def test_a_bad_reply_is_not_handed_on():
    class Failing(quadratic()):
        def reply(self, trained, instruction, state):
            factor = torch.nan if trained.data.client == "1" else 1
            return {"weights": {name: factor * tensor for name, tensor in trained.weights.items()}}

    finished = solve("cyclic", optima=(4, 100, 8), rows=(1, 2, 3), client=Failing)
    assert list(finished.history["dropped"].iloc[0]) == ["1"]
    assert finished.weights["layers.0.w"].item() == 6.25


@slow
def test_a_shuffled_order_is_new_in_each_round_and_is_the_order_of_training():
    optima = 1, 2, 4, 8, 16
    finished = solve({"name": "cyclic", "order": "shuffled"}, optima, rows=(1,) * 5, devices={"speed": 1})
    first, second = ([int(visit[0]) for visit in timeline] for timeline in visits(finished))
    assert first != second and sorted(first) == sorted(second) == [0, 1, 2, 3, 4]
    w = 0
    for client in first + second:
        w = (w + optima[client]) / 2
    assert finished.weights["layers.0.w"].item() == w


def test_flowers_own_loop_is_refused():
    grid = SimpleNamespace(get_node_ids=lambda: [1, 2])
    with pytest.raises(fedsim.RunError, match="Flower's own loop has no relay"):
        Cyclic().configure_train(1, ArrayRecord({"w": torch.zeros(1)}), ConfigRecord(), grid)


def test_an_order_must_have_the_whole_cohort():
    class Skipping(Cyclic):
        def relay_order(self, round, cohort):
            return cohort[1:]

    with pytest.raises(fedsim.RunError, match="relay_order must return each client of the cohort once"):
        solve(Skipping)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"devices.over_select": 0.5}, "train one after another"),
        ({"strategy": type("Buffered", (Cyclic,), {"buffer": 2})}, "has a `buffer` and a `relay_order`"),
        ({"privacy.secure_sum": True}, "which secure aggregation hides"),
        ({"privacy": {"level": "client", "noise": 1}}, "noise on their sum does not hide them"),
        ({"strategy": {"name": "median", "base": "cyclic"}}, "does not step along one mean"),
    ],
)
def test_refusals(overrides, message):
    assert message in refusal(**{"data": "wine", "strategy": "cyclic"} | overrides)
