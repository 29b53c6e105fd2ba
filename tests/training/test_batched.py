"""The batched path against the plain loop, and both against closed forms."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy

from fedsim import Client, Reply
from fedsim.core.low_rank import Factored, LowRank
from fedsim.runtimes.worker import ClientWorker
from fedsim.strategies import FedAvg
from fedsim.training.batched_optimizer import sgd_factors
from fedsim.training.mlp_gradients import MlpGradients

from support import build, run, sites

RAGGED = (1, 3, 25, 10, 1, 14)
OPTIMIZERS = [
    {"optimizer": "sgd"},
    {"optimizer": "sgd", "weight_decay": 0.1},
    {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.01},
    {"optimizer": "adam", "lr": 0.01, "weight_decay": 0.1},
    {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1},
]


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.inner, self.norm, self.head = nn.Linear(inputs, inputs), nn.LayerNorm(inputs), nn.Linear(inputs, outputs)
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("gain", torch.tensor(2.0))

    def forward(self, x):
        x = x.flatten(1)
        return self.head(self.norm(x + self.gain * self.inner(x).tanh()))


def unusual_chain(outputs):
    relu = nn.ReLU(inplace=True)
    images = nn.Sequential(nn.AvgPool2d(2, 1), nn.Conv2d(2, 4, 3, 2, 1, groups=2, bias=False), relu, nn.MaxPool2d(2))
    return nn.Sequential(images, nn.Flatten(), nn.Linear(16, 9, bias=False), relu, nn.GELU(), nn.Linear(9, outputs))


MODELS = {
    "linear": "linear",
    "wide": {"name": "mlp", "hidden": [160, 160]},
    "cnn": {"name": "cnn", "channels": [3, 4], "kernel": 3, "dense": [6]},
    "unusual": unusual_chain,
    "module": Residual,
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda options: "-".join(map(str, options.values())))
def test_every_optimizer_and_model_on_ragged_clients(agree, optimizer, model):
    train = {"batch_size": 4, "epochs": 2, "lr": 0.05} | optimizer
    agree(**sites(*RAGGED, shape=(2, 8, 8)), model=MODELS[model], train=train, rounds=2)


@pytest.mark.parametrize("strategy", [{"name": "fedprox", "mu": 0.5}, "scaffold"], ids=str)
@pytest.mark.parametrize("model", ["wide", "cnn", "module"])
def test_penalties_and_state(agree, strategy, model):
    federation = sites(*RAGGED, shape=(2, 8, 8))
    agree(
        **federation, model=MODELS[model], strategy=strategy, clients_per_round=4, train={"batch_size": 4, "lr": 0.02}
    )


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 30), min_size=2, max_size=7).filter(lambda sizes: sum(sizes) > 2),
    st.integers(1, 12) | st.just("full"),
    st.integers(1, 3),
    st.sampled_from(OPTIMIZERS),
    st.integers(1, 7),
)
def test_any_sizes_batches_and_chunks(agree, sizes, batch_size, epochs, optimizer, chunk):
    train = {"batch_size": batch_size, "epochs": epochs, "lr": 0.05} | optimizer
    agree(**sites(*sizes), model=MODELS["wide"], train=train, rounds=1, runtime={"chunk": chunk})


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.sampled_from([*OPTIMIZERS, {"momentum": 0.9, "nesterov": True}, {"momentum": 0.5, "nesterov": True}]),
    st.sampled_from([0.05, 1.0, 3.0, None]),
    st.sampled_from([0.1, 0.0]),
    st.sampled_from([None, {"0": 3}]),
    st.sampled_from(list(MODELS)),
    st.sampled_from(["fedavg", {"name": "fedprox", "mu": 0.5}]),
)
def test_any_recipe(agree, optimizer, clip, smoothing, weights, model, strategy):
    train = {"batch_size": 4, "clip_norm": clip, "label_smoothing": smoothing, "class_weights": weights} | optimizer
    agree(**sites(1, 3, 10, shape=(2, 8, 8)), model=MODELS[model], train=train, strategy=strategy, rounds=1)


@pytest.mark.parametrize("model", ["wide", "cnn", "module"])
@pytest.mark.parametrize(
    "overrides",
    [
        {"train.steps": 5, "train.schedule": "cosine", "strategy": "scaffold"},
        {"train.class_weights": {"0": 3}},
        {"data.augment": True, "train.epochs": 2},
        {"data.task": "regression"},
    ],
    ids=["steps", "weights", "augment", "regression"],
)
def test_other_tasks_and_plans(agree, overrides, model):
    agree(**sites(*RAGGED, shape=(2, 8, 8)), model=MODELS[model], train={"batch_size": 4, "lr": 0.02}, **overrides)


def test_the_tuned_forms_are_the_ones_tested_above(monkeypatch):
    federation = sites(*RAGGED, shape=(2, 8, 8))
    recorded = {name: build(**federation, model=model).client.model.operations for name, model in MODELS.items()}
    assert [name for name, operations in recorded.items() if not operations] == ["module"]
    shapes, change = [], LowRank.change
    monkeypatch.setattr(LowRank, "change", lambda self: shapes.append(self.start.shape) or change(self))
    run(**federation, model=MODELS["wide"], train={"batch_size": 4, "epochs": 2}, rounds=1)
    assert shapes == [(160, 128), (160, 160)]
    some_model = build(**federation).client.model
    assert [
        name
        for name, operations in recorded.items()
        if operations and MlpGradients.of(some_model, operations, None, None)
    ] == [
        "linear",
        "wide",
    ]


def test_a_chain_with_no_bias_and_a_relu_at_its_end(agree):
    def model(inputs, outputs):
        layers = nn.Linear(inputs, 160, bias=False), nn.Linear(160, 160), nn.ReLU(inplace=True), nn.Linear(160, outputs)
        return nn.Sequential(nn.Flatten(), *layers, nn.ReLU())

    agree(**sites(*RAGGED, shape=(2, 8, 8)), model=model, train={"batch_size": 4, "lr": 0.02})


def hooked(inputs, outputs):
    network = nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs))
    network[1].register_forward_hook(lambda module, given, output: output * 2)
    return network


def tied(inputs, outputs):
    twice = nn.Linear(inputs, inputs)
    return nn.Sequential(twice, nn.Tanh(), twice, nn.Linear(inputs, outputs))


def frozen(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 4).requires_grad_(False), nn.Linear(4, outputs))


@pytest.mark.parametrize("model", [hooked, tied, frozen])
def test_a_sequential_that_is_more_than_its_layers(agree, model):
    agree(**sites(*RAGGED), model=model, train={"batch_size": 4})


class OwnStart(FedAvg):
    def instruct(self, round, client):
        return {"weights": {name: tensor * (1 + int(client) / 10) for name, tensor in round.weights.items()}}


class Counting(Client):
    """State that first-timers lack, a number that differs by client, and a trainable tensor outside the model."""

    def begin(self, instruction, state):
        return instruction["weights"] | {"shift": state.get("shift", torch.zeros(3, dtype=torch.float64))}

    def loss(self, weights, batch, instruction, state):
        outputs = self.predict(weights, batch.x) + weights["shift"]
        return cross_entropy(outputs, batch.y, reduction="none") / (1 + 0.1 * state.get("visits", 0))

    def reply(self, trained, instruction, state):
        state["visits"], state["shift"] = state.get("visits", 0) + 1, trained.weights.pop("shift")
        return {"weights": trained.weights}


def test_instructions_that_differ_by_client(agree):
    agree(**sites(*RAGGED), strategy=OwnStart, model=MODELS["wide"], train={"batch_size": 4})


def test_states_that_differ_by_client(agree):
    agree(**sites(*RAGGED), client=Counting, clients_per_round=4, rounds=6, train={"batch_size": 4})


@pytest.mark.parametrize("vectorize", [True, False])
def test_one_full_batch_round_is_one_step_on_the_pooled_rows(vectorize):
    scenario = sites(*RAGGED) | {
        "model": {"name": "mlp", "hidden": [7]},
        "train": {"batch_size": "full", "lr": 0.3},
        "runtime": {"precision": "float64", "vectorize": vectorize},
    }
    federation = build(**scenario)
    module, rows = federation.client.model.module, federation.partition.dataset.train
    cross_entropy(module(rows.x), rows.y).backward()
    stepped = {name: (tensor - 0.3 * tensor.grad).detach() for name, tensor in module.named_parameters()}
    torch.testing.assert_close(run(**scenario, rounds=1).weights, stepped, rtol=0, atol=1e-14)


class BatchMean(Client):
    def loss(self, weights, batch, instruction, state):
        return cross_entropy(self.predict(weights, batch.x), batch.y)


class Centred(Client):
    def predict(self, weights, x):
        return self.model(weights, x - x.mean(dim=0))


class Branching(Client):
    def loss(self, weights, batch, instruction, state):
        losses = super().loss(weights, batch, instruction, state)
        return losses * 2 if losses.sum() > 3 else losses


class Scribbling(Client):
    def begin(self, instruction, state):
        instruction["weights"]["head.bias"].add_(1)
        return instruction["weights"]


class Idle(Client):
    def work(self, instruction, state, data):
        return Reply(instruction, examples=1)


def with_batch_norm(outputs, momentum=0.1):
    return nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2, momentum=momentum), nn.Flatten(), nn.Linear(72, outputs))


def with_cumulative_norm(outputs):
    return with_batch_norm(outputs, momentum=None)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"client": BatchMean, "model": Residual}, "`loss` does not return one value for each row"),
        ({"client": Centred}, "a row's loss depends on the other rows"),
        ({"client": Branching}, "data-dependent control flow"),
        ({"client": Scribbling}, "writes into the tensors of its instruction"),
        ({"client": Idle}, "Idle has its own `work`"),
        ({"model": with_cumulative_norm}, "as BatchNorm's do, and its `forward` cannot be recorded"),
        ({"model": with_batch_norm, "strategy": "moon"}, "the loss needs more of it than its outputs"),
    ],
    ids=range(7),
)
def test_what_cannot_be_batched_takes_the_plain_loop_and_says_why_once(overrides, reason, caplog):
    scenario = sites(*RAGGED, shape=(2, 8, 8)) | {"train": {"batch_size": 4}} | overrides
    assert run(**scenario).model_sha256 == run(**scenario, runtime={"vectorize": False}).model_sha256
    (note,) = caplog.messages
    assert note.startswith("Training one client at a time, because")
    assert reason in note


@pytest.mark.parametrize("strategy", ["fedavg", "ditto"])
def test_a_fault_in_a_fast_path_is_named_and_would_fail_any_test(strategy, monkeypatch, bugs_of_batching):
    monkeypatch.setattr(MlpGradients, "gradients", lambda *given: 1 / 0)
    assert run(strategy=strategy).model_sha256 == run(strategy=strategy, runtime={"vectorize": False}).model_sha256
    assert "ZeroDivisionError" in bugs_of_batching.pop()


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        ({"train.momentum": 0.9, "train.nesterov": True, "train.weight_decay": 0.1, "train.clip_norm": 0.3}, 2),
        ({"train.momentum": 0.9, "strategy": {"name": "fedprox", "mu": 0.5}}, 2),
        ({"client": BatchMean}, 2),
        ({"train.clip_norm": 0.3, "strategy": "fedprox"}, 0),
        ({"strategy": "scaffold"}, 2),
    ],
    ids=range(5),
)
def test_every_linear_rule_takes_the_low_rank_form(agree, overrides, count, monkeypatch):
    shapes, change = [], LowRank.change
    monkeypatch.setattr(LowRank, "change", lambda self: shapes.append(self.start.shape) or change(self))
    scenario = sites(*RAGGED, shape=(2, 8, 8)) | {"model": MODELS["wide"], "train": {"batch_size": 4}, "rounds": 1}
    agree(**scenario, **overrides, is_replayed=True)
    assert len(shapes) == count


def test_the_factors_of_momentum_and_decay_by_hand():
    # With lr 0.5, momentum 0.5 and decay 0.2: w1 = 0.9 w0 + s1, and w2 = w1 + 0.5 (w1 - w0) - 0.1 w1 + s2.
    expected = [[1, 0, 0], [0.9, 1, 0], [0.76, 1.4, 1]]
    assert sgd_factors(2, 0.5, 0.5, False, 0.2, 0.0) == pytest.approx(np.array(expected))


def test_the_batched_path_is_the_default(monkeypatch):
    cohorts, train_chunk = [], ClientWorker._train_together
    monkeypatch.setattr(
        ClientWorker, "_train_together", lambda *given: cohorts.append(len(given[2])) or train_chunk(*given)
    )
    run()
    assert cohorts == [4, 4, 4]


def test_clients_that_stop_early_leave_no_trace_in_the_factors():
    left, right = torch.full((2, 2, 1), torch.nan), torch.full((2, 2, 2), torch.nan)
    left[0], right[0] = torch.tensor([[1.0], [2.0]]), torch.tensor([[1.0, 0.0], [0.0, 1.0]])
    left[1, 0], right[1, 0] = 3.0, torch.tensor([1.0, 1.0])
    factored = Factored(left, right, lengths=[2, 1])
    assert factored.dense().tolist() == [[[1, 2]], [[3, 3]]]
    assert factored.weighted_sum(torch.tensor([10.0, 1.0])).tolist() == [[10 + 3, 20 + 3]]


class Normalised(nn.Module):
    def __init__(self, outputs, flatten):
        super().__init__()
        self.convolution, self.norm, self.head = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Linear(108, outputs)
        self.flatten = flatten

    def forward(self, x):
        return self.head(self.flatten(self.norm(self.convolution(x)).relu()))


@pytest.mark.parametrize(
    ("flatten", "kernels"),
    [
        (lambda x: x.flatten(1), {"convolution.weight"}),
        (lambda x: x.view(len(x), -1), set()),
        (lambda x: x.as_strided((len(x), 108), (108, 1)), set()),
    ],
    ids=["flatten", "view", "strides"],
)
def test_the_plain_loop_puts_channels_last_only_where_the_network_cannot_tell(flatten, kernels, monkeypatch):
    settings = sites(*RAGGED, shape=(2, 8, 8)) | {"runtime": {"precision": "float64"}, "train": {"batch_size": 4}}
    settings["model"] = lambda outputs: Normalised(outputs, flatten)
    assert build(**settings).client.model.channels_last == kernels
    tuned = run(**settings)
    monkeypatch.setattr("fedsim.runtimes.plan.find_kernels", lambda *given: frozenset())
    torch.testing.assert_close(tuned.weights, run(**settings).weights, rtol=0, atol=1e-10)
