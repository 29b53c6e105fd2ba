"""Rounds that are traced on symbols, against sequential training on values."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedsim import WEIGHTS, Client, Part, Task
from fedsim.clients.scaffold import ScaffoldClient
from fedsim.core import low_rank
from fedsim.runtimes.linear_round import LinearRounds
from fedsim.strategies import FedAvg
from fedsim.training.symbols import Linear, OtherKind

from support import run, sites

SHAPE = (2, 6, 6)


def wide():
    """Its first two matrices train in low-rank form, and are large enough to be handled one client at a time."""
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 80), nn.ReLU(), nn.Linear(80, 70), nn.ReLU(), nn.Linear(70, 3))


def normed():
    layers = nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(48, 90), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(90, 3))


def by_lines():
    """Its first layer reads several vectors of each row."""
    return nn.Sequential(nn.Flatten(2), nn.Linear(36, 120), nn.Tanh(), nn.Flatten(), nn.Linear(240, 3))


@contextmanager
def expecting(is_traced):
    """Asserts that every batched chunk was traced, or that none was."""
    outcomes, train = [], LinearRounds.train
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LinearRounds, "train", lambda *given: outcomes.append(found := train(*given)) or found)
        yield
    assert {found is not None for found in outcomes} <= {is_traced}
    assert outcomes or not is_traced


@pytest.mark.parametrize("examples", [6, pytest.param(300, marks=pytest.mark.slow)])
def test_control_variates_agree_with_sequential_training(agree, examples):
    @settings(max_examples=examples)
    @given(
        st.sampled_from([wide, wide, normed, by_lines]),
        st.sampled_from(["scaffold", "feddyn"]),
        st.sampled_from([{}, {"momentum": 0.9}, {"momentum": 0.5, "nesterov": True}, {"clip_norm": 0.3}]),
        st.sampled_from([{}, {"weight_decay": 0.1}, {"epochs": 2, "schedule": "cosine"}]),
        st.sampled_from([(8, 8, 8, 8), (13, 2, 7, 7), (3, 9, 4, 12, 2)]),
        st.sampled_from([3, 4]),
    )
    def check(network, strategy, rule, more, sizes, cohort):
        train = {"lr": 0.05, "batch_size": 4} | rule | more
        scenario = {"model": network, "strategy": strategy, "train": train, "rounds": 4, "clients_per_round": cohort}
        with expecting(is_traced=True):
            agree(**sites(*sizes, shape=SHAPE) | scenario, is_replayed=True)

    check()


def test_control_variates_agree_in_float32_where_the_products_are_large(agree, monkeypatch):
    monkeypatch.setattr(low_rank, "_ONEDNN_IS_FASTER", torch.backends.mkldnn.is_available())
    scenario = sites(40, 40, 36, shape=(400,)) | {"model": {"name": "mlp", "hidden": [300]}, "strategy": "scaffold"}
    with expecting(is_traced=True):
        agree({"precision": "float32"}, tolerance=1e-5, **scenario, train={"lr": 0.01, "batch_size": 10})


class Remembering(Client):
    """It keeps a moving mean of its changes and a count, pulls towards a moved anchor, and sends both on."""

    has_pure_hooks = True

    def begin(self, instruction, state):
        state["rounds"] = state.get("rounds", 0) + 1
        state.setdefault("mean", {name: torch.zeros_like(each) for name, each in instruction[WEIGHTS].items()})
        return instruction[WEIGHTS]

    def penalty(self, weights, instruction, state):
        sent, mean = instruction[WEIGHTS], state["mean"]
        return sum(0.3 * (weights[name] - (sent[name] + mean[name] / state["rounds"])).square().sum() for name in mean)

    def reply(self, trained, instruction, state):
        for name, mean in state["mean"].items():
            self.move(mean, trained.weights[name] - instruction[WEIGHTS][name], trained)
        ahead = {name: torch.add(trained.weights[name], mean, alpha=0.2) for name, mean in state["mean"].items()}
        return {WEIGHTS: ahead, "mean": state["mean"]}

    def move(self, mean, change, trained):
        mean.detach().mul_(0.5).add_(change.clone(), alpha=1 / trained.steps)


class ReadingEach(FedAvg):
    reads = "each"

    def expects(self, round):
        return super().expects(round) | {"mean": Part(round.weights, "each")}

    def aggregate(self, updates):
        means = updates.part("mean").stacked()
        return {name: step + 0.1 * means[name].amax(0) for name, step in updates.mean().items()}


def scenario_with(client):
    train = {"lr": 0.05, "batch_size": 4, "momentum": 0.5}
    chosen = {"model": wide, "strategy": ReadingEach, "client": client, "train": train}
    return sites(9, 4, 4, 6, shape=SHAPE) | chosen | {"rounds": 4, "clients_per_round": 3}


def test_a_users_own_linear_method_is_traced(agree):
    with expecting(is_traced=True):
        agree(**scenario_with(Remembering))


@pytest.mark.parametrize(
    "move",
    [
        lambda self, mean, change, trained: mean.add_(change.clamp(-0.01, 0.01)),
        lambda self, mean, change, trained: mean.add_(change / change.norm()),
        lambda self, mean, change, trained: mean.add_(change * trained.loss),
        lambda self, mean, change, trained: mean.add_(change / len(trained.data.train)),
        lambda self, mean, change, trained: mean.add_(torch.zeros(change.shape, dtype=change.dtype).add_(change)),
    ],
    ids=["clamp", "norm", "loss", "rows", "a real tensor"],
)
def test_any_other_reply_runs_on_values(agree, move):
    with expecting(is_traced=False):
        agree(**scenario_with(type("Other", (Remembering,), {"move": move})))


def test_a_subclass_with_its_own_reply_runs_it_for_every_client():
    seen = []

    class Logging(ScaffoldClient):
        def reply(self, trained, instruction, state):
            seen.append(type(trained.weights["1.weight"]))
            return super().reply(trained, instruction, state)

    run(**sites(4, 4, 4, shape=SHAPE), model=wide, strategy="scaffold", client=Logging, rounds=2)
    assert seen == [torch.Tensor] * 6


def test_a_client_that_diverges_is_left_out_and_keeps_its_state(agree):
    def spoiling(model, batch):
        x, y = batch
        losses = nn.functional.cross_entropy(model(x), y, reduction="none")
        return losses * torch.inf if len(y) == 3 else losses

    task = type("Spoiling", (Task,), {"loss": staticmethod(spoiling)})
    scenario = sites(8, 3, 4, shape=SHAPE) | {"model": wide, "strategy": "scaffold", "data.task": task, "rounds": 3}
    with expecting(is_traced=True):
        agree(**scenario, train={"lr": 0.05, "batch_size": 4})
    assert list(run(**scenario, train={"lr": 0.05, "batch_size": 4}).history["clients"]) == [2, 2, 2]


def symbols():
    return (Linear.of({key: 1.0}, torch.zeros(2, 3)) for key in "xy")


def test_symbols_follow_sums_multiples_and_aliases():
    x, y = symbols()
    assert (2 * x - y / 4).factors == {"x": 2, "y": -0.25}
    assert (-torch.sub(x, y, alpha=3)).factors == {"x": -1, "y": 3}
    assert ((x + y) * 0.1 / 0.1 - x).factors.keys() == {"y"}
    alias, copy = x.detach().to("cpu"), x.clone()
    x += y
    x *= 3
    assert (alias.factors, copy.factors) == ({"x": 3, "y": 3}, {"x": 1})
    assert (x.shape, x.dtype, isinstance(x, torch.Tensor)) == ((2, 3), torch.float32, True)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, y: x * y,
        lambda x, y: x + 1,
        lambda x, y: 1 - x,
        lambda x, y: 1 / x,
        lambda x, y: x[0],
        lambda x, y: x.T,
        lambda x, y: x.to(torch.float16),
        lambda x, y: x * float("inf"),
        lambda x, y: x + Linear.of({"z": 1.0}, torch.zeros(3)),
        lambda x, y: bool(x),
    ],
)
def test_symbols_refuse_what_is_not_linear(use):
    with pytest.raises(OtherKind):
        use(*symbols())
