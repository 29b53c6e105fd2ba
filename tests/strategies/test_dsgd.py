"""Training with no server model: `dsgd` and `gradient-tracking`."""

import copy

import numpy as np
import pytest
import torch
from scipy.special import logit
from torch import nn

import fedsim
from fedsim.clients.dsgd import DsgdClient
from fedsim.clients.gradient_tracking import TrackingClient
from fedsim.strategies import Dsgd

from reader import blocks
from support import by_hospital, clients_csv, run, sites, visits, write

CURVATURES, CENTRES = torch.tensor([1.0, 3, 2, 1]).double(), torch.tensor([0.0, 4, -2, 6]).double()
OPTIMUM = (0 + 12 - 4 + 6) / 7


class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.w.expand(len(x), 2)


def on_quadratics(base, fails=lambda data: False):
    """Node n minimises CURVATURES[n] (w - CENTRES[n])^2 / 2, and reports its w."""

    class Quadratic(base):
        def loss(self, weights, batch, instruction, state):
            return batch.x[:, 0] * (weights["w"] - batch.x[:, 1]) ** 2 / 2

        def reply(self, trained, instruction, state):
            parts = super().reply(trained, instruction, state)
            return {} if fails(trained.data) else parts

        def evaluate(self, instruction, state, data):
            return {"w": self.begin(instruction, state)["w"].item()}

    scenario = sites(1, 1, 1, 1)
    np.savez("sites.npz", x=torch.stack([CURVATURES, CENTRES], dim=1), y=[0, 1, 0, 1])
    return scenario | {"model": Scalar, "client": Quadratic, "runtime": {"precision": "float64"}, "train": {"lr": 0.1}}


def held(finished):
    return [float(row["w"]) for row in clients_csv(finished)]


def gossip(rounds):
    scenario = on_quadratics(DsgdClient)

    class Holding(scenario["client"]):
        def reply(self, trained, instruction, state):
            if trained.data.round == 1:
                trained.weights["w"] += 3 * int(trained.data.client)
            return super().reply(trained, instruction, state)

    return run(**scenario | {"client": Holding, "train": {"lr": 0}}, strategy="dsgd", rounds=rounds)


def test_four_clients_on_a_ring_average_with_both_neighbours():
    finished = gossip(rounds=1)
    assert held(finished) == pytest.approx([4, 3, 6, 5])
    assert finished.weights["w"].item() == pytest.approx(4.5)
    assert finished.metrics["consensus_error"] == pytest.approx((0.25 + 2.25 + 2.25 + 0.25) / 4)


def test_gossip_keeps_the_mean_and_shrinks_disagreement_by_lambda():
    finished = gossip(rounds=8)
    spread = finished.history["consensus_error"].to_numpy() ** 0.5
    assert np.mean(held(finished)) == pytest.approx(4.5, abs=1e-12)
    assert np.std(held(finished)) == pytest.approx(spread[-1])
    assert (spread[1:] / spread[:-1] <= 1 - finished.metrics["spectral_gap"] + 1e-9).all()


@pytest.mark.parametrize("train", [{}, {"optimizer": "adam", "epochs": 2}], ids=str)
def test_on_a_complete_graph_with_equal_clients_dsgd_is_fedavg(train, caplog):
    scenario = sites(20, 20, 20, 20, 20) | {"model": "mlp", "runtime": {"precision": "float64"}, "rounds": 6}
    scenario["train"] = {"batch_size": 8} | train
    peers = run(**scenario, strategy="dsgd", topology="complete")
    torch.testing.assert_close(peers.weights, run(**scenario).weights, rtol=0, atol=1e-12)
    assert peers.metrics["consensus_error"] < 1e-24
    assert not caplog.messages  # it was batched


def test_with_one_step_a_round_tracking_is_the_classic_iteration():
    matrix = (torch.eye(4) + torch.eye(4).roll(1, 0) + torch.eye(4).roll(-1, 0)).double() / 3
    w = torch.zeros(4).double()
    gradient = tracker = CURVATURES * (w - CENTRES)
    for _ in range(5):
        w = matrix @ (w - 0.1 * tracker)
        tracker, gradient = matrix @ tracker + CURVATURES * (w - CENTRES) - gradient, CURVATURES * (w - CENTRES)
    finished = run(**on_quadratics(TrackingClient), strategy="gradient-tracking", rounds=5)
    assert held(finished) == pytest.approx(w.tolist(), abs=1e-12)


@pytest.mark.parametrize(
    "train",
    [{"lr": 0.06, "steps": 3}, pytest.param({"lr": 0.05, "steps": 2, "momentum": 0.5}, marks=pytest.mark.slow)],
    ids=str,
)
def test_tracking_reaches_the_optimum_where_dsgd_keeps_a_bias(train):
    settings = {"train": train, "rounds": 70, "evaluate": {"every": 0}}
    tracked = run(**on_quadratics(TrackingClient) | settings, strategy="gradient-tracking")
    assert held(tracked) == pytest.approx([OPTIMUM] * 4, abs=1e-6)
    assert np.ptp(held(run(**on_quadratics(DsgdClient) | settings, strategy="dsgd"))) > 0.1


def test_with_momentum_the_tracker_is_the_gradient_where_the_round_began():
    """A lone step with momentum is a plain one, so the extra pass must find what the distance moved does."""
    plain, pushed = (
        held(run(**on_quadratics(TrackingClient) | {"train": train}, strategy="gradient-tracking", rounds=4))
        for train in ({"lr": 0.1}, {"lr": 0.1, "momentum": 0.5})
    )
    assert pushed == pytest.approx(plain, abs=1e-12)


def test_tracking_has_no_bias_when_nodes_are_sampled_and_replies_and_links_are_lost():
    scenario = on_quadratics(TrackingClient, fails=lambda data: data.client == "1" and data.round % 3 == 0)
    topology = {"name": "ring", "redraw": 2, "link_loss": 0.2}
    scenario |= {"rounds": 180, "clients_per_round": 3, "topology": topology, "evaluate": {"every": 0}}
    finished = run(**scenario, strategy="gradient-tracking")
    assert finished.history["clients"].min() == 2
    assert held(finished) == pytest.approx([OPTIMUM] * 4, abs=1e-6)


def test_a_node_starts_from_what_it_is_sent_and_not_from_its_own_copy_of_the_model():
    class Elsewhere(DsgdClient):
        def begin(self, instruction, state):
            self.model = copy.deepcopy(self.model)
            nn.init.ones_(self.model.module.head.weight)
            return super().begin(instruction, state)

    settings = {"strategy": "dsgd", "clients_per_round": 2, "runtime": {"vectorize": False}}
    assert run(**settings, client=Elsewhere).model_sha256 == run(**settings).model_sha256


def test_the_documented_strategy_that_mixes_at_the_server_is_dsgd():
    code = next(block.text for block in blocks("topologies") if block.file)
    write("gossip.py", code)
    settings = {"topology": "star", "clients_per_round": 3, "rounds": 5, "runtime": {"precision": "float64"}}
    central, peers = (run(**settings, strategy=name).weights for name in ("./gossip.py:Gossip", "dsgd"))
    torch.testing.assert_close(central, peers, rtol=0, atol=1e-12)


def test_the_shipped_scenario_runs_on_a_ring():
    overrides = ["strategy=dsgd", "topology=ring", "clients_per_round=50", "rounds=2"]
    metrics = fedsim.run("noniid", overrides=overrides).metrics
    assert metrics["spectral_gap"] == pytest.approx(2 / 3 * (1 - np.cos(2 * np.pi / 50)))
    assert metrics["consensus_error"] > 0


def test_traffic_is_counted_along_the_edges():
    def traffic(**overrides):
        return set(run(**overrides).history[["bytes_up", "bytes_down"]].stack())

    # 650 weights of 4 bytes, both ways along the 4 edges of a ring or the 3 of a star
    assert traffic(strategy="dsgd") == {2 * 4 * 650 * 4}
    assert traffic(strategy="gradient-tracking", topology="star") == {2 * 3 * 2 * 650 * 4}
    assert traffic(strategy="dsgd", topology="complete", clients_per_round=2) == {2 * 650 * 4}


@pytest.mark.parametrize("strategy", ["dsgd", "gradient-tracking"])
def test_buffers_are_mixed_and_keep_their_types(strategy):
    def normed():
        return nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3))

    scenario = sites(8, 8, 8) | {"model": normed, "train": {"batch_size": 4}, "rounds": 1}
    peers = run(**scenario, strategy=strategy, topology="complete")
    torch.testing.assert_close(peers.weights, run(**scenario).weights)
    assert run(**scenario | {"rounds": 3}, strategy=strategy).weights["0.num_batches_tracked"].item() == 6


def test_the_mean_and_each_nodes_own_model_predict():
    visits(200).to_csv("train.csv", index=False)
    (rows := visits(80, seed=1)).to_csv("test.csv", index=False)
    finished = fedsim.run(by_hospital("train.csv", test="test.csv") | {"strategy": "dsgd"})
    mean = fedsim.predict(finished.path, rows)
    assert (mean["prediction"] == rows["outcome"]).mean() == finished.metrics["accuracy"]
    own = [fedsim.predict(finished.path, rows, client=site)["p_sick"] for site in finished.clients["client"]]
    assert np.ptp(own, axis=0).max() > 1e-3
    # The model is linear, so the mean model's log-odds are the mean of the nodes'.
    np.testing.assert_allclose(logit(own).mean(axis=0), logit(mean["p_sick"]), atol=1e-5)


def test_flowers_own_loop_says_that_it_has_no_graph():
    with pytest.raises(fedsim.RunError, match="no topology"):
        Dsgd().start(None, None)
