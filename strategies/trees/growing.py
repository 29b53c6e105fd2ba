"""Trees that grow side by side, one level at a time."""

import numpy as np
import torch

from fedsim import Weights
from fedsim.clients.statistics.base import Floats
from fedsim.clients.trees.columns import Integers
from fedsim.strategies.trees.splits import ROWS, Cells, SplitRule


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
        self._siblings = np.zeros(0, np.int64)
        self._parents = np.zeros((3, 0, len(cells.bin)))

    def request(self) -> Weights:
        slots = np.full(len(self.left), -1)
        slots[self.asked] = np.arange(len(self.asked))
        return {"slots": torch.from_numpy(slots), "starts": torch.from_numpy(self._cells.starts)}

    def split(self, histogram: Floats) -> tuple[int, Weights]:
        """Add a level. It gives the number of splits, and what a site needs to follow them."""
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
        routes = {"columns": self.column.copy(), "left": self.left.copy(), "right": self.right.copy()}

        children = np.stack([left_sums, self.sums[:, parents] - left_sums], axis=2)
        self._add_leaves(self.tree[parents].repeat(2), children.reshape(3, -1))
        may_split = children[ROWS].max(axis=1) >= 2 * self._rule.min_leaf
        smaller = children[ROWS].argmin(axis=1)
        self.asked, self._siblings = (lefts + smaller)[may_split], (lefts + 1 - smaller)[may_split]
        self._parents = histogram[:, chosen[may_split]]
        return len(chosen), {name: torch.from_numpy(values) for name, values in routes.items()}

    def _add_leaves(self, trees: Integers, sums: Floats) -> None:
        count = len(trees)
        self.left = np.concatenate([self.left, len(self.left) + np.arange(count)])
        self.tree, self.sums = np.concatenate([self.tree, trees]), np.concatenate([self.sums, sums], axis=1)
        self.column, self.gain, self.right = (
            np.concatenate([own, np.zeros((count, *own.shape[1:]), own.dtype)])
            for own in (self.column, self.gain, self.right)
        )
