"""What a model relies on, measured by giving each row another row's value of one column. This is a fedsim extension."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.clients.explaining.layout import Layout
from fedsim.clients.explaining.tables import Array

_MOST_DONORS = 8
_ONE_WAY = 0.8
"""The share of a column's effect that must go one way for it to have a direction."""


@dataclass(frozen=True)
class Shuffle:
    """The model's scores before and after one column was shuffled."""

    feature: int
    before: Array
    """(rows, classes)"""
    after: Array
    """(donors, rows, classes)"""
    steps: Array
    """(donors, rows): how far the column's first input moved."""

    @property
    def moves(self) -> Array:
        """The change in each score, without the part that all classes share, which affects no prediction."""
        moves: Array = self.after - self.before
        return moves - moves.mean(axis=2, keepdims=True) if moves.shape[2] > 1 else moves

    def sizes(self) -> Array:
        """By class, the root of Sobol's total effect, as Jansen estimates it. It counts interactions too.

        For a linear model it is the standard deviation of the column's term, so |w| for a standardised number.
        """
        sizes: Array = np.sqrt(np.square(self.moves).mean(axis=(0, 1)) / 2)
        return sizes

    def directions(self) -> Array:
        """By class, 1 if a higher value raises the score, -1 if it lowers it, and 0 if that depends on the row."""
        rises = self.moves * np.sign(self.steps)[..., None]
        balance: Array = rises.sum(axis=(0, 1))
        return np.where(np.abs(balance) > (2 * _ONE_WAY - 1) * np.abs(rises).sum(axis=(0, 1)), np.sign(balance), 0)


def shuffles(
    scores: Callable[[Tensor], Array], x: Tensor, layout: Layout, features: Iterable[int], pairs: int
) -> Iterator[Shuffle]:
    """Give each row values from the rows before it, so pass rows in random order. Small sets repeat, up to `pairs`.

    A column that does not vary in `x` is left out.
    """
    count = max(min(pairs // len(x), len(x) - 1, _MOST_DONORS), 1)
    donors = torch.cat([torch.arange(len(x)).roll(shift + 1) for shift in range(count)])
    before, rows = scores(x), torch.cat([x] * count)
    for feature in features:
        own = x.flatten(1)[:, layout.inputs_of(feature)]
        if (own != own[0]).any():
            after = scores(layout.replacing(rows, feature, own[donors]))
            steps = own[donors, 0].reshape(count, -1) - own[:, 0]
            yield Shuffle(feature, before, after.reshape(count, *before.shape), steps.numpy())
