"""Modules that plain torch trains give the same weights here, whatever their layers and buffers."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import fedsim

from plain_torch import assert_equals_plain, fedavg, run_sites, seeded

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
SIZES = (6, 10)
X, Y = torch.randn(16, 4, generator=torch.Generator().manual_seed(0)), torch.arange(16) % 3
BATCHES = list(zip(X.split(SIZES), Y.split(SIZES), strict=True))


def behind(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(4, 3))


class Own(nn.Module):
    """A linear layer, with `prepare(self)` and `compute(self, x)` for the rest."""

    def __init__(self, prepare, compute=lambda self, x: self.layer(x)):
        super().__init__()
        self.layer, self.compute = nn.Linear(4, 4), compute
        prepare(self)

    def forward(self, x):
        return self.compute(self, x)


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"version": 2}

    def set_extra_state(self, state):
        pass


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return behind(first, second)


def replace_buffer(self, x):
    if self.training:
        self.mean = 0.5 * self.mean + 0.5 * x.mean(dim=0)
    return self.layer(x - self.mean)


def script():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.Linear(4, 4))


MODULES = {
    "weight norm": lambda: behind(parametrizations.weight_norm(nn.Linear(4, 4))),
    "the older weight norm": lambda: behind(nn.utils.weight_norm(nn.Linear(4, 4))),
    "spectral norm": lambda: behind(parametrizations.spectral_norm(nn.Linear(4, 4))),
    "the older spectral norm": lambda: behind(nn.utils.spectral_norm(nn.Linear(4, 4))),
    "orthogonal": lambda: behind(parametrizations.orthogonal(nn.Linear(4, 4))),
    "pruned": lambda: behind(prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)),
    "tied": tied,
    "frozen": lambda: behind(nn.Linear(4, 4).requires_grad_(False)),
    "cumulative BatchNorm": lambda: behind(nn.BatchNorm1d(4, momentum=None)),
    "extra state": lambda: behind(WithExtraState(4, 4)),
    "TorchScript inside": lambda: behind(script()),
    "TorchScript": lambda: torch.jit.script(behind(nn.Linear(4, 4))),
    "unused": lambda: behind(Own(lambda self: setattr(self, "spare", nn.Linear(2, 2)))),
    "a mask of booleans": lambda: behind(
        Own(lambda self: self.register_buffer("keep", torch.arange(4) > 0), lambda self, x: self.layer(x) * self.keep)
    ),
    "a replaced buffer": lambda: behind(Own(lambda self: self.register_buffer("mean", torch.zeros(4)), replace_buffer)),
    "recomputed": lambda: behind(
        Own(id, lambda self, x: checkpoint(lambda x: self.layer(self.layer(x).tanh()), x, use_reentrant=False))
    ),
    "a hook on a gradient": lambda: behind(Own(lambda self: self.layer.weight.register_hook(torch.triu))),
    "parameters in a list": lambda: behind(
        Own(lambda self: setattr(self, "listed", [self.layer.weight]), lambda self, x: x @ self.listed[0])
    ),
    "complex": lambda: behind(
        Own(
            lambda self: setattr(self, "filter", nn.Parameter(torch.randn(3, dtype=torch.cfloat))),
            lambda self, x: torch.fft.irfft(torch.fft.rfft(self.layer(x)) * self.filter),
        )
    ),
    "sparse gradients": lambda: behind(
        Own(
            lambda self: setattr(self, "table", nn.Embedding(2, 4, sparse=True)),
            lambda self, x: self.layer(x) + self.table((x[:, 0] > 0).long()),
        )
    ),
    "renormalised rows": lambda: behind(
        Own(
            lambda self: setattr(self, "table", nn.Embedding(2, 4, max_norm=0.5)),
            lambda self, x: self.layer(x) + self.table((x[:, 0] > 0).long()),
        )
    ),
    "a branch on the data": lambda: behind(Own(id, lambda self, x: self.layer(x) if x.sum() > 0 else -self.layer(x))),
    "attention": lambda: behind(
        nn.Unflatten(1, (2, 2)), nn.TransformerEncoderLayer(2, 1, 4, dropout=0, batch_first=True), nn.Flatten()
    ),
}


def loss(module, batch):
    return F.cross_entropy(module(batch[0]), batch[1])


@pytest.mark.parametrize("name", MODULES)
def test_a_module_trains_as_in_plain_torch(name):
    network = seeded(MODULES[name])
    finished = run_sites(BATCHES, network, {"test": (X, Y)})
    assert_equals_plain(finished, expected := fedavg(network, BATCHES, SIZES, loss))
    (plain := network()).load_state_dict(expected, strict=False)
    assert finished.metrics["loss"] == pytest.approx(loss(plain.eval(), (X, Y)).item(), abs=1e-5)


def test_a_built_module_with_a_computed_weight_is_copied():
    network = seeded(MODULES["pruned"])
    assert_equals_plain(run_sites(BATCHES, network()), fedavg(network, BATCHES, SIZES, loss))


def test_data_parallel_is_unwrapped():
    network = seeded(lambda: behind(nn.Linear(4, 4)))
    assert_equals_plain(run_sites(BATCHES, lambda: nn.DataParallel(network())), fedavg(network, BATCHES, SIZES, loss))


def test_a_parametrised_layer_counts_as_one_layer():
    network = seeded(lambda: nn.Sequential(nn.Linear(4, 4), parametrizations.weight_norm(nn.Linear(4, 3))))
    finished = run_sites(BATCHES, network, strategy="fedper")
    moved = {name for name, tensor in finished.weights.items() if not torch.equal(tensor, network().state_dict()[name])}
    assert moved == {"0.weight", "0.bias"}


@pytest.mark.parametrize("name", ["recomputed", "parameters in a list"])
def test_gradients_at_other_weights_are_those_of_the_whole_module_there(name):
    class FromHalfway(fedsim.Client):
        def adjust_gradients(self, gradients, weights, batch, instruction, state):
            return fedsim.gradients_at(self, {key: each / 2 for key, each in weights.items()}, batch, {}, {})

    def loss_halfway(module, batch):
        halved = network()
        halved.load_state_dict({key: each / 2 for key, each in module.state_dict().items()})
        gradients = torch.autograd.grad(loss(halved, batch), list(halved.parameters()), materialize_grads=True)
        return sum((each * gradient).sum() for each, gradient in zip(module.parameters(), gradients, strict=True))

    network = seeded(MODULES[name])
    assert_equals_plain(run_sites(BATCHES, network, client=FromHalfway), fedavg(network, BATCHES, SIZES, loss_halfway))
