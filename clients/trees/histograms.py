"""What a site does with its rows at each level of a tree. `nodes` has each row's node in each tree that is growing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.clients.statistics.base import Floats
from fedsim.clients.trees.columns import Integers

_CELLS_AT_ONCE = 2**16
"""Their indices and values stay in the cache."""


def descend(
    nodes: Integers, bins: NDArray[np.uint8], columns: Integers, left: Integers, right: NDArray[Any]
) -> Integers:
    """One level down. For each node, `right` says which bins of its column go to the child after `left`."""
    own_bins = bins.take(columns.take(nodes) + np.arange(0, bins.size, bins.shape[1]))
    children: Integers = left.take(nodes) + right.take(nodes * right.shape[1] + own_bins)
    return children


def histograms(
    nodes: Integers, bins: NDArray[np.uint8], derivatives: NDArray[np.float32], slots: Integers, starts: Integers
) -> tuple[Floats, Floats]:
    """The sums of the derivatives, of shape (slots, cells, 2), and the counts of rows, of shape (slots, cells).

    `slots` has each node's slot, or -1 if it is not asked for. A column's bins are the cells from its start on.
    """
    count, cells, width = int(slots.max()) + 1, int(starts[-1]), bins.shape[1]
    # As complex numbers, both derivatives are added in one pass.
    sums, rows, pairs = np.zeros(count * cells, complex), np.zeros(count * cells), derivatives.view(np.complex64)
    step = max(_CELLS_AT_ONCE // width, 1)
    for firsts, own in zip((slots * cells).take(nodes), pairs, strict=True):
        asked = (firsts >= 0).nonzero()[0]
        for block in (asked[start : start + step] for start in range(0, len(asked), step)):
            indices = bins.take(block, axis=0) + starts[:-1]
            indices += firsts.take(block)[:, None]
            np.add.at(sums, indices.ravel(), own.take(block).astype(complex).repeat(width))
            np.add.at(rows, indices.ravel(), 1.0)
    return sums.view(np.float64).reshape(count, cells, 2), rows.reshape(count, cells)
