"""What the methods share whose clients train models of different sizes."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from fedsim import WEIGHTS, Parts, Round, Strategy, Weights
from fedsim.toolkit.options import brief, suggest
from fedsim.toolkit.tensors import corner, own, part_bytes

Size = TypeVar("Size", int, float)


def deal(sizes: Sequence[Size] | Mapping[str, Size], round: Round) -> list[Size]:
    """Give each client a size. A list is spread evenly over the clients, with the largest sizes for the fastest."""
    if isinstance(sizes, Mapping):
        if strangers := [name for name in sizes if name not in round.clients]:
            raise ValueError(f"there is no client {brief(strangers[0])}. {suggest(strangers[0], round.clients[:40])}")
        if missing := [name for name in round.clients if name not in sizes]:
            raise ValueError(f"client {missing[0]!r} has no size. Name every client, or give a list")
        return [sizes[client] for client in round.clients]
    count, ordered = len(round.clients), sorted(sizes, reverse=True)
    speeds = np.ones(count) if round.speeds is None else round.speeds
    ranks = np.lexsort((round.rng("sizes").permutation(count), -speeds)).argsort()
    return [ordered[rank * len(ordered) // count] for rank in ranks.tolist()]


Shapes = Mapping[str, Sequence[int]]


def sliced(weights: Weights, shapes: Shapes) -> Weights:
    """Make a smaller model from the first rows and columns of each tensor."""
    return {name: own(corner(weights[name], shape)) for name, shape in shapes.items()}


class Sized(Strategy):
    """Sends each client only the first rows and columns of each tensor, and evaluates the whole model."""

    sends_slices = True
    not_checkpointed = ("_*", "shapes", "size_of")
    shapes: dict[float, Shapes]
    """The tensors' shapes for each size. A subclass fills this and `size_of` in `setup`."""
    size_of: dict[str, float]
    _sent: tuple[Weights, dict[float, Weights]] | None = None

    def instruct(self, round: Round, client: str) -> Parts:
        if self._sent is None or self._sent[0] is not round.weights:  # clients of one size share their tensors
            self._sent = round.weights, {size: sliced(round.weights, shapes) for size, shapes in self.shapes.items()}
        return {WEIGHTS: self._sent[1][self.size_of[client]]}

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        return {WEIGHTS: round.weights}

    def reply_bytes(self, round: Round, client: str) -> int:
        return part_bytes(WEIGHTS, self.instruct(round, client)[WEIGHTS])
