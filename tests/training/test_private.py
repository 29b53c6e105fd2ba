import copy
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import fedsim
from fedsim import Client, Rows
from fedsim.common.quiet_opacus import opacus
from fedsim.common.randomness import stream
from fedsim.training import dp_sgd
from fedsim.training.row_gradients import RowGradients

from support import build, refusal, run, sites
from tiny_models import texts, tiny_model

DP = {"level": "example", "noise": 0.8, "clip": 0.5, "accountant": "rdp"}
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def opacus_loop(federation, make_optimizer, monkeypatch, size, steps, pull=0.0):
    """Opacus's hooks and optimiser on the module itself. Gives the weights, and the sizes of the batches."""
    module, rows = copy.deepcopy(federation.client.model.module), federation.partition.data_of("0", 1).train
    start = [parameter.detach().clone() for parameter in module.parameters()]
    batches, noises = (stream(0, f"private {purpose}", "0", 1) for purpose in ("batches", "noise"))

    def same_noise(std, reference, **_):
        return std * torch.from_numpy(noises.standard_normal(reference.numel())).view(reference.shape)

    monkeypatch.setattr("opacus.optimizers.optimizer._generate_noise", same_noise)
    hooked, sizes = opacus().GradSampleModule(module.train()), []
    optimizer = opacus().optimizers.DPOptimizer(
        make_optimizer(module.parameters()), noise_multiplier=0.8, max_grad_norm=0.5, expected_batch_size=size
    )

    def add_pull(_):
        for parameter, anchor in zip(module.parameters(), start, strict=True):
            parameter.grad += pull * (parameter.detach() - anchor)

    optimizer.attach_step_hook(add_pull)
    for _ in range(steps):
        drawn = torch.from_numpy(batches.random(len(rows)) < size / len(rows))
        optimizer.zero_grad()
        nn.functional.cross_entropy(hooked(rows.x[drawn]), rows.y[drawn]).backward()
        optimizer.step()
        sizes.append(int(drawn.sum()))
    return dict(module.state_dict()), sizes


def clipping_nesterov(parameters):
    def clip(optimizer, *_):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.05)

    optimizer = torch.optim.SGD(parameters, 0.1, 0.9, nesterov=True)
    optimizer.register_step_pre_hook(clip)
    return optimizer


class Tokens(nn.Module):
    """A wide layer over several vectors of a row, whose gradient's norm has cross terms."""

    def __init__(self):
        super().__init__()
        self.wide, self.norm, self.head = nn.Linear(32, 40), nn.LayerNorm(40), nn.Linear(80, 3)

    def forward(self, x):
        return self.head(self.norm(self.wide(x.view(-1, 2, 32))).relu().flatten(1))


@pytest.mark.parametrize("runtime", [{}, {"runtime.vectorize": False}], ids=["batched", "one at a time"])
@pytest.mark.parametrize(
    ("changes", "make_optimizer", "size"),
    [
        ({"model": "mlp", "train.momentum": 0.9}, lambda p: torch.optim.SGD(p, 0.1, 0.9), 1),
        ({"model": "mlp", "train.micro_batch": 3, "train.optimizer": "adam"}, lambda p: torch.optim.Adam(p, 0.1), 8),
        ({"model": "cnn", "strategy": {"name": "fedprox", "mu": 0.7}}, lambda p: torch.optim.SGD(p, 0.1), 8),
        ({"train.momentum": 0.9, "train.nesterov": True, "train.clip_norm": 0.05}, clipping_nesterov, 8),
        ({"model": Tokens}, lambda p: torch.optim.SGD(p, 0.1), 8),
    ],
    ids=["empty batches", "adam in parts", "convolutions and a penalty", "a clip after the noise", "tokens"],
)
def test_one_client_matches_a_plain_opacus_loop(changes, make_optimizer, size, runtime, monkeypatch):
    scenario = sites(24, shape=(1, 8, 8)) | {"train": {"lr": 0.1, "batch_size": size, "steps": 9}} | changes
    scenario |= {"rounds": 1, "privacy": DP, "runtime.precision": "float64"} | runtime
    pull = 0.7 * ("strategy" in changes)
    expected, sizes = opacus_loop(build(**scenario), make_optimizer, monkeypatch, size, 9, pull)
    assert (0 in sizes) == (size == 1)
    torch.testing.assert_close(run(**scenario).weights, expected, rtol=0, atol=1e-10)


class Branching(nn.Linear):
    """vmap cannot follow a branch on a value."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("seen", torch.zeros(inputs))

    def forward(self, x):
        self.seen += x.sum(dim=0) * self.training
        return super().forward(x if x.sum() < 1e9 else -x)


def test_a_model_that_vmap_refuses_gets_the_same_steps_and_keeps_no_row_in_a_buffer():
    scenario = sites(24) | {"rounds": 1, "privacy": DP, "train.batch_size": 8}
    looped, mapped = run(**scenario, model=Branching).weights, run(**scenario).weights
    torch.testing.assert_close(looped["weight"], mapped["head.weight"])
    assert not looped["seen"].any()


@pytest.mark.parametrize("size", [1e30, np.nan])
def test_one_row_of_any_size_moves_a_step_by_at_most_the_clip(size):
    def step(first_row):
        federation = build(**sites(10), privacy=DP, train={"lr": 1, "batch_size": "full"})
        data = federation.partition.data_of("0", 1)
        data.train.x[0] = first_row
        sealed = dp_sgd.SealedData(data, clip=0.5, noise=0.8, steps=1, source=partial(stream, 0))
        weights = federation.client.work({"weights": federation.initial_weights()}, {}, sealed).parts["weights"]
        return torch.cat([tensor.flatten() for tensor in weights.values()])

    # Changing a row is removing one and adding another, and the step is the sum over 10.
    assert 0 < (step(size) - step(0.0)).norm() <= 2 * 0.5 / 10


def test_the_quick_noise_is_normal_and_independent():
    sources = [stream(0, "noise", name) for name in "ab"]
    noise = dp_sgd.gaussian_noise(sources, [0.5, 3.0], 400_001, torch.float32).double().numpy()
    assert noise.shape == (2, 400_001)
    for row, spread in zip(noise, (0.5, 3.0), strict=True):
        assert stats.kstest(row / spread, "norm").pvalue > 0.01
        assert np.count_nonzero(abs(row) > 3.5 * spread) == pytest.approx(186, abs=45)  # 400,001 x 2 x 0.000233
    pairs = np.stack([noise[0, :200_000], noise[0, 200_001:], noise[1, :200_000]])  # the first two share their radii
    assert abs(np.corrcoef(np.concatenate([pairs, pairs**2])) - np.eye(6)).max() < 0.01


def test_the_quick_noise_has_its_tails():
    class Least:
        """The smallest word, and a small fraction."""

        bit_generator = property(lambda self: self)
        random_raw = staticmethod(lambda count: np.zeros(count, np.uint64))
        uniform = staticmethod(lambda low, high: low)

    # sqrt(-2 log(2^-60 / 2^31)). Without the fraction it could not pass 6.6.
    assert dp_sgd.gaussian_noise([Least()], [1.0], 2, torch.float32).abs().max() == pytest.approx(11.23, abs=0.01)


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_a_row_that_is_not_finite_leaves_the_batched_clients_finite(model, monkeypatch, caplog):
    def spoil(self, indices, memory=None):
        rows = take(self, indices, memory)
        if np.ndim(indices) == 3:
            rows.x[:, 0, 0] = torch.nan
            spoilt.append(indices)
        return rows

    take, spoilt = Rows.take, []
    monkeypatch.setattr(Rows, "take", spoil)
    finished = run(**sites(10, 12, shape=(1, 8, 8)), model=model, privacy=DP, rounds=1)
    assert spoilt and not caplog.messages
    assert all(tensor.isfinite().all() for tensor in finished.weights.values())


@pytest.mark.parametrize("strategy", ["fedavg", "fedavg-lora"])
def test_lora_trains_through_empty_batches(strategy, monkeypatch):
    sizes, add = [], RowGradients.add_clipped
    monkeypatch.setattr(RowGradients, "add_clipped", lambda *given: sizes.append(len(given[1])) or add(*given))
    texts().head(24).to_csv("texts.csv", index=False)
    scenario = {"data": {"source": "texts.csv", "text": ["text"], "drop": ["site", "second"]}, "partition.clients": 1}
    scenario |= {"model": {"name": "pretrained", "path": tiny_model("llama")}, "strategy": strategy, "rounds": 1}
    # Without noise, only the rows' gradients can move B from zero.
    finished = run(**scenario, train={"batch_size": 1, "steps": 8}, privacy=DP | {"noise": 0})
    assert 0 in sizes
    assert all(tensor.any() for name, tensor in finished.weights.items() if "lora_B" in name)


def test_batch_norm_is_refused_with_the_fix():
    def network(inputs, outputs):
        return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(inputs), nn.Linear(inputs, outputs))

    for level in ("example", "client"):
        message = refusal(model=network, privacy=DP | {"level": level})
        assert "cannot take the BatchNorm1d in '1'" in message
        assert "Use GroupNorm instead: set model.norm: group" in message


class Peeking(Client):
    def reply(self, trained, instruction, state):
        return {"weights": {name: tensor + trained.data.train.x.mean() for name, tensor in trained.weights.items()}}


class Twice(Client):
    allows_dp_sgd = True

    def work(self, instruction, state, data):
        super().work(instruction, state, data)
        return super().work(instruction, state, data)


@pytest.mark.parametrize(("client", "reason"), [(Peeking, "only DP-SGD may read the rows"), (Twice, "more steps")])
def test_a_client_cannot_get_round_dp_sgd(client, reason):
    with pytest.raises(fedsim.RunError, match=reason):
        run(**sites(10), client=client, privacy=DP)
