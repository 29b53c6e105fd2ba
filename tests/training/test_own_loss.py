"""A loss of the user's own that needs more than the outputs must get the real network."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedsim import Task
from fedsim.training.replay import Replay

from support import sites


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(5, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.first(x).tanh())


def caught(model, x):
    try:
        return model(x) * model.head.bias
    except Exception:
        return model(x)


def in_place(model, x):
    return model(x.mul_(2))


def without_gradients(model, x):
    with torch.no_grad():
        fixed = model(x)
    return fixed + model.head.bias


OUTPUTS = {
    "overwritten": (True, lambda model, x: model(x).mul_(2)),
    "with the inputs": (True, lambda model, x: model(x) + x[:, :3]),
    "other inputs": (False, lambda model, x: model(x * 2)),
    "twice": (False, lambda model, x: model(x) * model(x)),
    "a weight": (False, lambda model, x: model(x) + model.head.weight.sum()),
    "its class": (False, lambda model, x: model(x) * (1 + isinstance(model, Net))),
    "caught": (False, caught),
    "in place": (False, in_place),
    "without gradients": (False, without_gradients),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_either_way_it_gives_the_plain_loops_model(agree, name, monkeypatch):
    is_replayed, outputs = OUTPUTS[name]

    class Own(Task):
        def loss(self, model, batch):
            return F.cross_entropy(outputs(model, batch.x), batch.y, reduction="none")

    steps, gradients = [], Replay.gradients
    monkeypatch.setattr(Replay, "gradients", lambda *given: steps.append(1) or gradients(*given))
    sizes = (4, 8) if name == "in place" else (3, 9, 6)
    agree(**sites(*sizes), **{"data.task": Own}, model=Net, train={"batch_size": 4}, rounds=1)
    assert bool(steps) == is_replayed
