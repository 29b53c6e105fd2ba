"""Predicts with exports as a user without fedsim would: `python reloading.py jobs.json` writes predicted.json."""

import json
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from PIL import Image


def load(folder, form):
    auto = getattr(transformers, f"AutoModelFor{form}")
    if not (folder / "adapter_config.json").exists():
        model, found = auto.from_pretrained(folder, output_loading_info=True)
        assert not (found["missing_keys"] or found["unexpected_keys"]), found
        return model
    options = {}
    if (folder / "labels.json").exists():
        options["num_labels"] = len(json.loads((folder / "labels.json").read_text())["classes"])
    base = auto.from_pretrained(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path, **options)
    return peft.PeftModel.from_pretrained(base, folder).eval()


@torch.no_grad()
def predict(folder, form, rows):
    """Each row's probabilities, or its response."""
    model = load(folder := Path(folder), form)
    if form == "ImageClassification":
        images = [Image.fromarray(image) for image in np.load(rows)["x"]]
        inputs = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
        return model(**inputs).logits.softmax(dim=1).tolist()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if form == "SequenceClassification":
        return model(**tokenizer(rows, padding=True, return_tensors="pt")).logits.softmax(dim=1).tolist()
    config, responses = transformers.GenerationConfig.from_pretrained(folder), []
    for text in rows:
        if form == "CausalLM":
            asked = [{"role": "user", "content": text}]
            inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(text, return_tensors="pt")
        (ids,) = model.generate(**inputs, generation_config=config)
        start = inputs["input_ids"].shape[1] if form == "CausalLM" else 0
        responses.append(tokenizer.decode(ids[start:], skip_special_tokens=True).strip())
    return responses


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    Path("predicted.json").write_text(json.dumps({name: predict(*job) for name, job in jobs.items()}))
    assert "fedsim" not in sys.modules
