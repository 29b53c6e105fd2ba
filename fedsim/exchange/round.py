"""The server's view of the round in progress."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, SupportsFloat

import numpy as np

from fedsim.parts import Weights
from fedsim.randomness import stream

if TYPE_CHECKING:
    from fedsim.models.model import Model

RESERVED_FIGURES = frozenset(
    {"round", "seconds", "clock", "clients", "bytes_up", "bytes_down", "train_loss", "dropped"}
)


@dataclass
class Round:
    number: int
    """From 1. It is 0 in `Strategy.setup`."""
    weights: Weights
    """The global model at the start of the round. Read it; do not write into it."""
    clients: Sequence[str]
    """Every client of the federation."""
    clients_per_round: int
    seed: int = 0
    buffers: frozenset[str] = frozenset()
    """The weights that are no parameters, such as BatchNorm's statistics."""
    model: "Model | None" = None
    """The network, and in `preparation` the data's columns and classes. Flower's own loop gives none."""
    planned: int | None = None
    """The scenario's `rounds`, which a resumed run may have raised. Flower's own loop gives none."""
    figures: dict[str, float | None] = field(default_factory=dict, init=False)
    stopped: bool = field(default=False, init=False)

    def rng(self, purpose: str) -> np.random.Generator:
        """A generator that depends only on the seed, the purpose and the round."""
        return stream(self.seed, purpose, round=self.number)

    def record(self, **figures: SupportsFloat) -> None:
        """Add the method's own figures to this round's line. The latest of each is also a final metric."""
        if taken := RESERVED_FIGURES.intersection(figures):
            raise ValueError(f"rounds.jsonl already has {min(taken)!r}; record the figure under another name")
        self.figures |= {name: as_figure(value) for name, value in figures.items()}

    def stop(self) -> None:
        """End the run after this round."""
        self.stopped = True


def as_figure(value: SupportsFloat) -> float | None:
    """A number as JSON can hold it."""
    number = float(value)
    return number if math.isfinite(number) else None
