"""Flower's client-side clipping wrappers clip, although fedsim's clients have no mods."""

import math

import flwr.serverapp.strategy as stock
import pytest
import torch

from fedsim import InputError, Reply, Round
from fedsim.common.parts import apply_change, as_vector
from fedsim.core.flower.stock import StockStrategy

from support import TINY, build, refusal, run, run_of, tensor, updates_of

Fixed = stock.DifferentialPrivacyClientSideFixedClipping
Adaptive = stock.DifferentialPrivacyClientSideAdaptiveClipping


class Subclassed(Fixed):
    def __init__(self):
        super().__init__(stock.FedAvg(), noise_multiplier=0, clipping_norm=1, num_sampled_clients=4)


class Hiding(stock.FedAvg):
    """A wrapper that holds its strategy where no attribute shows it."""

    def __init__(self):
        super().__init__()
        inner = Subclassed()
        self.configure_train, self.aggregate_train = inner.configure_train, inner.aggregate_train


def aggregated(wrapper, weights, changes, examples=(1, 1, 1, 1)):
    strategy, round = StockStrategy(wrapper, True), Round(1, weights, list(map(str, range(len(changes)))), len(changes))
    strategy.setup(round)
    trained = [apply_change(weights, change) for change in changes]
    replies = {
        client: Reply({"weights": trained[int(client)]}, examples[int(client)]) for client in strategy.select(round)
    }
    return strategy.aggregate(updates_of(round, strategy.expects(round), replies))


def of_four_clients(wrapper):
    """The norms of their updates, over both tensors, are 5, 10, 0.5 and 0.1."""
    changes = [{"a": tensor(a), "b": tensor(b)} for a, b in [(3, 4), (0, -10), (0.5, 0), (0, 0.1)]]
    return as_vector(aggregated(wrapper, {"a": tensor(7), "b": tensor(-7)}, changes)).tolist()


@pytest.mark.parametrize(
    "wrapper",
    [
        Fixed(stock.FedAvg(), 0, 1, 4),
        Adaptive(stock.FedAvg(), 0, 4, initial_clipping_norm=1),
        Subclassed(),
        stock.DifferentialPrivacyServerSideFixedClipping(Subclassed(), 0, 100, 4),
        Hiding(),
    ],
    ids=["fixed", "adaptive", "subclassed", "nested", "hidden"],
)
def test_each_update_is_clipped(wrapper):
    assert of_four_clients(wrapper) == pytest.approx([(0.6 + 0 + 0.5) / 4, (0.8 - 1 + 0.1) / 4])


def test_the_adaptive_wrapper_learns_how_many_were_clipped():
    of_four_clients(wrapper := Adaptive(stock.FedAvg(), 0, 4, initial_clipping_norm=6))
    # Flower's update is exp(-rate x (clipped share - target)), and one of four is longer than 6.
    assert wrapper.clipping_norm == pytest.approx(6 * math.exp(-0.2 * (1 / 4 - 0.5)))


@pytest.mark.parametrize(("dtype", "weight"), [(torch.int64, 0), (torch.bfloat16, 128)])
def test_rounding_does_not_undo_the_clipping(dtype, weight):
    # In both types the next value is 1 away, and 0.6 would round up to it.
    weights, change = {"w": torch.tensor([weight], dtype=dtype)}, {"w": torch.tensor([5], dtype=dtype)}
    assert aggregated(Fixed(stock.FedAvg(), 0, 0.6, 2), weights, [change, change])["w"].item() < 0.6001


def test_a_run_moves_no_further_than_the_norm():
    scenario = {"strategy": Subclassed, "rounds": 1, "train.lr": 10}
    moved = as_vector(run(**scenario).weights) - as_vector(build(**scenario).initial_weights())
    assert 0.5 < moved.norm() <= 1


def test_a_large_client_counts_once_because_the_noise_assumes_so():
    changes = [{"w": tensor(1)}, {"w": tensor(0)}]
    assert aggregated(Fixed(stock.FedAvg(), 0, 1, 2), {"w": tensor(0)}, changes, (999, 1))["w"].item() == 0.5


class Noised(stock.DifferentialPrivacyServerSideFixedClipping):
    def __init__(self):
        super().__init__(stock.FedAvg(), noise_multiplier=1, clipping_norm=1, num_sampled_clients=4)


def test_flowers_noise_is_secret_unless_a_seed_is_stated():
    unseeded = {key: value for key, value in TINY.items() if key != "seed"}
    models = [run_of(scenario, strategy=Noised, rounds=1).model_sha256 for scenario in (unseeded, unseeded, TINY, TINY)]
    assert len(set(models)) == 3 and models[2] == models[3]


def test_noise_that_is_sized_for_more_clients_than_train_is_refused():
    with pytest.raises(InputError, match="a round trains 3 clients, so the noise would be too small"):
        run_of(TINY, strategy=Noised, clients_per_round=3)


def wrapper_block(name="ServerSideFixed", **options):
    settings = {"noise_multiplier": 0, "num_sampled_clients": 4} | options
    return {"name": f"flwr.serverapp.strategy:DifferentialPrivacy{name}Clipping"} | settings


@pytest.mark.parametrize(
    "block",
    [
        wrapper_block("ServerSideFixed", clipping_norm=1),
        wrapper_block("ClientSideFixed", clipping_norm=1),
        wrapper_block("ServerSideAdaptive", initial_clipping_norm=1),
        wrapper_block("ClientSideAdaptive", initial_clipping_norm=1),
    ],
    ids=lambda block: block["name"][43:],
)
def test_a_wrapper_that_a_scenario_names_clips(block):
    scenario = {"rounds": 1, "train.lr": 10}
    moved = as_vector(run(strategy=block, **scenario).weights) - as_vector(build(**scenario).initial_weights())
    assert 0.5 < moved.norm() <= 1


def test_a_named_wrapper_resumes_with_the_state_of_the_strategy_inside():
    inner = {"name": "flwr.serverapp.strategy:FedAvgM", "server_momentum": 0.9}
    block = wrapper_block(strategy=inner, clipping_norm=100)
    run("out", strategy=block, rounds=2)
    resumed = run_of("out/scenario.yaml", "out", resume=True, rounds=3)
    torch.testing.assert_close(resumed.weights, run(strategy=inner).weights, atol=2e-3, rtol=0)


def test_flowers_wrapper_takes_no_strategy_of_ours():
    assert "wraps only Flower's own strategies" in refusal(strategy=wrapper_block(strategy="fedavg", clipping_norm=1))
