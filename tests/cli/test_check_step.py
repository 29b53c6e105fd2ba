"""`fedsim check` takes one training step."""

import numpy as np
import pytest
import torch
from torch import nn

import fedsim
from fedsim.cli.results import check_federation
from fedsim.comparison.running import check_comparison
from fedsim.scenario.document import read_document
from fedsim.strategies import FedAvg

from support import TINY, contents, sites

DP_SGD = {"privacy": {"level": "example", "noise": 1.0, "clip": 1.0}}


def check(**overrides):
    return check_federation(read_document(TINY, sites(6, 8) | overrides))


class InPlace(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)

    def forward(self, x):
        return super().forward(x).sigmoid().mul_(2)


class Unrecorded(InPlace):
    """DP-SGD would replay `InPlace` with nothing done in place."""

    def forward(self, x):
        return super().forward(x.cumsum(1))


class TwoHeads(InPlace):
    def forward(self, x):
        scores = nn.Linear.forward(self, x)
        return (scores, scores) if self.training else scores


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"model": InPlace}, "modified by an inplace operation"),
        ({"model": InPlace, "strategy": "ditto"}, "modified by an inplace operation"),
        ({"model": InPlace, "strategy": "flwr.serverapp.strategy:FedAvg"}, "modified by an inplace operation"),
        ({"model": Unrecorded} | DP_SGD, "modified by an inplace operation"),
        ({"model": TwoHeads}, "returns a tuple, and fedsim cannot tell which part"),
    ],
    ids=["backward", "stages", "flower", "dp-sgd", "training mode"],
)
def test_a_model_that_fails_only_in_training_is_refused(overrides, cause):
    with pytest.raises(fedsim.InputError, match=f"model: a training step failed: .*{cause}"):
        check(**overrides)


def test_every_arm_of_a_comparison_takes_the_step():
    arms = {"sound": {}, "broken": {"model": InPlace}}
    with pytest.raises(fedsim.InputError, match=r"a training step failed.*in the arm 'broken'"):
        check_comparison(read_document(TINY | {"compare": {"arms": arms}}, sites(6, 8)))


def test_the_step_is_the_clients_own():
    class OwnLoss(fedsim.Client):
        def loss(self, weights, batch, instruction, state):
            seen.append((len(batch), instruction["scale"]))
            return super().loss(weights, batch, instruction, state)

    class Scaling(FedAvg):
        def instruct(self, round, client):
            return super().instruct(round, client) | {"scale": 7}

    seen = []
    check(client=OwnLoss, strategy=Scaling, train={"batch_size": 2, "epochs": 3})
    assert seen == [(2, 7)]


def test_under_dp_sgd_the_step_reads_no_training_row():
    class Watching(fedsim.Client):
        def loss(self, weights, batch, instruction, state):
            seen.append(batch.x.tolist())
            return super().loss(weights, batch, instruction, state)

    seen = []
    check(client=Watching, **DP_SGD)
    assert seen and not np.any(seen)


def test_the_step_leaves_the_model_the_generators_and_the_folder_alone():
    def network():
        return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))

    document = read_document(TINY, sites(6, 8) | {"model": network})
    files, position = contents("."), torch.get_rng_state()
    federation = check_federation(document)
    assert federation.initial_weights()["1.num_batches_tracked"] == 0
    assert contents(".") == files and torch.equal(torch.get_rng_state(), position)


def test_one_clients_failure_is_no_reason_to_refuse():
    class Unlucky(fedsim.Client):
        def reply(self, trained, instruction, state):
            if trained.data.client == "0":
                raise OSError("no room")
            return super().reply(trained, instruction, state)

    check(client=Unlucky)
