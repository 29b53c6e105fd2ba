"""Sentence openings for demonstrations. Every phrase is model-written."""

from fedsim.toolkit.options import Count
from fedsim.toolkit.randomness import stream

_SUBJECTS = (
    "teacher farmer doctor painter captain student baker singer driver writer pilot tailor miner nurse judge cook"
)
_FRAMES = (
    "Then the {} walked home",
    "The {} opened the door",
    "Yesterday the {} called",
    "When the {} left town",
    "The old {} sat down",
    "After the {} had finished",
    "One morning the {} arrived",
    "The young {} looked up",
    "If the {} had waited",
    "Last year the {} moved",
)
_HELD_OUT = 32


def openings(train: Count = 128) -> dict[str, list[dict[str, str]]]:
    """Up to 128 training prompts and 32 held-out ones."""
    rows = [{"prompt": frame.format(subject)} for frame in _FRAMES for subject in _SUBJECTS.split()]
    rows = [rows[index] for index in stream(0, "openings").permutation(len(rows))]
    return {"train": rows[_HELD_OUT:][:train], "test": rows[:_HELD_OUT]}
