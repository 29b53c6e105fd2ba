"""Clients' adapters in one pass through the backbone, against each client on its own."""

import pytest
import torch

import fedsim
from fedsim.models.pretrained.network import Pretrained

from support import RECIPE, federation_of
from tiny_models import lora_scenario, texts


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("bert", {"strategy": "fedavg"}),
        ("bert", {"strategy": {"name": "fedtreelora", "warmup": 1, "distance": "frobenius"}}),
        ("gpt2", {"strategy": "fedavg-lora"}),
        ("llama", {"data": {"source": "texts.csv", "text": ["text"], "label": "second", "task": "generation"}}),
        ("bert", {"strategy": "fedavg", "train": RECIPE | {"optimizer": "sgd", "batch_size": 4}}),
    ],
    ids=["default client", "mixed experts", "flat layers", "generation", "recipe"],
)
def test_a_shared_pass_gives_each_client_its_own_result(architecture, changes, monkeypatch):
    scenario = lora_scenario(architecture, texts(4, 12).iloc[5:], rounds=2) | changes
    run_each, sharing = Pretrained.run_each, []
    monkeypatch.setattr(Pretrained, "drops_out", False)
    alone = fedsim.run(scenario | {"runtime": {"precision": "float64", "vectorize": False}})
    monkeypatch.setattr(Pretrained, "run_each", lambda *given: sharing.append(len(given[1])) or run_each(*given))
    monkeypatch.setattr("fedsim.runtimes.simulation.Simulation.explain", lambda self, why: why and pytest.fail(why))
    together = fedsim.run(scenario | {"runtime": {"precision": "float64"}})
    assert max(sharing) == 4
    torch.testing.assert_close(together.weights, alone.weights, rtol=0, atol=1e-6)  # Llama's norm is float32
    assert list(together.history["train_loss"]) == pytest.approx(list(alone.history["train_loss"]), abs=1e-6)
    assert together.metrics["client_loss"] == pytest.approx(alone.metrics["client_loss"], abs=1e-6)


def test_large_batches_take_turns():
    scenario = lora_scenario(table=texts(2, 200), train={"batch_size": 100})
    assert "keeps the backbone busy" in federation_of(scenario).plan.fallback_reason
