"""Outside a training step the network is in evaluation mode."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy

import fedsim
from fedsim.strategies import FedAvg

from support import build, run, sites


def normed():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += len(x)
        return super().forward(x)


class Look(FedAvg):
    reads = "sum"

    def aggregate(self, updates):
        with torch.no_grad():
            updates.round.model(updates.round.weights, torch.arange(40.0).view(8, 5))
        return updates.mean()


@pytest.mark.parametrize("model", [normed, Counting])
def test_a_strategy_that_looks_at_the_model_gives_fedavgs(model):
    scenario = sites(6, 8) | {"model": model}
    assert run(**scenario, strategy=Look).model_sha256 == run(**scenario).model_sha256


@pytest.mark.parametrize("vectorize", [True, False])
def test_of_a_clients_hooks_only_the_loss_finds_training_mode(vectorize):
    modes = set()

    class Watching(fedsim.Client):
        def see(self, hook):
            modes.add((hook, self.model.module.training))

        def begin(self, instruction, state):
            self.see("begin")
            return super().begin(instruction, state)

        def loss(self, weights, batch, instruction, state):
            self.see("loss")
            return super().loss(weights, batch, instruction, state)

        def reply(self, trained, instruction, state):
            self.see("reply")
            return super().reply(trained, instruction, state)

    run(**sites(6, 6), client=Watching, runtime={"vectorize": vectorize})
    assert modes == {("begin", False), ("loss", True), ("reply", False)}


def test_a_clients_own_loop_is_in_training_mode_in_every_round():
    class OwnWork(fedsim.Client):
        def work(self, instruction, state, data):
            weights = {name: tensor.clone() for name, tensor in instruction["weights"].items()}
            trained = {name: weights[name] for name in self.model.parameters}
            with fedsim.optimizing(trained, self.train, state, self.train.lr) as optimizer:
                for batch in fedsim.batches(data, self.train):
                    optimizer.zero_grad()
                    self.loss(weights, batch, instruction, state).mean().backward()
                    optimizer.step()
            return fedsim.Reply({"weights": weights}, len(data.train))

    scenario = sites(12, 12) | {"model": normed, "data.test": 0.25, "partition": {"name": "iid", "clients": 2}}
    assert run(**scenario, client=OwnWork).weights["1.num_batches_tracked"] == 3  # one batch in each of 3 rounds


def test_a_client_that_sets_training_mode_itself_does_not_leave_it_on():
    class Careless(fedsim.Client):
        def reply(self, trained, instruction, state):
            self.model.module.train()
            return super().reply(trained, instruction, state)

    scenario = sites(6, 8) | {"model": normed}
    assert run(**scenario, strategy=Look, client=Careless).model_sha256 == run(**scenario).model_sha256


def test_a_network_whose_own_train_method_keeps_it_in_evaluation_mode_still_trains_its_norm():
    class Partly(nn.Sequential):
        def train(self, mode=True):
            super().train(False)
            self[1].train(mode)
            return self

    scenario = sites(6, 8) | {"model": lambda: Partly(*normed())}
    assert run(**scenario, strategy=Look).weights["1.num_batches_tracked"] == 3


def test_moons_references_are_in_evaluation_mode():
    def network():
        return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))

    federation = build(**sites(6, 8), model=network, strategy={"name": "moon", "mu": 1, "temperature": 0.5})
    client, batch = federation.client, federation.partition.data_of("0", 1).train
    torch.manual_seed(0)
    own, shared, previous = network(), network().eval(), network().eval()
    with torch.no_grad():
        cosines = [cosine_similarity(own[:2](batch.x), other[:2](batch.x)) for other in (shared, previous)]
        contrast = cross_entropy(torch.stack(cosines, 1) / 0.5, torch.zeros(6, dtype=torch.int64), reduction="none")
        expected = cross_entropy(own(batch.x), batch.y, reduction="none") + contrast
    instruction = federation.strategy.instruct(federation.round(1, shared.state_dict()), "0")
    client.model.module.train()
    losses = client.loss(own.state_dict(), batch, instruction, {"previous": previous.state_dict()})
    torch.testing.assert_close(losses, expected)
