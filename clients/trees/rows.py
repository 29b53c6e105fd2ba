"""The training rows of a site, or of several simulated ones end to end, and what is done to them at each level."""

from collections.abc import Sequence
from functools import reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from fedsim.clients.statistics.base import Floats
from fedsim.clients.trees.columns import Integers

_VALUES_AT_ONCE = 2**19


class Progress(NamedTuple):
    """What changes as the trees grow. Each has the shape (outputs, rows)."""

    margins: Floats
    derivatives: NDArray[np.complex64]
    """The gradient is the real part, and the Hessian the imaginary one."""
    nodes: Integers

    @classmethod
    def within(cls, words: Integers) -> "Progress":
        """Views of one array of shape (3, outputs, rows), because each step copies each tensor of a state."""
        return cls(words[0].view(np.float64), words[1].view(np.complex64), words[2])


class BinnedRows:
    """What never changes: each row's site, its target, and its bin in each column."""

    def __init__(self, bins: Sequence[NDArray[np.uint8]], targets: Sequence[NDArray[Any]], starts: Integers) -> None:
        """`bins` and `targets` have an array for each site. A column's bins are the cells from its start on."""
        self.sizes, self.y, self._cells_of_a_site = list(map(len, bins)), np.concatenate(targets), int(starts[-1])
        self.sites = np.arange(len(bins)).repeat(self.sizes)
        self._by_column, self._rows = np.concatenate(bins).T.copy(), np.arange(len(self.sites))
        # In a histogram of one node at all these sites.
        self._cells = np.add(self._by_column.T, starts[:-1], dtype=np.int32, order="C")
        self._cells += (self.sites * self._cells_of_a_site)[:, None]

    def descend(self, nodes: Integers, columns: Integers, left: Integers, right: NDArray[np.bool_]) -> None:
        """One level down. For each node, `right` says which bins of its column go to the child after `left`."""
        children, firsts = left[:, None] + right, columns * len(self._rows)
        for own in nodes:
            entries = firsts.take(own)
            entries += self._rows
            bins = self._by_column.take(entries)
            np.multiply(own, right.shape[1], out=entries)
            entries += bins
            children.take(entries, out=own, mode="clip")  # any other mode would write through a buffer

    def histograms(self, nodes: Integers, derivatives: NDArray[np.complex64], slots: Integers) -> Floats:
        """The sums of gradients, Hessians and rows, of shape (sites, slots, cells, 3).

        `slots` has each node's slot, or -1 if it is not asked for.
        """
        count, size = int(slots.max()) + 1, len(self.sizes) * self._cells_of_a_site
        step = max(_VALUES_AT_ONCE, count * size) // self._cells.shape[1]
        if len(slots) == len(nodes):  # the roots, which have every row
            blocks = [slice(start, start + step) for start in range(0, len(self._rows), step)]
            roots = ((_added(self._cells[rows], own[rows], size) for rows in blocks) for own in derivatives)
            sums = np.stack([reduce(iadd, parts) for parts in roots])
        else:
            asked, firsts = np.flatnonzero((slots >= 0).take(nodes)), (slots * size).astype(np.int32)

            def of_some(pairs: Integers) -> Floats:
                cells = self._cells.take(pairs % len(self._rows) if len(nodes) > 1 else pairs, axis=0)
                cells += firsts.take(nodes.take(pairs))[:, None]
                return _added(cells, derivatives.take(pairs), count * size)

            sums = reduce(iadd, (of_some(asked[start : start + step]) for start in range(0, len(asked) or 1, step)))
        return sums.reshape(count, len(self.sizes), -1, 3).swapaxes(0, 1)


def _added(cells: NDArray[np.int32], derivatives: NDArray[np.complex64], size: int) -> Floats:
    """Each row is added to each of its cells. A product with a sparse matrix makes all three sums in one pass."""
    values, ends = np.ones((len(cells), 3)), np.arange(0, cells.size + 1, cells.shape[1], dtype=np.int32)
    values[:, :2].view(complex)[:, 0] = derivatives
    sums: Floats = csc_array((np.ones(cells.size), cells.ravel(), ends), shape=(size, len(cells))) @ values
    return sums
