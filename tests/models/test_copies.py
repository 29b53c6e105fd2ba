"""The copy of a module that a user's own loop is given."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from fedsim.models.modules import Slots, copy_with, named_tensors

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


class Tangled(nn.Module):
    """It reaches its layers and tensors in several ways."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(4, 4), nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)
        self.second.weight, self.again, self.lstm = self.first.weight, self.first, nn.LSTM(4, 4)
        self.listed, self.offset = [self.first.bias, self.norm], nn.Buffer(torch.ones(4))
        self.seen = self.first.seen = []
        self.norm.register_forward_hook(self.shifted)

    def shifted(self, layer, inputs, output):
        self.seen.append(len(output))
        return output + self.offset

    def forward(self, x):
        return self.lstm(self.listed[1](self.again(self.second(x))))[0] + self.listed[0]


MODULES = {
    "tangled": Tangled,
    "pruned": lambda: nn.Sequential(prune.l1_unstructured(nn.Linear(4, 2), "weight", 2)),
    "parametrised": lambda: nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 2))),
    "scripted": lambda: nn.Sequential(torch.jit.script(nn.Linear(4, 2))),
    "traced": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 2), nn.ReLU())),
}


@pytest.mark.parametrize("kind", MODULES)
def test_a_copy_computes_with_the_given_values_and_leaves_them_alone(kind):
    module, other = MODULES[kind](), MODULES[kind]()
    values, before = named_tensors(other), {name: one.clone() for name, one in named_tensors(module).items()}
    copied = copy_with(module, values)
    torch.testing.assert_close(copied(X), other(X))
    after = {name: one.clone() for name, one in values.items()}
    for tensor in named_tensors(copied).values():
        tensor.detach().add_(1)
    torch.testing.assert_close((named_tensors(module), values), (before, after))


def test_what_a_module_shares_within_itself_its_copy_shares_within_itself():
    copied = copy_with(module := Tangled(), named_tensors(module))
    copied(X)
    assert copied.again is copied.first and copied.second.weight is copied.first.weight
    assert (copied.first.seen, module.seen) == ([3], [])


def test_changes_to_a_copy_stay_there():
    copied = copy_with(module := Tangled(), named_tensors(module))
    copied.first.register_forward_pre_hook(lambda *_: 1 / 0)
    copied.first.weight.register_hook(lambda _: 1 / 0)
    copied.requires_grad_(False).eval().second = nn.Identity()
    module(X).sum().backward()
    assert module.norm.training and module.second.weight.grad is not None


@pytest.mark.parametrize("kind", MODULES)
def test_slots_find_the_named_tensors(kind):
    module = MODULES[kind]()
    found, named = ([(n, id(one)) for n, one in each.items()] for each in (Slots(module).found, named_tensors(module)))
    assert found == named
