"""Tiny mixtures of experts, and scenarios for the clients that tune a causal model, on a tiny one in float64."""

import json
import tempfile
from functools import cache
from pathlib import Path

import torch

import fedsim
from fedsim.common.randomness import keyed_globals

from tiny_models import tiny_model

_SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
_SHAPE |= {"vocab_size": 22, "intermediate_size": 8, "initializer_range": 0.3, "max_position_embeddings": 64}
_SHAPE |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 4},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "deepseek_v2": {"n_routed_experts": 4, "moe_intermediate_size": 8, "first_k_dense_replace": 1, "kv_lora_rank": 8}
    | {"q_lora_rank": None, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 8},
}
_folder = tempfile.TemporaryDirectory()


@cache
def mixture_network(family="mixtral", k=2):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **_SHAPE, **FAMILIES[family], num_experts_per_tok=k)
    with keyed_globals(0, "tiny mixture"):
        return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


@cache
def tiny_mixture():
    """A Mixtral's folder."""
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(tiny_model("llama")).save_pretrained(_folder.name)
    mixture_network().save_pretrained(_folder.name)
    return _folder.name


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
