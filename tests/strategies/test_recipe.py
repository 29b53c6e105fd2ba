"""Momentum, Nesterov, weight decay, clipping and label smoothing together, under each baseline."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

import fedsim

from by_hand import ByHand
from quadratics import solve
from support import RECIPE, build, refusal, run, sites


def coefficients(steps):
    """How far each step's gradient moves a weight in all, at a rate of 1, as torch's own optimiser shows."""
    weight = torch.zeros(steps, dtype=torch.float64)
    optimizer = torch.optim.SGD([weight], 1, RECIPE["momentum"], nesterov=True)
    for weight.grad in torch.eye(steps, dtype=torch.float64):
        optimizer.step()
    return -weight


class OwnWork(fedsim.Client):
    def work(self, instruction, state, data):
        weights = instruction["weights"]
        with fedsim.optimizing(weights, self.train, state, self.train.lr) as optimizer:
            for batch in fedsim.batches(data, self.train):
                optimizer.zero_grad()
                self.step(optimizer, lambda batch=batch: self.loss(weights, batch, {}, {}).mean().backward())
        return fedsim.Reply({"weights": weights}, len(data.train))

    def step(self, optimizer, backward):
        backward()
        optimizer.step()


class WithClosure(OwnWork):
    def step(self, optimizer, backward):
        optimizer.step(backward)


@pytest.mark.parametrize(
    "overrides",
    [{}, {"runtime.vectorize": False}, {"train.micro_batch": 3}, {"client": OwnWork}, {"client": WithClosure}],
    ids=["batched", "sequential", "in parts", "own work", "closure"],
)
def test_fedavg_against_torch(overrides):
    hand = ByHand()
    x = hand.start
    for round in (1, 2):
        x = hand.mean(hand.descend(x, client, round)[0] for client in hand.clients)
    hand.assert_model(x, **overrides)


@pytest.mark.parametrize("clip", [None, 0.5])
def test_scaffolds_control_is_a_weighted_mean_of_gradients(clip):
    hand = ByHand(strategy="scaffold", train={"clip_norm": clip})
    x, controls = hand.start, torch.zeros(3, len(hand.start), dtype=torch.float64)
    for round in (1, 2):
        trained = []
        for index, (client, correction) in enumerate(zip(hand.clients, controls.mean(0) - controls, strict=True)):
            y, gradients = hand.descend(x, client, round, penalty=correction.dot)
            shares = coefficients(len(gradients))
            controls[index] = shares @ (gradients - correction) / shares.sum()
            trained.append(y)
        x = torch.stack(trained).mean(0)
    hand.assert_model(x)


def test_fednova_against_torch():
    hand = ByHand(strategy="fednova")
    x = hand.start
    for round in (1, 2):
        trained = [hand.descend(x, client, round) for client in hand.clients]
        works = [coefficients(len(gradients)).sum() for _, gradients in trained]
        x = x + hand.mean(works) * hand.mean((y - x) / work for (y, _), work in zip(trained, works, strict=True))
    hand.assert_model(x)


def test_feddyn_against_torch():
    hand, alpha = ByHand(strategy={"name": "feddyn", "alpha": 0.3}), 0.3
    x, slopes = hand.start, torch.zeros(3, len(hand.start), dtype=torch.float64)
    for round in (1, 2):
        trained = torch.stack(
            [
                hand.descend(x, client, round, lambda w, x=x, g=g: alpha / 2 * (w - x).square().sum() - g @ w)[0]
                for client, g in zip(hand.clients, slopes, strict=True)
            ]
        )
        slopes = slopes - alpha * (trained - x)
        x = trained.mean(0) - slopes.mean(0) / alpha
    hand.assert_model(x)


@pytest.mark.slow
def test_qfedavg_against_torch():
    hand, lipschitz = ByHand(strategy={"name": "qfedavg", "q": 2.0}), 1 / RECIPE["lr"]
    x = hand.start
    for round in (1, 2):
        deltas, curvatures = [], []
        for client in hand.clients:
            loss = hand.loss(hand.network(x), hand.rows(client)).item() + 1e-10
            step = lipschitz * (x - hand.descend(x, client, round)[0])
            deltas.append(loss**2 * step)
            curvatures.append(2 * loss * step.square().sum() + lipschitz * loss**2)
        x = x - hand.mean(deltas) / hand.mean(curvatures)
    hand.assert_model(x)


@pytest.mark.slow
def test_gradient_tracking_against_torch():
    """On a complete graph, mixing is the plain mean."""
    hand = ByHand(strategy="gradient-tracking", topology="complete")
    x, corrections = hand.start, torch.zeros(3, len(hand.start), dtype=torch.float64)
    for round in (1, 2):
        network, trained, trackers = hand.network(x), [], []
        for client, correction in zip(hand.clients, corrections, strict=True):
            trained.append(hand.descend(x, client, round, penalty=correction.dot)[0])
            gradients = torch.autograd.grad(hand.loss(network, hand.rows(client)), list(network.parameters()))
            trackers.append(parameters_to_vector(gradients) + correction)
        x, corrections = torch.stack(trained).mean(0), corrections + sum(trackers) / 3 - torch.stack(trackers)
    hand.assert_model(x)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["scaffold", {"name": "feddyn", "alpha": 1.0}, "gradient-tracking"], ids=str)
def test_a_correction_reaches_the_optimum_although_each_clients_gradient_there_passes_the_clip(strategy):
    # The mean loss (w^2 + 3 (w - 4)^2) / 4 + 0.01 w^2 / 2 is least at 6 / 2.01, where the gradients are about 3 and -3.
    problem = {"optima": (0, 4), "rows": (1, 1), "curvatures": (1.0, 3.0), "rounds": 300}
    train = RECIPE | {"lr": 0.02, "steps": 4, "batch_size": "full"}
    assert solve(strategy, **problem, train=train).metrics["value"] == pytest.approx(6 / 2.01, abs=1e-6)


def with_layer_norm(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, outputs))


BASELINES = [
    *("fedavg", "fedprox", "scaffold", "fednova", "feddyn", "moon", "qfedavg", "fedavgm", "fedadam", "fedyogi"),
    *("fedadagrad", "fedasync", "fedbuff", "finetune", "fedper", "fedrep", "fedbn", "ditto", "ifca", "heterofl"),
    *("local", "centralized", "dsgd", "gradient-tracking", "median", "trimmed-mean", "krum"),
]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", BASELINES)
def test_every_baseline_learns_with_the_recipe_and_stays_batched(strategy, caplog):
    schedule = {"name": "exponential", "gamma": 0.95}
    scenario = {
        "strategy": strategy,
        "rounds": 40 if strategy == "fedasync" else 12,
        "partition": {"name": "dirichlet", "clients": 10, "alpha": 1.0, "min_size": 100},
        "model": with_layer_norm if strategy == "fedbn" else {"name": "mlp", "hidden": [32]},
        "train": RECIPE | {"batch_size": 16, "weight_decay": 5e-4, "clip_norm": 1.0, "schedule": schedule},
    }
    batched = run(**scenario, runtime={"precision": "float64"})
    assert not caplog.messages
    assert batched.metrics["accuracy"] > 0.6
    plain = run(**scenario, runtime={"precision": "float64", "vectorize": False})
    assert batched.metrics["loss"] == pytest.approx(plain.metrics["loss"], abs=1e-8)


def test_smoothing_with_class_weights_is_torchs():
    model = build(**sites(30), train={"label_smoothing": 0.2, "class_weights": {"0": 4}}).client.model
    outputs, targets = torch.arange(12.0).view(4, 3).sin(), torch.tensor([0, 1, 2, 0])
    weights = torch.tensor([2.0, 0.5, 0.5])  # 4, 1 and 1 with a mean of 1
    expected = cross_entropy(outputs, targets, weights, reduction="none", label_smoothing=0.2)
    torch.testing.assert_close(model.criterion(outputs, targets), expected)


def test_smoothing_a_text_leaves_the_padding_out():
    data = {"source": [{"line": "abcab"}] * 10, "task": "next-character", "text": "line", "window": 3}
    model = build(data=data, model="lstm", train={"label_smoothing": 0.2}).client.model
    outputs, targets = torch.arange(15.0).view(1, 3, 5).sin(), torch.tensor([[2, 3, -100]])
    expected = cross_entropy(outputs[0, :2], targets[0, :2], label_smoothing=0.2)
    torch.testing.assert_close(model.criterion(outputs, targets), expected[None])


@pytest.mark.slow
def test_the_losses_that_an_audit_reads_are_not_smoothed():
    untrained = {"privacy": {"audit": True}, "train.lr": 0, "rounds": 1}
    plain, smoothed = (run(**untrained, train={"label_smoothing": share}).metrics for share in (0.0, 0.9))
    assert plain["membership_advantage"] == smoothed["membership_advantage"]


def test_the_test_loss_is_not_smoothed():
    finished, test = run(train={"label_smoothing": 0.3}), build().partition.dataset.test
    assert finished.metrics["loss"] == pytest.approx(cross_entropy(finished.model(test.x), test.y).item())


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ({"train.nesterov": True}, "train.nesterov: it needs sgd with momentum"),
        ({"train.clip_norm": 0}, "train.clip_norm: it is 0"),
        ({"train.label_smoothing": 0.1, "data": "diabetes"}, "train.label_smoothing: the loss has no class"),
        ({"train.clip_norm": 1, "strategy": "klevel"}, "train.clip_norm: a round of klevel is one plain step"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(overrides, problem):
    assert problem in refusal(**overrides)
