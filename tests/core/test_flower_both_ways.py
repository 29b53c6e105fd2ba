import flwr.serverapp.strategy as stock
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedsim.core.flower.grid import run_apps
from fedsim.strategies import FedAvg
from fedsim.testing import check_strategy

from support import ROOT, refusal, run

MEDIAN = f"{ROOT}/examples/median/median.py:Median"
ODD = {"partition": {"name": "dirichlet", "clients": 12}, "clients_per_round": 5}


def named(name, **options):
    return {"name": f"flwr.serverapp.strategy:{name}"} | options


@pytest.mark.parametrize("runtime", ["local", "flower"])
def test_flowers_median_is_the_examples(runtime, monkeypatch):
    calls, aggregate_train = [], stock.FedMedian.aggregate_train
    monkeypatch.setattr(stock.FedMedian, "aggregate_train", lambda *given: calls.append(1) or aggregate_train(*given))
    theirs, ours = (run(**ODD, strategy=strategy, runtime=runtime) for strategy in (named("FedMedian"), MEDIAN))
    assert theirs.model_sha256 == ours.model_sha256 != run(**ODD, runtime=runtime).model_sha256
    assert len(calls) == 3


def test_flowers_fedavg_and_fedprox_agree_with_ours(caplog):
    torch.testing.assert_close(run(**ODD, strategy=named("FedAvg")).weights, run(**ODD).weights)
    theirs = run(**ODD, strategy=named("FedProx", proximal_mu=2), client="proximal")
    torch.testing.assert_close(theirs.weights, run(**ODD, strategy={"name": "fedprox", "mu": 2}).weights)
    assert not caplog.messages
    run(strategy=named("FedProx", proximal_mu=2))
    assert caplog.messages == [
        "FedProx sends proximal-mu, which the default client does not read. Set `client` to one that does."
    ]


class Clipped(stock.DifferentialPrivacyServerSideFixedClipping):
    """A wrapper with a stateful strategy inside, and noise from numpy's global generator."""

    def __init__(self):
        super().__init__(stock.FedAvgM(server_momentum=0.9), 0.1, 1.0, 5)


@pytest.mark.parametrize(
    "strategy",
    [named("FedAvgM", server_momentum=0.9), named("FedAdam"), named("FedAvg", fraction_train=0.5), Clipped],
    ids=["momentum", "adam", "sampling", "wrapper"],
)
@pytest.mark.parametrize("check", ["repeats", "resumes", "flower_equals_local", "survives_a_bad_client"])
def test_stock_strategies_gain_fedsims_promises(strategy, check):
    check_strategy(strategy, check)


def test_stock_options():
    assert set(run(strategy=named("FedAvg", fraction_train=0.5)).history["clients"]) == {2}
    assert "Did you mean 'fraction_train'" in refusal(strategy=named("FedAvg", fraction_trian=1))
    assert "would wait for ever" in refusal(strategy=named("FedAvg", min_available_nodes=5))


def hosted(strategy, nodes, **options):
    """Node k has k + 1 examples and adds k to the model. Node 3 raises, and node 4 returns NaN."""
    server, client, results = ServerApp(), ClientApp(), []

    @server.main()
    def main(grid, context):
        results.append(strategy.start(grid, ArrayRecord({"w": torch.zeros(1)}), **options))

    @client.train()
    def train(message, context):
        number = context.node_config["partition-id"]
        weights = {"w": message.content["arrays"].to_torch_state_dict()["w"] + [0, 1, 2, None, torch.nan][number]}
        content = {"arrays": ArrayRecord(weights), "metrics": MetricRecord({"num-examples": number + 1, "k": number})}
        return Message(RecordDict(content), reply_to=message)

    run_apps(server, client, nodes)
    return results[0]


def test_a_fedsim_strategy_runs_through_start(caplog):
    assert isinstance(FedAvg(), stock.Strategy)
    result = hosted(FedAvg(), nodes=5, num_rounds=3)
    # Each round adds (1 * 0 + 2 * 1 + 3 * 2) / 6.
    assert result.arrays["w"].numpy() == pytest.approx(4)
    assert result.train_metrics_clientapp[3]["k"] == pytest.approx(8 / 6)
    assert "Round 1: node 6 is left out: its tensor 'w' holds NaN or infinity" in caplog.messages


def test_start_honours_stop():
    class Brief(FedAvg):
        def aggregate(self, updates):
            updates.round.stop()
            return updates.mean()

    assert hosted(Brief(), nodes=2, num_rounds=5).arrays["w"].numpy() == pytest.approx(2 / 3)


def test_start_does_not_wait_for_ever():
    with pytest.raises(Exception, match="only 2 of the 3 nodes"):
        hosted(FedAvg(), nodes=2, clients_per_round=3, timeout=0)
