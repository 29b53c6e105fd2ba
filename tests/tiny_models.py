"""Small random transformers with a word-level tokenizer, and text for them. Nothing is downloaded."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import yaml

from fedsim.common.randomness import keyed_globals

from cohorts import patients

WORDS = "red green blue cat dog fish one two three yes no say again user assistant system # :".split()  # noqa: SIM905
TEMPLATE = (
    "{% for m in messages %}<start> {{ m.role }} {{ m.content }} <end> : {% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)
_SIZE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_CONFIGS = {
    "bert": _SIZE | _NO_DROPOUT | {"num_hidden_layers": 3},
    "roberta": _SIZE | {"type_vocab_size": 1},
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2},
    "llama": _SIZE | {"num_key_value_heads": 1, "hidden_size": 32},
    "vit": _SIZE | {"image_size": 12, "patch_size": 4},
}
ARCHITECTURES = tuple(_CONFIGS)
_SIDES = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
_CONFIGS |= {
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    | {"decoder_start_token_id": 0},
    "bart": {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in _SIDES.items()}
    | {"d_model": 16, "dropout": 0.0, "init_std": 0.2, "decoder_start_token_id": 3, "forced_eos_token_id": 3},
    "resnet": {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"},
    "convnext": {"num_stages": 1, "hidden_sizes": [8], "depths": [1], "layer_scale_init_value": 1.0},
}
_CONFIGS["steady gpt2"] = _CONFIGS["gpt2"] | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
_FORMS = dict.fromkeys(["gpt2", "llama"], "ForCausalLM") | dict.fromkeys(["t5", "bart"], "ForSeq2SeqLM")
IMAGE_ARCHITECTURES = "vit", "resnet", "convnext"
_folder = tempfile.TemporaryDirectory()


@cache
def tiny_model(architecture="bert"):
    """A model's folder. Only BERT's tokenizer has segments, Llama's a chat template, and GPT-2's no padding."""
    import transformers

    transformers.logging.disable_progress_bar()
    path, options = Path(_folder.name, architecture), _CONFIGS[architecture] | {"initializer_range": 0.2}
    architecture = architecture.removeprefix("steady ")  # without dropout
    if architecture in IMAGE_ARCHITECTURES:
        size = {"height": 12, "width": 12}
        transformers.ViTImageProcessorPil(size=size, image_mean=[0.4, 0.5, 0.6], image_std=[0.2] * 3).save_pretrained(
            path
        )
    else:
        tokenizer = _tokenizer(architecture)
        tokenizer.save_pretrained(path)
        options |= {"vocab_size": len(tokenizer), "max_position_embeddings": 66, "bos_token_id": 2, "eos_token_id": 3}
        options |= {"pad_token_id": tokenizer.pad_token_id}
    auto = getattr(transformers, f"AutoModel{_FORMS.get(architecture, '')}")
    with keyed_globals(0, "tiny model"):
        auto.from_config(transformers.AutoConfig.for_model(architecture, **options)).save_pretrained(path)
    return str(path)


def _tokenizer(architecture):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: number for number, word in enumerate(["<pad>", "<unk>", "<start>", "<end>", *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if "bert" in architecture or architecture == "bart":
        core.post_processor = processors.BertProcessing(("<end>", 3), ("<start>", 2))
    if architecture == "t5":
        core.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 3)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<start>",
        eos_token="<end>",
        model_max_length=64,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * (architecture == "bert")],
        chat_template=TEMPLATE if architecture == "llama" else None,
        **({} if architecture == "gpt2" else {"pad_token": "<pad>"}),
    )


def texts(sites=4, rows=12, seed=0):
    """Equal sites of texts of unequal length. Even sites call a text that starts with a colour `yes`, odd ones `no`."""
    rng = np.random.default_rng(seed)
    table = []
    for site in range(sites):
        for row in range(rows):
            first = rng.choice(WORDS[:3] if row % 2 else WORDS[3:6])
            text, second = (" ".join(rng.choice(WORDS[6:9], rng.integers(5))) for _ in range(2))
            table.append(
                (f"s{site}", f"{first} {text}".strip(), f"say {second}".strip(), ["no", "yes"][(row + site) % 2])
            )
    return pd.DataFrame(table, columns=["site", "text", "second", "label"])


def lora_scenario(architecture="bert", table=None, **changes):
    """The scenario for a table like `texts`, with no dropout and a frozen head, so that methods can be held equal."""
    (texts() if table is None else table).to_csv("texts.csv", index=False)
    return {
        "rounds": 3,
        "data": {"source": "texts.csv", "text": ["text"], "test": 0.34},
        "partition": {"name": "site", "column": "site"},
        "model": {
            "name": "pretrained",
            "path": tiny_model(architecture),
            "lora": {"rank": 2, "dropout": 0.0},
            "head": "frozen",
        },
        "train": {"lr": 0.02, "batch_size": 4},
        "evaluate": {"every": 0},
    } | changes


def conformance_overrides(name):
    """A method that cannot run the suite's own scenario has its changes in conformance/NAME.yaml."""
    path = Path(__file__).parent / "strategies" / "conformance" / f"{name}.yaml"
    text = path.read_text() if path.is_file() else "{}"
    if "TINY_TEXTS" in text:
        texts().to_csv("texts.csv", index=False)
        text = text.replace("TINY_MODEL", tiny_model()).replace("TINY_TEXTS", "texts.csv")
        text = text.replace("TINY_CAUSAL", tiny_model("llama"))
    if "TINY_PATIENTS" in text:
        patients().to_csv("patients.csv", index=False)
        text = text.replace("TINY_PATIENTS", "patients.csv")
    if "TINY_PICTURES" in text:
        from tiny_vision import picture_rows, tiny_vlm

        pd.DataFrame(picture_rows(8)).to_csv("pictures.csv", index=False)
        text = text.replace("TINY_VLM", tiny_vlm()).replace("TINY_PICTURES", "pictures.csv")
    return yaml.safe_load(text)


def scrambled(weights, seed=0):
    """Weights whose B is not zero, so that the adapter shows in the outputs."""
    generator = torch.Generator().manual_seed(seed)
    return {name: 0.3 * torch.randn(t.shape, generator=generator, dtype=t.dtype) for name, t in weights.items()}
