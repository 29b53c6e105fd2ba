import random

import numpy as np
import pytest
import torch
from flwr.app import Message
from flwr.clientapp import ClientApp
from torch import nn
from torch.utils.checkpoint import checkpoint

from fedsim import Client
from fedsim.common.randomness import globals_position
from fedsim.core.flower import records
from fedsim.runtimes import plan

from support import build, run, sites

SKEWED = {"partition": {"name": "dirichlet", "clients": 12}, "clients_per_round": 7, "train": {"batch_size": 32}}


def with_dropout(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(inputs, outputs))


class LateNoise(Client):
    """Draws from every global generator, but only from round 2 and only for some clients."""

    def reply(self, trained, instruction, state):
        if trained.data.round > 1 and int(trained.data.client) % 3 == 0:
            trained.weights["head.bias"] += torch.randn(10) * np.random.rand() * random.random()
        return {"weights": trained.weights}


VARIANTS = {
    "cnn": {"model": "cnn"},
    "scaffold": {"strategy": "scaffold", "model": "mlp"},
    "adam": {"train.optimizer": "adam"},
    "dropout": {"model": with_dropout},
    "noise": {"client": LateNoise},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("vectorize", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_hash_does_not_depend_on_the_workers(variant, vectorize):
    before = globals_position()
    hashes = {
        run(**SKEWED, **VARIANTS[variant], runtime={"workers": count, "chunk": 2, "vectorize": vectorize}).model_sha256
        for count in (1, 2, 3)
    }
    assert len(hashes) == 1
    assert globals_position() == before


class Dropping(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.head = how, nn.Linear(32, 3)
        self.body = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Dropout(0.3, inplace=how == "in place"), nn.Flatten())

    def forward(self, x):
        hidden = checkpoint(self.body, x, use_reentrant=False) if self.how == "checkpointed" else self.body(x)
        return self.head(nn.functional.dropout(hidden, 0.2, self.training) if self.how == "functional" else hidden)


@pytest.mark.parametrize("how", ["usual", "in place", "checkpointed", "functional"])
def test_threads_draw_the_masks_of_one_worker_or_give_way_to_it(how, caplog):
    scenario = sites(5, 6, 7, 4, shape=(2, 4, 4)) | {"rounds": 1, "model": lambda: Dropping(how), "train.batch_size": 3}
    one, two = (run(**scenario, runtime={"workers": count, "chunk": 1, "vectorize": False}) for count in (1, 2))
    assert one.model_sha256 == two.model_sha256
    assert ("Using one worker" in caplog.text) == (how in ("checkpointed", "functional"))


@pytest.mark.parametrize(("how", "workers"), [("usual", 2), ("functional", 1)])
def test_dropout_layers_do_not_keep_unbatched_clients_to_one_worker(how, workers, monkeypatch):
    monkeypatch.setattr(plan, "cores", lambda: 2)
    monkeypatch.setattr(plan, "_BYTES_PER_WORKER", 0)
    scenario = sites(5, 6, shape=(2, 4, 4)) | {"model": lambda: Dropping(how), "train.keep_optimizer": True}
    assert build(**scenario).plan.workers == workers


@pytest.mark.parametrize("variant", VARIANTS)
def test_flower_gives_the_hash_of_the_plain_loop(variant):
    local, flower = (
        run(**SKEWED, **VARIANTS[variant], runtime={"name": name, "vectorize": False, "chunk": 3})
        for name in ("local", "flower")
    )
    assert (local.model_sha256, local.metrics) == (flower.model_sha256, flower.metrics)
    assert local.history.drop(columns="seconds").equals(flower.history.drop(columns="seconds"))


def test_the_flower_runtime_passes_messages_to_a_real_app(monkeypatch):
    calls, answer = [], ClientApp.__call__

    def watched_answer(app, message, context):
        reply = answer(app, message, context)
        assert isinstance(message, Message)
        calls.append((message.metadata.message_type, sorted(reply.content.array_records)))
        return reply

    monkeypatch.setattr(ClientApp, "__call__", watched_answer)
    run(runtime="flower", rounds=1)
    assert calls == [*[("train", ["arrays"])] * 4, *[("evaluate", ["part:statistics"])] * 4]


def test_every_kind_of_part_survives_a_message():
    tensors = {"weights": {"w": torch.ones(2, dtype=torch.bfloat16)}, "one": torch.tensor(3), "arrays": torch.ones(0)}
    values = {"mu": 0.1, "on": True, "config": {"a": [1, None]}, "nothing": None, "text": "x"}
    decoded = records.decode_parts(records.encode_parts(tensors | values))
    torch.testing.assert_close({name: decoded.pop(name) for name in tensors}, tensors)
    assert decoded == values


@pytest.mark.parametrize("cores", [1, 2, 16])
def test_the_plan_fits_the_cores_and_ignores_the_workers(cores, monkeypatch):
    monkeypatch.setattr(plan, "cores", lambda: cores)
    scenario = {"partition": {"clients": 100}, "model": {"name": "mlp", "hidden": [4096]}}
    auto, forced = build(**scenario).plan, build(**scenario, runtime={"workers": 5}).plan
    assert cores / 2 < auto.workers * auto.threads <= cores
    assert (auto.chunk, auto.threads) == (forced.chunk, forced.threads)
    assert auto.chunk == 50


def test_the_callers_thread_count_is_given_back():
    before = torch.get_num_threads()
    run(runtime={"threads": before + 1}, rounds=1)
    assert torch.get_num_threads() == before
