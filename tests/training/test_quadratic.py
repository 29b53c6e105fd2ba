"""Penalties that are read as algebra, against autograd."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedsim import Client
from fedsim.training.quadratic import quadratic_penalties

from support import run, sites

W, A, B = torch.randn(3, 2, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
QUADRATIC = {
    "square": lambda w: 0.3 / 2 * (w - A).square().sum(),
    "power": lambda w: sum([((A - w) ** 2).sum()]) * np.float64(0.3),
    "norm": lambda w: torch.norm(w - A, p=2) ** 2 / 4,
    "method norm": lambda w: (w - A).norm(2).pow(2),
    "mean": lambda w: torch.mean(torch.square(3 * (w - A) + B)),
    "decay": lambda w: 1 + torch.sum(w * w),
    "slope": lambda w: torch.stack([((A - B) * w).sum()]).sum(),
    "both": lambda w: torch.tensor(0.5) * (w - A + B).pow(2).sum() - (w * B).sum(),
    "negated": lambda w: ((-w + A) * B).mean(),
    "from zero": lambda w: torch.tensor(0.0) + (w + A).square().sum(),
}
OTHER = {
    "l1": lambda w: w.abs().sum(),
    "plain norm": lambda w: (w - A).norm(),
    "l1 norm": lambda w: torch.norm(w, p=1) ** 2,
    "by column": lambda w: torch.norm(w, dim=0).square().sum(),
    "weighted": lambda w: (B * (w - A) ** 2).sum(),
    "weighted inside": lambda w: (B * w).square().sum(),
    "broadcast": lambda w: (w - A[0]).square().sum(),
    "cube": lambda w: (w**3).sum(),
    "branch": lambda w: w.square().sum() if w.square().sum() > 1 else 0 * w.sum(),
    "detached": lambda w: (w - w.detach()).square().sum(),
    "square of a sum": lambda w: (w * A).sum() ** 2,
    "product of two": lambda w: ((w - A) * (w - B)).sum(),
    "two anchors": lambda w: (w - A).square().sum() + (w - B).square().sum(),
    "scaled sum": lambda w: torch.add(A, w, alpha=2).square().sum(),
    "random": lambda w: (torch.randn(w.shape, dtype=w.dtype) * w).sum(),
}


def read(penalty):
    client = SimpleNamespace(penalty=lambda weights, instruction, state: penalty(weights["w"]))
    return quadratic_penalties(client, [SimpleNamespace(start={"w": W}, instruction={}, state={})])


@pytest.mark.parametrize("name", QUADRATIC)
def test_its_gradient_is_autograds(name):
    part, leaf = read(QUADRATIC[name])[0]["w"], W.clone().requires_grad_()
    found = part.pull * (W - (0 if part.anchor is None else part.anchor)) + (0 if part.slope is None else part.slope)
    torch.testing.assert_close(found, torch.autograd.grad(QUADRATIC[name](leaf), leaf)[0])


@pytest.mark.parametrize("name", OTHER)
def test_any_other_is_left_to_autograd(name):
    assert read(OTHER[name]) is None


class Uneven(Client):
    """The pull differs between the clients, once they have trained a different number of times."""

    def penalty(self, weights, instruction, state):
        return 0.1 * state["visits"] * (weights["head.weight"] - instruction["weights"]["head.weight"]).square().sum()

    def begin(self, instruction, state):
        state["visits"] = state.get("visits", 0) + 1
        return instruction["weights"]


class Decayed(Client):
    def penalty(self, weights, instruction, state):
        return 0.2 * sum(tensor.square().sum() for tensor in weights.values())


class Sparse(Client):
    def penalty(self, weights, instruction, state):
        return 0.01 * weights["head.weight"].abs().sum()


class Sharing(Client):
    """Its penalty reads what its loss has left."""

    scores = None

    def loss(self, weights, batch, instruction, state):
        self.scores = self.predict(weights, batch.x)
        return self.model.criterion(self.scores, batch.y)

    def penalty(self, weights, instruction, state):
        return None if self.scores is None else self.scores.square().mean()


@pytest.mark.parametrize("sizes", [(4, 8), (8, 8)], ids=["padded", "equal"])
def test_a_penalty_that_depends_on_the_pass_is_not_lost(sizes):
    scenario = sites(*sizes) | {"client": Sharing, "rounds": 1}
    assert run(**scenario).model_sha256 == run(**scenario, runtime={"vectorize": False}).model_sha256


@pytest.mark.parametrize("train", [{}, {"momentum": 0.9}, {"clip_norm": 0.2}, {"optimizer": "adamw"}], ids=str)
@pytest.mark.parametrize("client", [Uneven, Decayed, Sparse])
def test_a_users_penalty_gives_the_plain_loops_model(agree, client, train):
    scenario = sites(1, 3, 11, 6, shape=(128,)) | {"model": {"name": "mlp", "hidden": [90]}, "clients_per_round": 3}
    agree(**scenario, client=client, train={"batch_size": 4} | train, is_replayed=client is Decayed)
