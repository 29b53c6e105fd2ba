"""Rewards for a comma, early or late in a completion by distilgpt2."""

from functools import cache
from typing import Any

from fedsim.toolkit.pretrained import find_source

_WINDOW = 8


def early_comma(completion_ids: list[list[int]]) -> list[bool]:
    """The first tokens settle it."""
    return ["," in _tokenizer().decode(ids[:_WINDOW]) for ids in completion_ids]


def late_comma(completion_ids: list[list[int]]) -> list[bool]:
    """A fixed prefix never trains the tokens that earn it."""
    return ["," in _tokenizer().decode(ids[-_WINDOW:]) for ids in completion_ids]


@cache
def _tokenizer() -> Any:
    from transformers import AutoTokenizer

    return find_source("distilbert/distilgpt2", None).read(AutoTokenizer, "tokenizer")
