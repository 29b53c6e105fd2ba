"""Federations whose every step can be worked out by hand."""

from pkgutil import resolve_name

import numpy as np
import torch
from torch import nn

from fedsim import Client
from fedsim.clients import REGISTRY as CLIENTS
from fedsim.strategies import REGISTRY as STRATEGIES

from support import run


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.w


class Sum(nn.Module):
    """It predicts the sum of its layers' weights."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x.new_zeros(len(x), 2))


def scalar():
    return Sum(Shift())


def pair():
    return Sum(Shift(), Shift())


def client_of(strategy):
    name = strategy["name"] if isinstance(strategy, dict) else strategy
    target = resolve_name(STRATEGIES[name].target) if isinstance(name, str) else name
    return resolve_name(CLIENTS[target.client].target)


def quadratic(base=Client):
    """A row (a, b) has the loss a (prediction - b)^2 / 2. The figure `value` is the prediction."""

    class Quadratic(base):
        def loss(self, weights, batch, instruction, state):
            return batch.x[:, 0] / 2 * (self.predict(weights, batch.x)[:, 0] - batch.x[:, 1]) ** 2

        def score(self, weights, rows):
            return {"value": self.predict(weights, torch.zeros(1, 2, dtype=torch.float64))[0, 0].item()}

    return Quadratic


def solve(strategy="fedavg", optima=(4, 8), rows=(1, 3), curvatures=None, **overrides):
    """Two rounds of one step at rate 0.5, in which a client closes half of its gap. The optima's mean is 7."""
    owners = np.repeat(np.arange(len(rows)), rows)
    x = np.column_stack([curvatures or [1.0] * len(rows), optima])[owners]
    np.savez("quadratics.npz", x=x, y=np.arange(len(x)) % 2)
    scenario = {
        "rounds": 2,
        "data": {"source": "quadratics.npz", "test": 0},
        "partition": lambda labels: owners,
        "model": scalar,
        "train": {"lr": 0.5, "batch_size": "full"},
        "strategy": strategy,
        "client": quadratic(client_of(strategy)),
        "evaluate": {"every": 0},
        "runtime": {"precision": "float64"},
    }
    return run(**scenario | overrides)
