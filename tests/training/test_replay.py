"""Modules with a `forward` of their own: what is recorded gives the plain loop's model, and the rest is left alone."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedsim import RunError
from fedsim.core.low_rank import LowRank
from fedsim.models.recording import record
from fedsim.training.dropout import Dropout

from support import build, run, sites

RAGGED = (1, 3, 11, 6)


class Tutorial(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.pool = nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(3, 4, 3), nn.MaxPool2d(2)
        self.fc1, self.fc2 = nn.Linear(16, 7), nn.Linear(7, 3)

    def forward(self, x):
        x = F.relu(self.conv2(self.pool(F.relu(self.conv1(x / 2 - 0.1)))), inplace=True)
        return F.log_softmax(self.fc2(self.fc1(x.view(x.size(0), -1)).relu_()), dim=1)


class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.gate = nn.Conv2d(2, 2, 3, padding="same"), nn.GroupNorm(1, 2), nn.Linear(2, 2)
        self.head, self.unused = nn.Linear(36, 3), nn.Linear(2, 2)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        y = y.relu()
        pooled = F.max_pool2d(y, 2)  # the ReLU has a second reader, so it must stay where it is
        y = y * (1 - self.gate(y.mean(dim=(2, 3))).sigmoid())[:, :, None, None]
        return self.head(torch.cat([pooled.flatten(1), F.adaptive_avg_pool2d(y, (1, 2)).flatten(1)], dim=1))


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.wide, self.norm = nn.Conv1d(2, 4, 3, stride=3), nn.Linear(21, 9), nn.LayerNorm(9)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        tokens = self.norm(F.gelu(self.wide(self.conv(x.flatten(2)))))
        return self.head(tokens.transpose(1, 2)[:, -1])


@pytest.mark.parametrize("train", [{"lr": 0.05}, {"optimizer": "adam", "lr": 0.01}], ids=["sgd", "adam"])
@pytest.mark.parametrize("model", [Tutorial, Skips, Sequences])
def test_a_users_module_is_replayed(agree, model, train):
    scenario = sites(*RAGGED, shape=(2, 8, 8)) | {"model": model, "train": {"batch_size": 4} | train, "rounds": 2}
    assert build(**scenario).client.model.operations
    agree(**scenario)


def test_a_users_module_takes_the_low_rank_form(agree, monkeypatch):
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.head = nn.Linear(64, 90), nn.Linear(180, 3)

        def forward(self, x):
            return self.head(self.first(x.view(-1, 2, 64)).tanh().flatten(1))

    shapes, change = [], LowRank.change
    monkeypatch.setattr(LowRank, "change", lambda self: shapes.append(self.start.shape) or change(self))
    agree(**sites(*RAGGED, shape=(2, 8, 8)), model=Wide, train={"batch_size": 4}, rounds=1)
    assert shapes == [(90, 64)]


def test_dropout_is_replayed_with_new_draws_that_repeat():
    def network(share):
        return lambda: nn.Sequential(nn.Linear(5, 9), nn.Dropout(share, inplace=True), nn.Linear(9, 3))

    scenario = sites(*RAGGED) | {"rounds": 1}
    assert [one.name for one in build(**scenario, model=network(0.5)).client.model.operations][1] == "dropout"
    first, again, without = (run(**scenario, model=network(share)).model_sha256 for share in (0.5, 0.5, 0.0))
    assert first == again != without


def test_a_mask_drops_its_share_and_keeps_the_mean():
    like = torch.empty(40, 10, 25, 20).contiguous(memory_format=torch.channels_last)
    mask = Dropout(np.random.default_rng(0)).mask(like, 0.25)
    assert mask.stride() == like.stride()
    assert mask.unique().tolist() == pytest.approx([0, 4 / 3])
    assert mask.mean().item() == pytest.approx(1, abs=0.004)
    assert not Dropout(np.random.default_rng(0)).mask(like, 1.0).any()


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm = nn.Conv2d(2, 4, 3), nn.GRU(36, 8, 2, batch_first=True, dropout=0.0)
        self.layer, self.head = nn.TransformerEncoderLayer(8, 2, 9, 0.3, batch_first=True), nn.Linear(32, 3)
        self.layer.self_attn.dropout = 0.0  # it is inside a kernel of torch's, where no stand-in reaches

    def forward(self, x):
        x = F.dropout2d(self.conv(x), 0.4, self.training)
        return self.head(self.layer(self.lstm(x.flatten(2))[0]).flatten(1))


def dropping_chain():
    layers = nn.Linear(128, 9), nn.Dropout(0.2), nn.ReLU(), nn.Linear(9, 9), nn.ReLU(), nn.Dropout(0.5)
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(9, 3))


@pytest.mark.parametrize("model", [Dropping, dropping_chain])
def test_with_one_mask_for_both_dropout_is_the_plain_loops(agree, model, monkeypatch):
    """Here a mask only scales, by a factor that tells the layers apart."""
    for name in ("dropout", "feature_dropout"):
        monkeypatch.setattr(torch._VF, name, lambda x, p, train: x * (1 + p * train), raising=False)
    monkeypatch.setattr(Dropout, "mask", lambda self, like, share: torch.full_like(like, 1 + share))
    agree(**sites(*RAGGED, shape=(2, 8, 8)), model=model, train={"batch_size": 4, "lr": 0.02}, is_replayed=True)


def test_dropout_inside_attention_and_between_recurrent_layers_is_drawn(monkeypatch):
    def network():
        module = Dropping()
        module.lstm.dropout, module.layer.self_attn.dropout = 0.15, 0.35
        return module

    shares, mask = [], Dropout.mask
    monkeypatch.setattr(Dropout, "mask", lambda self, like, share: shares.append(share) or mask(self, like, share))
    run(**sites(3, 4, shape=(2, 8, 8)), model=network, rounds=1)
    assert shares == [0.4, 0.15, 0.35, 0.3, 0.3, 0.3]


def test_workers_do_not_change_what_dropout_gives(caplog):
    scenario = sites(*RAGGED, shape=(2, 8, 8)) | {"model": dropping_chain, "runtime.chunk": 2}
    assert len({run(**scenario, **{"runtime.workers": count}).model_sha256 for count in (1, 2)}) == 1
    assert not caplog.messages


class Reading(nn.Module):
    """As a tutorial has it, with a first state of its own."""

    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(9, 4, padding_idx=0), nn.LSTM(4, 5, batch_first=True)
        self.attention, self.head = nn.MultiheadAttention(5, 1, batch_first=True), nn.Linear(11, 3)

    def forward(self, x):
        zeros = torch.zeros(1, x.size(0), 5, dtype=self.head.weight.dtype)
        states = self.lstm(self.embedding(x), (zeros, zeros))[0]
        mixed, weights = self.attention(states, states, states)
        return self.head(torch.cat([mixed[:, -1], weights[:, 0]], dim=1))


def test_tokens_through_an_embedding(agree):
    draws = torch.Generator().manual_seed(0)
    tokens, labels = torch.randint(9, (30, 6), generator=draws), torch.arange(30) % 3
    data = {"source": torch.utils.data.TensorDataset(tokens, labels)}
    agree(data=data, model=Reading, train={"batch_size": 4, "momentum": 0.9}, is_replayed=True)


def test_a_token_past_the_table_does_not_read_the_next_clients():
    tokens = torch.ones(30, 6, dtype=torch.int64).index_fill(0, torch.arange(5, 30, 2), 9)
    with pytest.raises(RunError, match="index out of range"):
        run(data={"source": torch.utils.data.TensorDataset(tokens, torch.arange(30) % 3)}, model=Reading)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view(x.shape)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def through_a_view(self, x):
    x.view(len(x), -1).relu_()
    return x


def counting(self, x):
    self.calls += 1
    return x


def swallowing(self, x):
    try:
        return x.cumsum(1)
    except Exception:
        return x


def without_gradients(self, x):
    with torch.no_grad():
        return x * 2


UNREPEATABLE = {
    "centred": lambda self, x: x - x.mean(dim=0),
    "softmax over rows": lambda self, x: x.softmax(dim=0),
    "first rows": lambda self, x: x[:4] * 2,
    "divided by the batch": lambda self, x: x / len(x),
    "large batches differ": lambda self, x: x.relu() if len(x) > 3 else x,
    "branch on values": lambda self, x: x.relu() if x.sum() > 0 else x,
    "python's generator": lambda self, x: x.relu() if random.random() < 0.999 else x,
    "noise": lambda self, x: x + torch.randn_like(x),
    "constant": lambda self, x: x * torch.ones(3),
    "detached": lambda self, x: x + x.detach(),
    "own backward": lambda self, x: Reversed.apply(x),
    "rows as channels": lambda self, x: F.avg_pool1d(x, 1),
    "in place through a view": through_a_view,
    "attribute": counting,
    "caught": swallowing,
    "rows as time": lambda self, x: F.layer_norm(x.T, (len(x),)).T,
    "rows mixed by a reshape": lambda self, x: x.reshape(3, -1).transpose(0, 1),
    "statistics of the batch alone": lambda self, x: F.batch_norm(x, None, None, training=True),
    "a parameter twice": lambda self, x: x + self.first.bias,
    "no_grad": without_gradients,
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_what_a_replay_would_get_wrong_is_not_recorded(name):
    class Network(nn.Module):
        def __init__(self, middle):
            super().__init__()
            self.first, self.head, self.calls, self.middle = nn.Linear(5, 3), nn.Linear(3, 3), 0, middle

        def forward(self, x):
            return self.head(self.middle(self, self.first(x)))

    plain, odd = Network(lambda self, x: x.relu()), Network(UNREPEATABLE[name])
    trained = dict(plain.named_parameters())
    assert [one.name for one in record(plain, trained, torch.ones(5), 4)] == ["linear", "relu", "linear"]
    assert not record(odd, trained, torch.ones(5), 4)
    assert odd.calls == 0
