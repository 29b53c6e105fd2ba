"""The training rows of a site, or of several simulated ones end to end, and what is done to them at each level."""

from collections.abc import Sequence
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
    """What never changes: each row's site, its target, and its cell of a histogram for each column."""

    def __init__(self, bins: Sequence[NDArray[np.uint8]], targets: Sequence[NDArray[Any]], starts: Integers) -> None:
        """`bins` and `targets` have an array for each site. A column's bins are the cells from its start on."""
        self.sizes, self.y, self._starts = list(map(len, bins)), np.concatenate(targets), starts
        self.sites = np.arange(len(bins), dtype=np.int32).repeat(self.sizes)
        self._cells = np.concatenate(bins) + starts[:-1].astype(np.int32)
        self._firsts = np.arange(0, self._cells.size, self._cells.shape[1])

    def descend(self, nodes: Integers, columns: Integers, left: Integers, right: NDArray[np.bool_]) -> None:
        """One level down. For each node, `right` says which bins of its column go to the child after `left`."""
        children, firsts = left[:, None] + right, np.arange(0, right.size, right.shape[1]) - self._starts[columns]
        for own in nodes:
            entries = firsts.take(own)
            entries += self._cells.take(columns.take(own) + self._firsts)
            children.take(entries, out=own, mode="clip")

    def histograms(self, nodes: Integers, derivatives: NDArray[np.complex64], slots: Integers) -> Floats:
        """The sums of gradients, Hessians and rows, of shape (sites, slots, cells, 3).

        `slots` has each node's slot, or -1 if it is not asked for.
        """
        shape = len(self.sizes), int(slots.max()) + 1, int(self._starts[-1])
        width, total, is_asked = self._cells.shape[1], None, slots >= 0
        firsts, size = (slots * shape[2]).astype(np.int32), shape[0] * shape[1] * shape[2]
        asked, step = np.flatnonzero(is_asked.take(nodes)), max(_VALUES_AT_ONCE, size) // width
        for start in range(0, max(len(asked), 1), step):
            pairs = asked[start : start + step]
            rows = pairs % len(self.sites) if len(nodes) > 1 else pairs
            cells, values = self._cells.take(rows, axis=0), np.ones((len(pairs), 3))
            cells += (firsts.take(nodes.take(pairs)) + self.sites.take(rows) * (shape[1] * shape[2]))[:, None]
            values[:, :2].view(complex)[:, 0] = derivatives.take(pairs)
            # A product with a sparse matrix of ones makes all three sums in one pass.
            ends = np.arange(0, cells.size + 1, width, dtype=np.int32)
            sums = csc_array((np.ones(cells.size), cells.ravel(), ends), shape=(size, len(pairs))) @ values
            total = sums if total is None else total + sums
        return np.asarray(total).reshape(*shape, 3)
