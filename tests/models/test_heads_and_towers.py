"""What a pretrained model trains, and that its export predicts the same elsewhere."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from tiny_chat import chat_scenario

import fedsim
from fedsim.common.randomness import keyed_globals

from reader import blocks
from support import federation_of
from tiny_models import lora_scenario, texts, tiny_model

_SCALE = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2] * 3}
_SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
IMAGE_MODELS = {
    "dinov2": (_SMALL, "BitImageProcessorPil", {"size": {"shortest_edge": 20}, "crop_size": 16}),
    "vit": (_SMALL | {"intermediate_size": 16}, "ViTImageProcessorPil", {"size": {"height": 16, "width": 16}}),
    "convnext": (
        {"num_stages": 1, "hidden_sizes": [8], "depths": [1], "layer_scale_init_value": 1.0},
        "ConvNextImageProcessorPil",
        {"size": {"shortest_edge": 16}, "crop_pct": 0.875},
    ),
}


def image_model(architecture):
    """With a head for five labels."""
    import transformers

    options, processor, sizes = IMAGE_MODELS[architecture]
    config = transformers.AutoConfig.for_model(architecture, **options, num_labels=5, initializer_range=0.3)
    with keyed_globals(0, "tiny model"):
        transformers.AutoModelForImageClassification.from_config(config).save_pretrained("base")
    getattr(transformers, processor)(**sizes, **_SCALE).save_pretrained("base")
    return {"name": "pretrained", "path": "./base", "lora": {"targets": "all"}}


def exported_probabilities(finished, images):
    from peft import PeftModel
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    folder = finished.path / "adapters/global"
    base = AutoModelForImageClassification.from_pretrained("base", num_labels=2, ignore_mismatched_sizes=True)
    inputs = AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    return PeftModel.from_pretrained(base, folder).eval()(**inputs).logits.softmax(dim=1)[:, 1].detach()


@pytest.mark.parametrize("architecture", IMAGE_MODELS)
def test_the_exported_processor_gives_the_predictions_for_image_files(architecture):
    rng = np.random.default_rng(0)
    for number in range(8):
        Path("scans", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(30, 22 + 3 * number, 3), dtype=np.uint8)
        Image.fromarray(pixels).convert("RGB" if number else "L").save(f"scans/{'ab'[number % 2]}/{number}.png")
    scenario = {"data": {"source": "scans"}, "partition": {"clients": 2}, "model": image_model(architecture)}
    finished = fedsim.run(scenario | {"rounds": 1})
    predicted = fedsim.predict(finished, "scans")
    theirs = exported_probabilities(finished, [Image.open(f"scans/{name}") for name in predicted["file"]])
    np.testing.assert_allclose(theirs, predicted["p_b"], atol=1e-4)


def test_the_exported_processor_gives_the_predictions_for_small_arrays():
    x = np.random.default_rng(0).integers(256, size=(8, 6, 6, 3), dtype=np.uint8)
    np.savez("images.npz", x=x, y=np.arange(8) % 2)
    scenario = {"data": {"source": "images.npz"}, "partition": {"clients": 2}, "model": image_model("dinov2")}
    finished = fedsim.run(scenario | {"rounds": 1})
    theirs = exported_probabilities(finished, list(map(Image.fromarray, x)))
    # Pillow rounds the enlarged pixels to whole numbers.
    np.testing.assert_allclose(theirs, fedsim.predict(finished, "images.npz")["p_1"], atol=0.01)


def test_the_manuals_snippet_loads_over_a_head_of_another_size():
    from transformers import AutoModelForSequenceClassification

    shutil.copytree(tiny_model(), "base")
    AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=5).save_pretrained("base")
    finished = fedsim.run(lora_scenario(rounds=1), "out", overrides={"model.path": "./base"})
    stand_ins = {"runs/fedtreelora/adapters/Lyon": "out/adapters/global"}
    snippet = next(block for block in blocks("pretrained", stand_ins) if block.language == "python")
    exec(snippet.text, names := {})
    logits = names["model"](**names["tokenizer"]("red one", return_tensors="pt")).logits
    predicted = fedsim.predict(finished, pd.DataFrame({"text": ["red one"]}))
    assert logits.softmax(dim=1)[0, 1].item() == pytest.approx(predicted["p_yes"][0], abs=1e-5)


@pytest.mark.parametrize("task", ["generation", "classification"])
def test_a_task_on_text_adapts_no_vision_tower(task):
    overrides = {"data.task": task, "data.label": "output", "model.lora.targets": ["q_proj"]}
    network = federation_of(chat_scenario("base", "gemma3"), **overrides).client.model.pretrained
    expected = [(block, f"model.language_model.layers.{block}.self_attn.q_proj") for block in range(2)]
    assert [(matrix.block, matrix.name) for matrix in network.matrices] == expected


def test_init_takes_an_adapter_that_also_covers_the_vision_tower():
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    scenario = chat_scenario("base", "gemma3")
    base = AutoModelForCausalLM.from_pretrained(scenario["model"]["path"])
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained("earlier")
    assert "vision_tower" in Path("earlier/adapter_model.safetensors").read_text("latin-1")
    weights = federation_of(scenario, model={"init": "earlier", "lora": None}).initial_weights()
    assert len(weights) == 4  # two factors in each of the language model's two blocks


def test_the_default_head_gives_right_answers_a_high_probability():
    shutil.copytree(tiny_model(), "base")
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"initializer_range": 0.02}))  # as published models have
    table = texts(2, 24).assign(label=lambda rows: np.where(rows["text"].str.match("red|green|blue"), "yes", "no"))
    scenario = lora_scenario(table=table, model={"name": "pretrained", "path": "./base"}, rounds=3)
    predicted = fedsim.predict(fedsim.run(scenario | {"train": {"lr": 0.02, "steps": 12}}), table)
    assert predicted["p_yes"].where(table["label"] == "yes", predicted["p_no"]).mean() > 0.85


def test_a_stored_run_resumes_with_its_own_head():
    frozen, unstated = lora_scenario(rounds=2), lora_scenario(rounds=2)
    del unstated["model"]["head"]
    fedsim.run(frozen | {"rounds": 1}, "out")
    torch.testing.assert_close(fedsim.run(unstated, "out", resume=True).weights, fedsim.run(frozen).weights)
