"""Every fast path against sequential training in float64, over random networks and recipes."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedsim import Client, Task
from fedsim.training import recurrence

from support import sites

SHAPE = (2, 6, 6)
ACTIVATIONS = st.sampled_from([nn.ReLU, nn.Tanh, nn.GELU, nn.Identity])


class Skip(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + x


class Recurrent(nn.Module):
    def __init__(self, kind, ending, batch_first, **options):
        super().__init__()
        self.layer, self.ending = kind(12, 5, batch_first=batch_first, **options), ending

    def forward(self, x):
        x = x.reshape(len(x), 6, 12)
        outputs, state = self.layer(x if self.layer.batch_first else x.transpose(0, 1))
        if self.ending == "state":
            return state[1][-1] + state[0][0] if isinstance(state, tuple) else state[-1]
        outputs = outputs if self.layer.batch_first else outputs.permute(1, 0, 2)
        return outputs[:, -1] if self.ending == "last" else outputs.mean(1)


class Encoder(nn.Module):
    def __init__(self, heads, **options):
        super().__init__()
        self.embed, self.place = nn.Linear(12, 8), nn.Parameter(torch.randn(6, 8))
        self.layer = nn.TransformerEncoderLayer(8, heads, 9, dropout=0.0, **options)

    def forward(self, x):
        x = self.place + self.embed(x.reshape(len(x), 6, 12))
        return self.layer(x).mean(1) if self.layer.self_attn.batch_first else self.layer(x.transpose(0, 1))[-1]


@st.composite
def convolutions(draw, norms):
    kernel, has_bias, norm, activation = (
        draw(st.sampled_from([1, 3])),
        draw(st.booleans()),
        draw(norms),
        draw(ACTIVATIONS),
    )
    pool, has_skip = draw(st.sampled_from([nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d])), draw(st.booleans())

    def make():
        # A bias before a norm has a gradient of rounding errors alone, which Adam would magnify.
        first = nn.Conv2d(2, 4, kernel, bias=has_bias and norm is nn.Identity), norm(4), activation(), pool(2)
        return nn.Sequential(*first, *[Skip(nn.Conv2d(4, 4, 3, 1, 1, bias=False), norm(4))] * has_skip, nn.Flatten())

    return make


def with_options(kind, /, **options):
    return st.fixed_dictionaries(options).map(lambda chosen: lambda: kind(**chosen))


def group_norm(channels):
    return nn.GroupNorm(2, channels)


def plain_batch_norm(channels):
    return nn.BatchNorm2d(channels, momentum=0.3, affine=False)


@st.composite
def networks(draw, has_statistics=True):
    of_images = [nn.Identity, group_norm] + [nn.BatchNorm2d, plain_batch_norm] * has_statistics
    recurrent = with_options(
        Recurrent,
        kind=st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]),
        ending=st.sampled_from(["last", "mean", "state"]),
        num_layers=st.integers(1, 2),
        **dict.fromkeys(["batch_first", "bidirectional", "bias"], st.booleans()),
    )
    attention = with_options(
        Encoder, heads=st.sampled_from([1, 4]), batch_first=st.booleans(), norm_first=st.booleans()
    )
    body = draw(st.one_of(st.just(nn.Flatten), convolutions(st.sampled_from(of_images)), recurrent, attention))
    of_vectors = st.sampled_from([None, None, nn.LayerNorm] + [nn.BatchNorm1d] * has_statistics)
    hidden = draw(st.lists(st.tuples(st.sampled_from([7, 90]), of_vectors, ACTIVATIONS), max_size=2))

    def network():
        layers = [body()]
        width = layers[0].eval()(torch.zeros(2, *SHAPE)).shape[1]
        for size, norm, activation in hidden:
            layers += [nn.Linear(width, size, bias=not norm), *([norm(size)] if norm else []), activation()]
            width = size
        module = nn.Sequential(*layers, nn.Linear(width, 3))
        for tensor in module.parameters():  # from zero, weight decay would be such a pull as `scenario_of` avoids
            tensor.data += 0.05 * torch.randn_like(tensor)
        return module

    return network


class Contrast(Task):
    """It mixes the rows of a batch, and gives one number."""

    def loss(self, model, batch):
        x, y = batch
        scores = model(x)
        return F.cross_entropy(scores, y) + 0.1 * scores.mean(0).square().sum()


class Focal(Client):
    def loss(self, weights, batch, instruction, state):
        losses = F.cross_entropy(self.predict(weights, batch.x), batch.y, reduction="none")
        return (1 - torch.exp(-losses)) * losses


RULES = st.sampled_from(
    [
        {},
        {"momentum": 0.9},
        {"momentum": 0.5, "nesterov": True},
        {"optimizer": "adam", "lr": 0.002},
        {"optimizer": "adamw", "lr": 0.002},
    ]
)
RECIPES = st.builds(
    lambda rule, **rest: {"lr": 0.02} | rule | rest,
    RULES,
    weight_decay=st.sampled_from([0.0, 0.1]),
    clip_norm=st.sampled_from([None, None, 0.3]),
    batch_size=st.sampled_from([3, 4, "full"]),
    epochs=st.integers(1, 2),
)
STRATEGIES = st.sampled_from(["fedavg", "fedavg", {"name": "fedprox", "mu": 0.5}, "scaffold", "feddyn", "ditto"])
LOSSES = st.sampled_from([{}, {}, {"data.task": Contrast}, {"client": Focal}])
SIZES = st.lists(st.integers(1, 13), min_size=2, max_size=4).filter(lambda sizes: sum(sizes) > 3)
DP = {"level": "example", "noise": 0.3, "clip": 0.5, "accountant": "rdp"}


def scenario_of(network, train, strategy, loss, sizes):
    """Some tensors, such as attention's key bias, have a gradient of rounding errors alone. Under a pull, Adam makes
    those 100,000 times larger at each step, so test_quadratic.py has that pair on a network without any."""
    is_plain = "client" in loss or "optimizer" in train
    scenario = sites(*sizes, shape=SHAPE) | {"model": network, "train": train, "rounds": 2} | loss
    return scenario | {"strategy": "fedavg" if is_plain else strategy}


@pytest.mark.parametrize("examples", [20, pytest.param(600, marks=pytest.mark.slow)])
def test_any_network_under_any_recipe(agree, examples):
    @settings(max_examples=examples)
    @given(networks(), RECIPES, STRATEGIES, LOSSES, SIZES)
    def check(network, train, strategy, loss, sizes):
        agree(**scenario_of(network, train, strategy, loss, sizes), is_replayed=True, tolerance=1e-8)

    check()


@pytest.mark.slow
def test_any_network_with_each_lstm_in_torchs_own_kernel(agree, monkeypatch):
    """A run takes that path only for large layers in float32."""
    monkeypatch.setattr(recurrence, "_suits_onednn", lambda *given: True)
    test_any_network_under_any_recipe(agree, examples=150)


@pytest.mark.parametrize("examples", [6, pytest.param(150, marks=pytest.mark.slow)])
def test_any_network_under_dp_sgd(agree, examples):
    @settings(max_examples=examples)
    @given(networks(has_statistics=False), RECIPES, st.sampled_from(["fedavg", {"name": "fedprox", "mu": 0.5}]), SIZES)
    def check(network, train, strategy, sizes):
        agree(**scenario_of(network, train, strategy, {}, sizes), privacy=DP, is_replayed=True, tolerance=1e-8)

    check()
