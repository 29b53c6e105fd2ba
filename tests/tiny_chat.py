"""Tiny causal models under chat templates that behave as those of published models do."""

import tempfile
from functools import cache
from pathlib import Path

import pandas as pd

from fedsim.common.randomness import keyed_globals

from tiny_models import lora_scenario

_TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
_ASKING = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TEMPLATES = {
    # Llama 3.2 opens with the date.
    "dated": "{% if strftime_now is defined %}{% set day = strftime_now('%d %b') %}{% endif %}{{ day }}\n"
    + _TURNS
    + _ASKING,
    # Qwen's base models keep the end of text as their end token.
    "base": _TURNS + _ASKING,
    # Qwen3 moves the last answer's reasoning into a block, which it writes even if it is empty.
    "think block": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% set thought, _, said = m.content.rpartition('</think>') %}"
        "{% if m.role == 'assistant' and loop.last %}<think>\n{{ thought.replace('<think>', '') }}\n</think>\n\n"
        "{% endif %}{{ said }}<|end|>\n{% endfor %}" + _ASKING
    ),
    # DeepSeek-R1 asks for reasoning, and drops it from every finished turn.
    "asks to think": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n<think>\n{% endif %}"
    ),
    # Falcon ends a turn with a line break alone.
    "no end": (
        "{% for m in messages %}{{ m.role }} {{ m.content }}\n{% endfor %}{{ 'assistant' * add_generation_prompt }}"
    ),
}
_WORDS = ["\n", " ", *"user assistant red green cat yes no 26 Jul 02 Mar".split()]  # noqa: SIM905
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
_folder = tempfile.TemporaryDirectory()


@cache
def chat_model(template, architecture="llama"):
    """A model's folder. Its end token is `<|end|>` only where the published model's is its end of turn."""
    import transformers
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    transformers.logging.disable_progress_bar()
    core = Tokenizer(models.WordLevel({word: place for place, word in enumerate(["<unk>", *_WORDS])}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex(r"\s"), "isolated"), decoders.Fuse()
    core.add_special_tokens(["<pad>", "<|start|>", "<|end|>", "<|eos|>"])
    core.add_tokens(["<think>", "</think>"])
    end = "<|eos|>" if template in ("base", "no end") else "<|end|>"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", pad_token="<pad>", eos_token=end, chat_template=TEMPLATES[template]
    )
    options = _SHAPE | {"intermediate_size": 24, "head_dim": 16, "vocab_size": len(tokenizer), "initializer_range": 0.2}
    options |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    if architecture == "gemma3":
        tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        tower |= {"image_size": 8, "patch_size": 4}
        options = {"text_config": options, "vision_config": tower, "mm_tokens_per_image": 4}
    path = Path(_folder.name, f"{architecture} {template}")
    with keyed_globals(0, "tiny model"):
        config = transformers.AutoConfig.for_model(architecture, **options)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


def chat_scenario(template, architecture="llama", **changes):
    """Two sites, at which a colour is answered with `yes` and a cat with `no`."""
    rows = [(site, text, "no" if text == "cat" else "yes") for site in "ab" for text in ["red", "cat"] * 3]
    model = {"name": "pretrained", "path": chat_model(template, architecture), "max_tokens": 32}
    scenario = lora_scenario(table=pd.DataFrame(rows, columns=["site", "text", "output"]))
    scenario |= {"model": model | {"lora": {"targets": "all", "dropout": 0.0}}, "rounds": 1}
    return scenario | {"train": {"lr": 0.01, "steps": 1}} | changes
