"""Trees that grow side by side, one level at a time."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim import Weights
from fedsim.clients.statistics.base import Floats
from fedsim.clients.trees.columns import Integers
from fedsim.strategies.trees.splits import HESSIAN, ROWS, Cells, SplitRule


class GrowingTrees:
    """Nodes are numbered as they are made, from the roots on. Two children are neighbours.

    The sites are asked only for the smaller child of a split. The other's histogram is the rest of the parent's.
    """

    def __init__(self, trees: int, cells: Cells, rule: SplitRule) -> None:
        self._cells, self._rule = cells, rule
        self.asked = np.arange(trees)
        """The nodes whose histograms `split` needs next."""
        self.tree: Integers = np.arange(trees)
        self.left: Integers = np.arange(trees)
        self.column: Integers = np.zeros(trees, np.int64)
        self.gain: Floats = np.zeros(trees)
        self.right = np.zeros((trees, cells.sizes.max()), bool)
        self.sums: Floats = np.zeros((3, 0))
        self.splits: list[int] = []
        """How many there are at each level."""
        self._siblings = np.zeros(0, np.int64)
        self._parents = np.zeros((3, 0, len(cells.bin)))

    def slots(self) -> Tensor:
        """Each node's index in `asked`, or -1."""
        slots = np.full(len(self.left), -1)
        slots[self.asked] = np.arange(len(self.asked))
        return torch.from_numpy(slots)

    def split(self, histogram: Floats) -> Weights:
        """Add a level. It gives what a site needs to follow them."""
        nodes, known = np.concatenate([self.asked, self._siblings]), len(self.left)
        if len(self._siblings):
            histogram = np.concatenate([histogram, self._parents - histogram], axis=1)
        else:
            self.sums = histogram[:, :, : self._cells.sizes[0]].sum(axis=2)
        best = self._rule.best(histogram, self._cells)
        chosen = np.flatnonzero(best.gain > 0)
        parents, left_sums, lefts = nodes[chosen], best.left_sums[:, chosen], known + 2 * np.arange(len(chosen))
        self.left[parents], self.gain[parents] = lefts, best.gain[chosen]
        self.column[parents], self.right[parents] = best.column[chosen], best.right[chosen]
        routes = {"nodes": np.stack([self.column, self.left]), "right": self.right.copy()}

        children = np.stack([left_sums, self.sums[:, parents] - left_sums], axis=2)
        self._add_leaves(self.tree[parents].repeat(2), children.reshape(3, -1))
        may_split = children[ROWS].max(axis=1) >= 2 * self._rule.min_leaf
        smaller = children[ROWS].argmin(axis=1)
        self.asked, self._siblings = (lefts + smaller)[may_split], (lefts + 1 - smaller)[may_split]
        self._parents = histogram.take(chosen[may_split], axis=1)
        self.splits.append(len(chosen))
        return {name: torch.from_numpy(values) for name, values in routes.items()}

    def as_weights(self, values: NDArray[np.float32], unit: float, set_size: int, nodes: int, sets: int) -> Weights:
        """As an `Ensemble` holds them, after so many earlier nodes and entries of sets."""
        cells, is_split = self._cells, self.gain > 0
        has_set = is_split & cells.is_categorical[self.column]
        last_on_the_left = cells.starts[self.column + 1] - 1 - self.right[:, 1:].sum(axis=1)
        members = np.zeros((has_set.sum(), set_size), bool)
        members[:, : self.right.shape[1]] = self.right[has_set, :set_size]
        arrays = {
            "left": nodes + self.left,
            "input": self.column + len(cells.sizes) * self.right[:, 0],
            "threshold": cells.thresholds[last_on_the_left],
            "set": has_set * (sets + set_size * (has_set.cumsum() - 1)),
            "sets": members.ravel(),
            "value": values,
            "gain": np.minimum(self.gain * unit**2, np.finfo(np.float32).max),
            "cover": self.sums[HESSIAN],
            "rows": self.sums[ROWS],
        }
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _add_leaves(self, trees: Integers, sums: Floats) -> None:
        count = len(trees)
        self.left = np.concatenate([self.left, len(self.left) + np.arange(count)])
        self.tree, self.sums = np.concatenate([self.tree, trees]), np.concatenate([self.sums, sums], axis=1)
        self.column = np.concatenate([self.column, np.zeros(count, np.int64)])
        self.gain = np.concatenate([self.gain, np.zeros(count)])
        self.right = np.concatenate([self.right, np.zeros((count, self.right.shape[1]), bool)])
