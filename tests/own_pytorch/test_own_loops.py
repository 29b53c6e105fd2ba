"""The user's own loop, and a Flower ClientApp, as the client of a strategy."""

import copy

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import fedsim

from plain_torch import EPOCHS, FULL_BATCHES, LR, Listed, assert_equals_plain, fedavg, run_sites, seeded
from support import refusal_of, run_of, write

SIZES = (6, 14)
X, Y = torch.randn(20, 4, generator=torch.Generator().manual_seed(0)), torch.arange(20) % 3
BATCHES = list(zip(X.split(SIZES), Y.split(SIZES), strict=True))


def network():
    return seeded(lambda: nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)))()


def loss(module, batch):
    return F.cross_entropy(module(batch[0]), batch[1])


def train(module, batches, epochs, lr, step=torch.optim.SGD):
    optimizer = step(module.parameters(), lr=lr)
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            (last := loss(module, batch)).backward()
            optimizer.step()
    return last


class Mine(fedsim.ModuleClient):
    def fit(self, module, loader, lr):
        return train(module, loader, self.train.epochs, lr)


class Fixed(fedsim.ModuleClient):
    def fit(self, module, loader):
        train(module, loader, 1, 0.1)


ARRAYS = {"data": {"source": (X, Y)}, "partition": {"clients": 2}, "model": network, "rounds": 2}
WHOLE = {"data.test": 0, "data.validation": 0, "train.batch_size": "full"}


@pytest.mark.parametrize("sites", [BATCHES, [Listed(list(zip(*batch, strict=True))) for batch in BATCHES]])
def test_an_own_loop_gives_the_plain_loops_weights(sites):
    assert_equals_plain(run_sites(sites, network, client=Mine), fedavg(network, BATCHES, SIZES, loss))


def test_a_copy_of_the_loaders_dataset_holds_only_the_clients_rows():
    class Copying(fedsim.ModuleClient):
        def fit(self, module, loader):
            copied = copy.deepcopy(loader.dataset)
            torch.testing.assert_close(list(copied), list(loader.dataset))
            seen.add((len(copied), len(copied._pool)))

    seen = set()
    run_sites(BATCHES, network, client=Copying, **{"train.epochs": 1})
    assert seen == {(size, size) for size in SIZES}


def test_an_own_loops_adam_takes_fused_steps_to_the_plain_loops_weights():
    def adam(parameters, lr):
        optimizer = torch.optim.Adam(parameters, lr, eps=1e-3)
        optimizer.register_step_post_hook(lambda one, *_: fused.append(one.param_groups[0]["fused"]))
        return optimizer

    class Adaptive(fedsim.ModuleClient):
        def fit(self, module, loader):
            train(module, loader, 1, 0.1, adam)

    fused, plain = [], network()
    finished = run_of({**ARRAYS, "partition": {"clients": 1}, "rounds": 1, "client": Adaptive}, **WHOLE)
    train(plain, [(X, Y)], 1, 0.1, adam)
    assert fused[-2:] == [True, None]
    torch.testing.assert_close(finished.weights, dict(plain.state_dict()))


@pytest.mark.parametrize("strategy", ["fedavg", "fedadam", "fedbn", "fedper", "local", "dsgd", "centralized"])
def test_an_own_loop_gets_the_batches_of_the_usual_one(strategy):
    usual, own = (
        run_of(ARRAYS, strategy=strategy, client=client, train={"epochs": 2, "batch_size": 4})
        for client in (None, Mine)
    )
    assert own.metrics["row_loss"] == pytest.approx(usual.metrics["row_loss"], abs=1e-5)


def test_a_personal_model_of_an_own_loop_predicts():
    usual, own = (run_of(ARRAYS, strategy="local", client=client) for client in (None, Fixed))
    np.testing.assert_allclose(*(fedsim.predict(run, X, client="1")["p_0"] for run in (usual, own)), atol=1e-5)


def test_a_clients_weights_give_its_own_metrics_in_plain_torch():
    sites = {name: {"train": batch, "test": batch} for name, batch in zip("ab", BATCHES, strict=True)}
    finished = run_of(
        {"data": {"source": sites, "raw": True}, "partition": "site", "model": network}, strategy="fedbn", rounds=2
    )
    for row, batch in zip(finished.clients.itertuples(), BATCHES, strict=True):
        (module := network()).load_state_dict(fedsim.client_weights(finished.path, row.client))
        assert loss(module.eval(), batch).item() == pytest.approx(row.loss, abs=1e-6)


def test_a_loop_that_returns_nothing_has_no_training_loss():
    assert run_of(ARRAYS, client=Fixed).history["train_loss"].isna().all()


def test_what_a_loop_does_to_its_module_reaches_no_other_client():
    class Marking(fedsim.ModuleClient):
        def fit(self, module, loader, state):
            assert not hasattr(module, "mark")
            module.mark = state["rounds"] = state.get("rounds", 0) + 1
            return module.mark

    assert run_of(ARRAYS, client=Marking).history["train_loss"].tolist() == [1, 2]


@pytest.mark.parametrize("data", [{}, {"augment": ["crop", "flip"]}, {"transform": lambda pair: (-pair[0], pair[1])}])
def test_a_loader_gives_the_batches_that_torch_makes_of_its_examples(data):
    class Noting(fedsim.ModuleClient):
        def fit(self, module, loader):
            if is_torchs:
                loader = DataLoader(loader.dataset, loader.batch_size, sampler=loader.sampler)
            assert len(iter(loader)) == len(loader)
            seen[is_torchs].extend([*loader, *loader])

    images = torch.rand(20, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    seen = {False: [], True: []}
    for is_torchs in seen:  # noqa: B007
        run_of(ARRAYS, client=Noting, data={"source": (images, Y)} | data, model="linear", train={"batch_size": 3})
    assert seen[False] and {type(batch) for batch in seen[False]} == {list}
    torch.testing.assert_close(seen[False], seen[True], rtol=0, atol=0)


def test_a_loop_may_give_its_loader_another_collate_function():
    class Counting(fedsim.ModuleClient):
        def fit(self, module, loader):
            loader.collate_fn = len
            return next(iter(loader))

    assert run_of(ARRAYS, client=Counting, train={"batch_size": 3}).history["train_loss"].tolist() == [3, 3]


def test_an_own_loop_runs_under_client_level_privacy():
    private = {"seed": 0, "model": "linear", "privacy": {"level": "client", "noise": 1.0, "clip": 0.1}}
    torch.testing.assert_close(run_of(ARRAYS, client=Fixed, **private).weights, run_of(ARRAYS, **private).weights)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"privacy": {"level": "example", "noise": 1.0, "clip": 1.0}}, "DP-SGD must clip each example's gradient"),
        ({"strategy": "fedprox"}, "fedprox changes local training through `penalty`"),
        ({"strategy": "fednova"}, "fednova relies on the steps and the learning rate"),
        ({"train.epochs": 3}, "does not read `self.train.epochs`"),
        ({"train.lr": 0.5}, "does not read `self.train.lr`"),
        ({"train.optimizer": "adam"}, "does not read `self.train.optimizer`"),
    ],
)
def test_what_cannot_reach_inside_a_loop_is_refused(overrides, reason):
    assert reason in refusal_of(ARRAYS, client=Fixed, **overrides)


def test_a_plain_client_with_fit_is_told_its_base():
    assert "Use fedsim.ModuleClient" in refusal_of(
        ARRAYS, client=type("Plain", (fedsim.Client,), {"fit": lambda *_: None})
    )


def message_app(mods=()):
    app = ClientApp(mods=list(mods))

    def received(message, context):
        (module := network()).load_state_dict(message.content["arrays"].to_torch_state_dict())
        assert context.node_config["num-partitions"] == 2
        return module, BATCHES[context.node_config["partition-id"]]

    @app.train()
    def fit(message, context):
        module, batch = received(message, context)
        train(module, [batch], context.run_config["local-epochs"], message.content["config"]["lr"])
        calls = context.state.config_records.get("own", {"calls": 0})["calls"] + 1
        context.state["own"] = ConfigRecord({"calls": calls})
        metrics = MetricRecord({"num-examples": len(batch[1]), "train_loss": calls})
        return Message(RecordDict({"arrays": ArrayRecord(module.state_dict()), "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        module, batch = received(message, context)
        metrics = MetricRecord({"num-examples": len(batch[1]), "loss": loss(module.eval(), batch).item()})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


class Older(NumPyClient):
    def __init__(self, context):
        self.batch, self.epochs = BATCHES[context.node_config["partition-id"]], context.run_config["local-epochs"]

    def _module(self, arrays):
        module = network()
        module.load_state_dict(dict(zip(module.state_dict(), map(torch.tensor, arrays), strict=True)))
        return module

    def fit(self, parameters, config):
        train(module := self._module(parameters), [self.batch], self.epochs, config["lr"])
        return [tensor.numpy() for tensor in module.state_dict().values()], len(self.batch[1]), {"note": "words"}

    def evaluate(self, parameters, config):
        return loss(self._module(parameters).eval(), self.batch).item(), len(self.batch[1]), {}


def older_app(mods=()):
    return ClientApp(lambda context: Older(context).to_client(), mods=list(mods))


def flower(app):
    client = {"name": app, "run_config": {"local-epochs": EPOCHS, "learning-rate": LR}}
    return {"client": client, "model": network, "partition": {"clients": 2}, "rounds": FULL_BATCHES["rounds"]}


@pytest.mark.parametrize("make", [message_app, older_app])
def test_a_client_app_gives_the_plain_loops_weights_and_its_own_metrics(make):
    finished = run_of(flower(make()))
    assert_equals_plain(finished, fedavg(network, BATCHES, SIZES, loss))
    assert finished.metrics["loss"] == pytest.approx(loss(finished.model, (X, Y)).item(), abs=1e-6)
    assert finished.clients["train_rows"].tolist() == finished.clients["test_rows"].tolist() == list(SIZES)


@pytest.mark.parametrize("make", [message_app, older_app])
def test_its_mods_run(make):
    def undoing(message, context, call_next):
        sent = next(iter(message.content.array_records.values())).to_numpy_ndarrays()
        reply = call_next(message, context)
        for name in list(reply.content.array_records):
            reply.content[name] = ArrayRecord(sent)
        return reply

    torch.testing.assert_close(run_of(flower(make([undoing]))).weights, dict(network().state_dict()))


def test_its_state_lasts_through_a_resume():
    run_of(flower(message_app()), "out")
    assert run_of(flower(message_app()), "out", resume=True, rounds=3).history["train_loss"].tolist() == [1, 2, 3]


def test_the_scenarios_train_keys_reach_its_run_config():
    finished = run_of(flower(message_app()), train={"epochs": 1, "lr": 0.0})
    assert finished.weights["1.num_batches_tracked"] == FULL_BATCHES["rounds"]
    assert torch.equal(finished.weights["0.weight"], network()[0].weight)


class Halving(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] *= 0.5
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        metrics["replies_seen"] = len(replies)
        return arrays, metrics

    def aggregate_evaluate(self, server_round, replies):
        raise AssertionError


def test_a_flower_strategy_changes_the_apps_config_for_good_and_adds_metrics(caplog):
    rates = []

    def noting(message, context, call_next):
        rates.extend([message.content["config"]["lr"]] if message.metadata.message_type == "train" else [])
        return call_next(message, context)

    scenario = flower(message_app([noting])) | {"strategy": Halving}
    run_of(scenario, "out", rounds=2)
    assert run_of(scenario, "out", resume=True, rounds=3).history["replies_seen"].tolist() == [2, 2, 2]
    assert rates == [LR / 2] * 2 + [LR / 4] * 2 + [LR / 8] * 2
    assert "Halving.aggregate_evaluate is not called" in caplog.text


def test_an_app_is_told_what_a_flower_strategy_sends(caplog):
    run_of(flower(message_app()), strategy={"name": "flwr.serverapp.strategy:FedProx", "proximal_mu": 1.0})
    assert "sends proximal-mu, which has an effect only if your app reads it" in caplog.text


def test_a_flower_project_gives_its_rounds_and_its_slips_are_named():
    write("pyproject.toml", "[tool.flwr.app.config]\nnum-server-rounds = 3\nlocal-epochs = 1\n")
    write("app.py", "from flwr.serverapp import ServerApp\nfrom crossing_code import app\nserver = ServerApp()\n")
    scenario = {"client": {"name": "./app.py:app", "run_config": {"lr": 0.1}}, "model": network}
    assert fedsim.run(scenario).rounds == 3
    assert "Write 'local-epochs'" in refusal_of(scenario, **{"client.run_config.local_epochs": 2})
    assert "The scenario replaces it" in refusal_of(scenario, strategy="./app.py:server")
    for name in (".", "pyproject.toml"):
        with pytest.raises(fedsim.InputError, match="To run a Flower app"):
            fedsim.run(name)


def test_with_data_fedsim_scores_the_apps_model_too():
    finished = run_of(flower(message_app()), data={"source": (X, Y), "test": (X, Y)})
    assert finished.metrics["accuracy"] == pytest.approx((finished.model(X).argmax(dim=1) == Y).float().mean().item())


def test_an_app_that_fails_is_named():
    app = ClientApp()
    app.train()(lambda message, context: context.run_config["absent"])
    with pytest.raises(fedsim.RunError, match="KeyError: 'absent'"):
        run_of(flower(app))


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"train.momentum": 0.9}, "its run config has no such key"),
        ({"partition": "dirichlet"}, "it takes only `clients`"),
        ({"model": "mlp"}, "which this data does not fix"),
        ({"strategy": "scaffold"}, "fedsim cannot reach inside the loop"),
        ({"client": "supervised"}, "Name the data"),
    ],
)
def test_what_an_app_would_not_hear_is_refused(overrides, reason):
    assert reason in refusal_of(flower(message_app()), **overrides)
