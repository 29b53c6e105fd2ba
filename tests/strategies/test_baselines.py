"""The standard baselines: by hand, at their neutral settings, against Flower's, and on known optima."""

import math

import flwr.serverapp.strategy as stock
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fedsim
from fedsim import Reply, Round
from fedsim.clients.layers import narrow_shapes
from fedsim.clients.moon import MoonClient
from fedsim.core.round import Op, Request
from fedsim.engine.scheduler import in_slices
from fedsim.strategies import HetLora, Ifca

from quadratics import Shift, Sum, pair, solve
from support import build, refusal, run, sites, tensor
from tiny_models import lora_scenario

ADAPTIVE = {"server_lr": 1.0, "momentum": 0.5, "beta_2": 0.75, "tau": 0.25}
RACE = {"devices": {"speed": [1, 2]}}  # the replies come at 1 s and at 1.5 s


def named(name, **options):
    return {"name": name} | options


# The clients have 1 and 3 rows, and optima 4 and 8. FedAvg's mean update from w is (7 - w) / 2.
@pytest.mark.parametrize(
    ("strategy", "overrides", "expected"),
    [
        ("fedavg", {}, 3.5 + 1.75),
        ("centralized", {}, 3.5 + 1.75),
        # The second step's pull cancels its gradient, so two steps go as far as one.
        (named("fedprox", mu=1.0), {"train.steps": 2}, 3.5 + 1.75),
        (named("fedavgm", momentum=0.5), {}, 3.5 + (0.5 * 3.5 + 1.75)),
        # m = 1.75 and v = 3.0625, so w = 1.75 / 2. Then the update is 3.0625, and m = 2.40625.
        (named("fedadam", **ADAPTIVE), {}, 0.875 + 2.40625 / (math.sqrt(0.75 * 3.0625 + 0.25 * 3.0625**2) + 0.25)),
        (named("fedyogi", **ADAPTIVE), {}, 0.875 + 2.40625 / (math.sqrt(3.0625 + 0.25 * 3.0625**2) + 0.25)),
        (named("fedadagrad", server_lr=1.0, tau=0.5), {}, 3.5 / 4 + 3.0625 / (math.hypot(3.5, 3.0625) + 0.5)),
        # 1 and 3 steps close 1/2 and 7/8 of the gaps, and tau_eff = 2.5. So w = 2.5 (2 / 4 + 3/4 x 7 / 3) = 5.625.
        ("fednova", {"train.batch_size": 1}, 5.625 + 2.5 * (-0.8125 / 4 + 0.75 * (7 / 8 * 2.375) / 3)),
        # The clients reach and drift by 2 and 4, so w = 3 + 3. Then they reach 4.5 and 6, and the drift is 2.25.
        (named("feddyn", alpha=0.5), {}, 5.25 + 2.25),
        # F = 8 and 32, so w = (8 x 2 + 3 x 32 x 4) / (16 + 3 x 64). Then the gaps are 27 / 13 and 79 / 13.
        (named("qfedavg", q=1.0), {}, 25 / 13 + (27**3 + 3 * 79**3) / (52 * (27**2 + 3 * 79**2))),
        # x = 0.5 x 2. The model 4 is then one update old, and has half of that share.
        (named("fedasync", alpha=0.5, discount=1.0, mu=0.0), RACE, 0.75 * 1 + 0.25 * 4),
        (named("fedbuff", buffer=1, server_lr=0.5, discount=1.0), RACE, 0.5 * 2 + 0.5 * 0.5 * 4),
    ],
    ids=lambda value: value if isinstance(value, str) else value.get("name", "") if isinstance(value, dict) else "",
)
def test_the_global_model_after_two_rounds(strategy, overrides, expected):
    assert solve(strategy, **overrides).weights["layers.0.w"].item() == pytest.approx(expected, abs=1e-9)


class ShiftAsNorm(nn.LayerNorm):
    def __init__(self):
        super().__init__(1, elementwise_affine=False)
        self.w = nn.Parameter(torch.zeros(()))

    forward = Shift.forward


class IfcaFromTen(Ifca):
    def setup(self, round):
        super().setup(round)
        self.models[1] = {"layers.0.w": torch.tensor(10.0, dtype=torch.float64)}


# Body and head each move by a quarter of the gap: heads 1 and 2 under the body 1.75; then gaps of 1.25 and 4.25.
OWN_HEADS = [2.625 + 1.3125, 2.625 + 3.0625]


@pytest.mark.parametrize(
    ("strategy", "overrides", "expected"),
    [
        ("local", {}, [2 + 1, 4 + 2]),
        ("finetune", {}, [(5.25 + 4) / 2, (5.25 + 8) / 2]),
        ("fedper", {"model": pair, "train.lr": 0.25}, OWN_HEADS),
        ("fedbn", {"model": lambda: Sum(ShiftAsNorm(), Shift()), "train.lr": 0.25}, OWN_HEADS),
        # Heads 2 and 4, then bodies 1 and 2. Under the body 1.75 the gaps are 0.25 and 2.25.
        (named("fedrep", head_passes=1), {"model": pair}, [2.1875 + 2.125, 2.1875 + 5.125]),
        # Own models 2 and 4, and the global one 3.5.
        (named("ditto", pull=1.0), {}, [2 - 0.5 * (-2 - 1.5), 4 - 0.5 * (-4 + 0.5)]),
        (IfcaFromTen, {}, [0 + 2 + 1, 10 - 1 - 0.5]),
    ],
    ids=["local", "finetune", "fedper", "fedbn", "fedrep", "ditto", "ifca"],
)
def test_the_clients_own_models_after_two_rounds(strategy, overrides, expected):
    assert solve(strategy, **overrides).clients["value"].tolist() == pytest.approx(expected, abs=1e-12)


def test_moon_over_two_rounds():
    class Features(Shift):
        def forward(self, x):
            return torch.stack([torch.ones(len(x)), self.w.expand(len(x))], dim=1)

    class Head(Shift):
        def forward(self, z):
            return z[:, 1:] + 0 * self.w

    class Slope(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = Features(), Head()

        def forward(self, x):
            return self.head(self.body(x)) * x

    class Linear(MoonClient):
        def setup(self):
            super().setup()
            self.model.task.criterion = lambda outputs, targets: outputs[:, 1]

    # The features are (1, w), and the losses -w and w / 3. The clients reach 1 and -1/3, whose mean is 0.
    # In round 2 only the push away from those is left: 2 sigmoid(2 (cos - 1)) d cos / dw.
    def push(cosine, slope):
        return 2 * slope / (1 + math.exp(2 - 2 * cosine))

    expected = -push(0.5**0.5, 0.5**0.5) / 4 - 3 * push(3 / 10**0.5, -(0.1**0.5)) / 4
    finished = solve("moon", optima=(-1, 1 / 3), model=Slope, client=Linear, **{"train.lr": 1.0})
    assert finished.weights["body.w"].item() == pytest.approx(expected, abs=1e-12)


def test_heterofl_over_two_rounds():
    class Units(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = nn.Linear(1, 2, bias=False), nn.Linear(2, 1, bias=False)
            for weight in self.parameters():
                nn.init.ones_(weight)

        def forward(self, x):
            return self.head(self.hidden(x.new_ones(len(x), 1))).expand(-1, 2)

    # Client 0 holds the first unit, doubled. Both predict 2, so it moves by 2 x 2 / 8 and client 1 by 6 / 8.
    first, second = 1 + 0.5 / 4 + 0.75 * 3 / 4, 1.75
    narrow, wide = 4 - 2 * first**2, 8 - first**2 - second**2
    expected = tensor(first + first / 8 * (2 * narrow / 4 + 3 * wide / 4), second + second / 8 * wide)
    settings = {"model": Units, "train.lr": 0.125, "devices": {"speed": 1, "upload": 8}}
    finished = solve(named("heterofl", widths={"0": 0.5, "1": 1}), **settings)
    # Half of the work on one row and 16 bytes; all of it on three rows and 32 bytes.
    assert [end for _, _, end, _ in finished.history["timeline"][0]] == [0.5 + 2, 3 + 4]
    torch.testing.assert_close(finished.weights["hidden.weight"][:, 0], expected)
    assert finished.history["bytes_up"].tolist() == finished.history["bytes_down"].tolist() == [(2 + 4) * 8] * 2
    assert finished.clients["width"].tolist() == [0.5, 1]


def test_hetlora_over_two_rounds():
    strategy, names = HetLora(), ("m.lora_A", "m.lora_B")
    strategy.size_of = {"a": 1, "b": 2}
    strategy.shapes = {rank: dict(zip(names, ([rank, 1], [1, rank]), strict=True)) for rank in (1, 2)}

    def factors(a, b):
        return dict(zip(names, (tensor(*a)[:, None], tensor(*b)[None]), strict=True))

    def play(weights, trained):
        round = Round(1, weights, ["a", "b"], 2)
        request = Request(Op.TRAIN, round, {c: strategy.instruct(round, c) for c in trained}, strategy.expects(round))

        def dispatch(part):
            return [part.aggregate({c: Reply({"weights": trained[c]}, 1) for c in part.instructions})]

        change = strategy.aggregate(fedsim.Updates(request, request.collect(in_slices(request, dispatch), 1)))
        return {name: weights[name] + change[name] for name in names}

    # The products are 2 and 6, so the shares are 1/4 and 3/4, and a's missing rank counts as zeros.
    first = play(factors([1, 1], [0, 0]), {"a": factors([2], [1]), "b": factors([2, 4], [1, 1])})
    torch.testing.assert_close(first, factors([2, 3], [1, 0.75]))
    torch.testing.assert_close(strategy.instruct(Round(2, first, ["a", "b"], 2), "a")["weights"], factors([2], [1]))
    # The products are -4 and 4.
    second = play(first, {"a": factors([4], [-1]), "b": factors([2, 2], [1, 1])})
    torch.testing.assert_close(second, factors([3, 1], [0, 0.5]))


def test_hetlora_sends_less_and_is_plain_lora_at_one_rank():
    scenario = lora_scenario(rounds=1, runtime={"precision": "float64"})
    plain, same, mixed = (
        fedsim.run(scenario | {"strategy": strategy})
        for strategy in (
            "fedavg-lora",
            named("hetlora", ranks=[2], weighting="examples"),
            named("hetlora", ranks=[2, 1]),
        )
    )
    torch.testing.assert_close(same.weights, plain.weights, rtol=0, atol=1e-12)
    assert mixed.history["bytes_up"][0] == same.history["bytes_up"][0] * mixed.clients["rank"].mean() / 2


SMALL = {
    "data": "wine",
    "partition": {"name": "dirichlet", "clients": 5},
    "clients_per_round": 3,
    "model": named("mlp", hidden=[6]),
    "train": {"batch_size": 20, "steps": 2},
    "evaluate": {"every": 0},
    "runtime": {"precision": "float64"},
}
EVERYONE, ONE = {"clients_per_round": 5}, {"clients_per_round": 1}


@pytest.mark.parametrize(
    ("reference", "shared", "neutrals"),
    [
        (
            "fedavg",
            {},
            [
                named("fedavgm", momentum=0.0),
                "fednova",  # at equal steps
                named("moon", mu=0.0),
                named("qfedavg", q=0.0),
                named("fedbuff", buffer=3),
                named("finetune", epochs=0),
                named("fedper", layers=0),
                named("fedrep", layers=0),
                "fedbn",  # with no normalisation layer
                named("ifca", clusters=1),
                named("heterofl", widths=[1]),
            ],
        ),
        ("fedavg", ONE, [named("fedasync", alpha=1.0, mu=0.0)]),
        (
            "local",
            EVERYONE,
            [named("ditto", pull=0.0), named("fedper", layers=2), named("fedrep", layers=2, head_passes=1)],
        ),
    ],
    ids=["fedavg", "fedavg of one", "local"],
)
def test_neutral_settings(reference, shared, neutrals):
    losses = run(**SMALL | shared, strategy=reference).clients["loss"].tolist()
    for strategy in neutrals:
        found = run(**SMALL | shared, strategy=strategy).clients["loss"].tolist()
        assert found == pytest.approx(losses, abs=1e-12, nan_ok=True), strategy


class UncorrectedAdam(stock.FedAdam):
    """Flower's multiplies the paper's step by a bias correction, which this takes out again."""

    def aggregate_train(self, server_round, replies):
        self.eta = 0.01 * (1 - 0.9 ** (server_round + 1)) / math.sqrt(1 - 0.99 ** (server_round + 1))
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (named("fedavgm", server_lr=0.7), named(stock.FedAvgM, server_momentum=0.9, server_learning_rate=0.7)),
        (named("fedadam"), UncorrectedAdam),
        (named("fedyogi"), stock.FedYogi),
        (named("fedadagrad"), stock.FedAdagrad),
        (
            named("qfedavg", q=2.0, loss="training", weighted=False),
            named(stock.QFedAvg, q=2.0, client_learning_rate=0.03),
        ),
    ],
    ids=["fedavgm", "fedadam", "fedyogi", "fedadagrad", "qfedavg"],
)
def test_flowers_strategy_agrees(ours, theirs):
    first, second = (run(**SMALL, **{"train.lr": 0.03}, strategy=strategy).weights for strategy in (ours, theirs))
    torch.testing.assert_close(first, second, rtol=0, atol=1e-9)


def test_feddyn_and_scaffold_reach_the_optimum_with_a_sampled_cohort():
    problem = {"optima": (0, 4, -3), "curvatures": (1, 3, 2), "rows": (1, 1, 1), "rounds": 70}
    problem |= {"train": {"lr": 0.2, "steps": 2}}
    for strategy in (named("feddyn", alpha=1.0), "scaffold"):
        found = solve(strategy, **problem, clients_per_round=2).metrics["value"]
        assert found == pytest.approx((3 * 4 - 2 * 3) / 6, abs=1e-5), strategy
    # Two steps close 1 - 0.8^2, 1 - 0.4^2 and 1 - 0.6^2 of the gaps.
    biased = (0.84 * 4 - 0.64 * 3) / (0.36 + 0.84 + 0.64)
    assert solve(**problem | {"rounds": 20}).metrics["value"] == pytest.approx(biased, abs=1e-6)


def test_fednova_removes_the_bias_of_unequal_steps():
    """What is left of it falls with the rate. A server step makes up for the small one, and moves no fixed point."""
    problem = {"optima": (0, 6), "rows": (1, 5), "rounds": 15, "train": {"lr": 1e-4, "batch_size": 1}}
    problem |= {"server": {"lr": 2000.0}}
    assert solve("fednova", **problem).metrics["value"] == pytest.approx(6 * 5 / 6, abs=2e-4)
    # FedAvg weights each client by its rows times its steps.
    assert solve("fedavg", **problem).metrics["value"] == pytest.approx(6 * 25 / 26, abs=2e-4)


@pytest.mark.parametrize("nesterov", [False, True])
def test_fednovas_work_under_momentum_is_the_distance_that_a_unit_gradient_goes(nesterov):
    weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1, momentum=0.9, nesterov=nesterov)
    weight.backward()
    for _ in range(7):
        optimizer.step()
    assert fedsim.TrainSettings(momentum=0.9, nesterov=nesterov).gradient_weight(7) == pytest.approx(-weight.item())


WITH_NORM = SMALL | {"model": named("mlp", hidden=[6], norm="batch"), "rounds": 1}


def test_no_server_step_touches_batchnorms_statistics():
    plain = run(**WITH_NORM).weights
    for change in (
        {"strategy": "fedadam"},
        {"server": {"name": "momentum", "lr": 3.0}},
        {"strategy": named("qfedavg", q=5.0)},
    ):
        stepped = run(**WITH_NORM, **change).weights
        for name in plain:
            is_statistic = name.endswith(("running_mean", "running_var", "tracked"))
            if "hidden1.bias" not in name:  # BatchNorm leaves it no gradient
                assert torch.allclose(stepped[name], plain[name], rtol=0, atol=1e-12) == is_statistic, (change, name)


def test_fedbn_sends_no_normalisation_layer():
    assert run(**WITH_NORM, strategy="fedbn").history["bytes_up"][0] == 3 * 8 * (14 * 6 + 7 * 3)


def test_the_server_block_is_the_named_strategy_and_wraps_others():
    assert run(**SMALL, server="yogi").model_sha256 == run(**SMALL, strategy="fedyogi").model_sha256
    # SCAFFOLD's first step has no correction, and counts each client once.
    assert solve("scaffold", server={"lr": 2.0}, rounds=1).metrics["value"] == 2 * (2 + 4) / 2


def test_ifca_finds_two_concepts_and_predicts_with_them():
    scenario = {"partition": {"clients": 6, "concepts": 2}, "rounds": 5, "train": {"lr": 0.5, "batch_size": 50}}
    clustered = run(**scenario, strategy="ifca", evaluate={"every": 0})
    (table,) = clustered.details["exhibits"]
    assert sorted(table["columns"]["names"]) == ["0, 2, 4", "1, 3, 5"]
    assert clustered.metrics["accuracy"] > 0.8
    assert safetensors.torch.load_file(clustered.path / "clusters/1.safetensors").keys() == {"head.weight", "head.bias"}
    first, second = (fedsim.predict(clustered, "digits", client=name)["prediction"].astype(int) for name in "01")
    assert np.mean((first + 1) % 10 == second) > 0.7


def test_a_fine_tuned_model_is_the_one_that_predicts():
    tuned = run(
        partition={"name": "shards", "clients": 5}, strategy=named("finetune", epochs=20), rounds=1, train={"lr": 1.0}
    )
    assert fedsim.predict(tuned, "digits", client="0")["prediction"].value_counts(normalize=True)[:4].sum() > 0.95


def test_a_residual_network_narrows():
    model = build(**sites(2, 2, shape=(3, 8, 8)), model="resnet18").client.model
    shapes = narrow_shapes(model, 0.25)
    assert model.layers[-1] == "head"
    assert (shapes["stem.0.weight"], shapes["stage4.0.shortcut.0.weight"]) == ([16, 3, 3, 3], [128, 64, 1, 1])
    assert (shapes["stem.1.running_var"], shapes["head.weight"]) == ([16], [3, 128])


def test_the_fastest_devices_get_the_widest_models():
    federation = build(model="mlp", strategy=named("heterofl", widths=[0.5, 1]), devices={"speed": [1, 9, 2, 8]})
    assert federation.strategy.size_of == {"0": 0.5, "1": 1, "2": 0.5, "3": 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strategy": "fedadam", "server": "adam"}, "FedAdam has a server step of its own"),
        ({"strategy": "local", "server": "adam"}, "Local has no server model"),
        ({"server": {"name": "momentum", "tau": 0.1}}, "server.tau: momentum does not take it"),
        ({"strategy": "moon"}, "this model has one layer"),
        ({"strategy": "heterofl"}, "no hidden layer to narrow"),
        ({"strategy": named("heterofl", widths=[0.5]), "model": "mlp"}, "no client has width 1"),
        ({"strategy": named("heterofl", widths={"0": 1}), "model": "mlp"}, "client '1' has no size"),
        ({"strategy": named("heterofl", widths={"00": 1}), "model": "mlp"}, "no client '00'. Did you mean '0'?"),
        ({"strategy": named("fedper", layers=2)}, "Lower strategy.layers"),
        ({"strategy": "fednova", "train": {"optimizer": "adam"}}, "Use train.optimizer: sgd"),
        ({"strategy": "hetlora"}, "this method trains LoRA adapters"),
    ],
    ids=range(11),
)
def test_an_unsound_pair_is_refused(change, message):
    assert message in refusal(**{"data": "wine"} | change)
