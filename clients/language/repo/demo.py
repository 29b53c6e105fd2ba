"""Preferences for long words, between continuations that a small model wrote at two temperatures."""

import re
from itertools import combinations
from typing import Any

from fedsim.clients.language.causal import Causal, Completion
from fedsim.clients.language.openings import openings
from fedsim.clients.language.repo.pairs import SIDES
from fedsim.toolkit.options import NameOrPath
from fedsim.toolkit.pretrained import find_source
from fedsim.toolkit.randomness import stream

_TEMPERATURES = (0.7, 1.3)
# Among two cool and two warm continuations: the two mixed pairs that use all four, and then the rest.
_PAIRINGS = list(dict.fromkeys([(0, 2), (1, 3), *combinations(range(4), 2)]))


def long_words(completions: list[str]) -> list[float]:
    """Each text's share of words with six or more letters."""
    texts = [re.findall(r"[^\W\d_]+", text) for text in completions]
    return [sum(len(word) >= 6 for word in words) / max(len(words), 1) for words in texts]


def pairs(
    writer: NameOrPath = "distilbert/distilgpt2", tokens: int = 16, draw: int = 0
) -> dict[str, list[dict[str, Any]]]:
    """Up to two pairs for each opening, and none that ties. A held-out opening has at most one.

    Each `draw` gives other continuations.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = find_source(writer, None)
    tokenizer = source.read(AutoTokenizer, "tokenizer")
    causal = Causal(source.read(AutoModelForCausalLM, "weights", config=source.config()), rows_at_once=64)
    found = {}
    for split, rows in openings().items():
        texts, each = [row["prompt"] for row in rows], 2 if split == "train" else 1
        options: dict[str, Any] = {
            "rng": stream(draw, f"{split} pairs"),
            "copies": each,
            "banned": tokenizer.all_special_ids,
        }
        cool, warm = (
            causal.generate(tokenizer(texts)["input_ids"], tokens, temperature=temperature, **options)
            for temperature in _TEMPERATURES
        )
        found[split] = [
            {"prompt": text} | pair
            for start, text in zip(range(0, len(cool), each), texts, strict=True)
            for pair in _ranked(cool[start : start + each] + warm[start : start + each], tokenizer)[:2]
        ]
    return found


def _ranked(written: list[Completion], tokenizer: Any) -> list[dict[str, Any]]:
    texts = [tokenizer.decode(each.ids) for each in written]
    scores, rows = long_words(texts), []
    for pairing in _PAIRINGS:
        if max(pairing) < len(written) and scores[pairing[0]] != scores[pairing[1]]:
            row: dict[str, Any] = {}
            for side, index in zip(SIDES, sorted(pairing, key=scores.__getitem__, reverse=True), strict=True):
                row |= {
                    side: texts[index],
                    f"{side}_ids": written[index].ids,
                    f"{side}_logps": written[index].log_probs,
                }
            rows.append(row)
    return rows
