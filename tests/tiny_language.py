"""Scenarios for the clients that tune a causal model, on a tiny one in float64."""

import json
from pathlib import Path

import pytest
import torch

import fedsim

from support import federation_of
from tiny_models import tiny_model


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def tuning(client, rows, architecture="llama", **changes):
    return {
        "rounds": 2,
        "data": {"source": write_rows("rows.jsonl", rows), "test": 0},
        "partition": {"name": "iid", "clients": 1},
        "model": {"name": "pretrained", "path": tiny_model(architecture), "lora": {"rank": 2, "dropout": 0.0}},
        "train": {"optimizer": "adam", "lr": 0.02, "batch_size": 4},
        "client": client,
        "evaluate": {"every": 0},
        "runtime": {"precision": "float64"},
    } | changes


def refusal_of(scenario, **overrides):
    with pytest.raises(fedsim.InputError) as caught:
        federation_of(scenario, **overrides)
    return str(caught.value)


def in_peft(run, architecture="llama", trainable=False):
    """The exported adapter, loaded with no code of fedsim's."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(tiny_model(architecture), dtype=torch.float64)
    return PeftModel.from_pretrained(base, run.path / "adapters" / "global", is_trainable=trainable).eval()


def plain_log_probs(network, prompt, completion, temperature=1.0):
    logits = network(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(dim=1)[range(len(completion)), list(completion)]


def assert_same_adapter(run, network, tolerance=1e-9):
    theirs = {name.removeprefix("base_model.model."): tensor for name, tensor in network.named_parameters()}
    for name, tensor in run.weights.items():
        torch.testing.assert_close(tensor, theirs[f"{name}.default.weight"].detach(), rtol=0, atol=tolerance)
    assert any(tensor.any() for name, tensor in run.weights.items() if name.endswith("lora_B"))


def assert_resumes(scenario):
    unbroken = fedsim.run(scenario, "unbroken")
    fedsim.run(scenario, "resumed", overrides={"rounds": scenario["rounds"] - 1})
    assert fedsim.run(scenario, "resumed", resume=True).model_sha256 == unbroken.model_sha256
    return unbroken
