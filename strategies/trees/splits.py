"""Each node's best split, from its histogram.

A histogram has the shape (3, nodes, cells): the sums of gradients, of Hessians and of rows. Each column has a run of
cells, of which the first is for missing values. The gain is equation 7 of Chen and Guestrin 2016
(arXiv:1603.02754), doubled.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim.clients.statistics.base import Floats
from fedsim.clients.trees.columns import Binning, Integers
from fedsim.clients.trees.ensemble import NEVER

GRADIENT, HESSIAN, ROWS = range(3)
_LEAST_HESSIAN = 1e-3
_SMOOTHING = 10
"""Added to a category's Hessian where categories are put in order, so that a small one does not come first or last."""


class Cells:
    """How the columns' bins lie in a histogram."""

    def __init__(self, binning: Binning) -> None:
        self.sizes, self.starts, self.is_categorical = binning.sizes, binning.starts, binning.is_categorical
        self.column = np.arange(len(self.sizes)).repeat(self.sizes)
        self.bin = np.arange(self.starts[-1]) - self.starts[self.column]
        self.categories = np.flatnonzero(self.is_categorical[self.column] & (self.bin > 0))
        """The cells that hold a category."""
        tables = zip(binning.tables, self.sizes, self.is_categorical, strict=True)
        ends = [np.full(size, NEVER) if has_sets else [-NEVER, *cuts, NEVER] for cuts, size, has_sets in tables]
        self.thresholds = np.concatenate(ends).astype(np.float32)
        """The threshold of a cut after each cell."""


class Splits(NamedTuple):
    """Each node's best split. A node with no useful split has no positive gain."""

    gain: Floats
    column: Integers
    right: NDArray[np.bool_]
    """For each bin of the column, whether it goes right. A missing category never does."""
    left_sums: Floats
    """Of shape (3, nodes)."""


@dataclass(frozen=True)
class SplitRule:
    """Chooses splits, so that no group of fewer than `min_leaf` rows decides anything by itself.

    It cannot be a leaf. Such a category counts as missing, and so few missing values go to the larger child.
    """

    min_leaf: int
    l2: float

    def leaf_values(self, sums: Floats) -> Floats:
        values: Floats = -sums[GRADIENT] / (sums[HESSIAN] + self.l2)
        return values

    def best(self, histogram: Floats, cells: Cells) -> Splits:
        """Each node's best split. Ties go to the first column, and then to the lowest cut."""
        nodes, totals = np.arange(histogram.shape[1]), histogram[:, :, : cells.sizes[0]].sum(axis=2, keepdims=True)
        ordered, ranks = self._in_order(histogram, cells)
        gaps = ordered.take(cells.starts[:-1], axis=2)
        ordered[:, :, cells.starts[1:-1]] -= totals  # every column's cells add up to that, so the sum starts afresh
        left = ordered.cumsum(axis=2)  # of the cut after each cell, with the gaps on the left
        scores = self._scores(left, totals)
        gaps_go_right = np.zeros(scores.shape, bool)
        if len(open_cells := np.flatnonzero(gaps[ROWS].any(axis=0)[cells.column])):
            own_gaps, own_scores = gaps.take(cells.column[open_cells], axis=2), scores.take(open_cells, axis=1)
            other_left = left.take(open_cells, axis=2) - own_gaps
            other_scores = self._scores(other_left, totals)
            is_right_larger = 2 * other_left[ROWS] + own_gaps[ROWS] < totals[ROWS]
            is_other = np.where(own_gaps[ROWS] < self.min_leaf, is_right_larger, other_scores > own_scores)
            scores[:, open_cells] = np.where(is_other, other_scores, own_scores)
            gaps_go_right[:, open_cells] = is_other

        cell, totals = scores.argmax(axis=1), totals[:, :, 0]
        column, is_other = cells.column[cell], gaps_go_right[nodes, cell]
        own_gaps = gaps[:, nodes, column]
        left_sums = left[:, nodes, cell] - own_gaps * is_other
        is_other |= (own_gaps[ROWS] == 0) & (2 * left_sums[ROWS] < totals[ROWS])

        bins = np.arange(cells.sizes.max())
        own_ranks = ranks[nodes[:, None], np.minimum(cells.starts[column, None] + bins, len(cells.bin) - 1)]
        right = np.where(own_ranks == 0, is_other[:, None], own_ranks > cells.bin[cell, None])
        # XGBoost sends a category that it does not know to the left, so missing values go left too.
        is_mirrored = is_other & cells.is_categorical[column]
        right = (right ^ is_mirrored[:, None]) & (bins < cells.sizes[column, None])
        gain = scores[nodes, cell] + totals[GRADIENT] * self.leaf_values(totals)
        return Splits(gain, column, right, np.where(is_mirrored, totals - left_sums, left_sums))

    def _in_order(self, histogram: Floats, cells: Cells) -> tuple[Floats, Integers]:
        """Sort each column's categories by leaf value. Also gives each cell's rank, which is 0 for missing values.

        The best partition of the categories is then a cut, as for a number (Fisher 1958).
        """
        ordered, ranks, own = histogram.copy(), cells.bin[None].repeat(histogram.shape[1], axis=0), cells.categories
        if not len(own):
            return ordered, ranks
        sums, nodes = histogram.take(own, axis=2), np.arange(histogram.shape[1])[:, None]
        is_common, firsts = sums[ROWS] >= self.min_leaf, np.flatnonzero(cells.bin[own] == 1)
        common = sums * is_common
        ordered[:, :, own[firsts] - 1] += np.add.reduceat(sums - common, firsts, axis=2)
        keys = np.where(is_common, sums[GRADIENT] / (sums[HESSIAN] + _SMOOTHING), np.inf)
        order = np.lexsort((keys, cells.column[own][None].repeat(len(keys), axis=0)))
        indices = order + nodes * len(own)
        ordered[:, :, own] = common.reshape(3, -1).take(indices, axis=1)
        ranks[nodes, own.take(order)] = cells.bin[own] * is_common.take(indices)
        return ordered, ranks

    def _scores(self, left: Floats, totals: Floats) -> Floats:
        """The gain plus the node's own score, or -1 for a cut that is not allowed."""
        right = totals - left
        least = np.minimum(left[HESSIAN:], right[HESSIAN:])
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = left[GRADIENT] ** 2 / (left[HESSIAN] + self.l2) + right[GRADIENT] ** 2 / (right[HESSIAN] + self.l2)
        return np.where((least[0] >= _LEAST_HESSIAN) & (least[1] >= self.min_leaf), scores, -1)
