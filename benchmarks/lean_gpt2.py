"""distilgpt2 at under half the cost, so that a benchmark can afford several seeds on one core.

Its six blocks are unchanged. Its vocabulary is cut to the tokens of the benchmark's texts, which it splits as before,
and its chat template adds one token to a prompt in place of ten.
"""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

NAME = "distilbert/distilgpt2"
_BYTES = 256
_TEMPLATE = (
    r"{% for turn in messages %}{{ turn.content + (eos_token if turn.role == 'assistant' else '\n') }}{% endfor %}"
)


def save_lean_gpt2(texts: Iterable[str], folder: Path) -> str:
    if (folder / "config.json").exists():
        return str(folder)
    whole = AutoTokenizer.from_pretrained(NAME)
    recipe = json.loads(whole.backend_tokenizer.to_str())
    numbers, merges = recipe["model"]["vocab"], recipe["model"]["merges"]
    kept = {token for text in set(texts) for token in whole.tokenize(text)} | {whole.eos_token}
    kept |= {token for token, number in numbers.items() if number < _BYTES}
    for left, right in reversed(merges):  # a token needs those that it is merged from
        if left + right in kept:
            kept |= {left, right}
    tokens = sorted(kept, key=numbers.get)
    recipe["model"]["vocab"] = {token: number for number, token in enumerate(tokens)}
    recipe["model"]["merges"] = [pair for pair in merges if "".join(pair) in kept]
    recipe["added_tokens"][0]["id"] = end = tokens.index(whole.eos_token)
    core = Tokenizer.from_str(json.dumps(recipe))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=whole.eos_token, chat_template=_TEMPLATE)
    tokenizer.save_pretrained(folder)

    network = AutoModelForCausalLM.from_pretrained(NAME)
    rows = network.get_input_embeddings().weight[[numbers[token] for token in tokens]]
    with torch.no_grad():
        network.resize_token_embeddings(len(tokens)).weight.copy_(rows)
    for config in (network.config, network.generation_config):
        config.bos_token_id = config.eos_token_id = end
    network.save_pretrained(folder)
    return str(folder)
