"""Which cells of a table of counts to withhold, so that no rare one can be had by subtraction from the totals."""

import numpy as np
from numpy.typing import NDArray

from fedsim import Floor
from fedsim.clients.statistics.base import Floats

Mask = NDArray[np.bool_]


def in_line(is_hidden: Mask, sizes: Floats) -> Mask:
    """Hide more cells if the hidden ones would follow from the line's total, or would add up to a rare count.

    `sizes` is 0 for a cell that is empty or rare, and otherwise orders the cells: the smallest goes first.
    """
    is_hidden = is_hidden.copy()
    while is_hidden.any() and not is_hidden.all():
        candidates = np.flatnonzero(~is_hidden & (sizes > 0))
        if is_hidden.sum() > 1 and (sizes[is_hidden].any() or not len(candidates)):
            break
        is_hidden[candidates[sizes[candidates].argmin()] if len(candidates) else is_hidden.argmin()] = True
    return is_hidden


def in_table(is_hidden: Mask, sizes: Floats) -> Mask:
    """Hide more cells, as `in_line` does, in a table whose row and column totals are both known."""
    is_rare, before = is_hidden & (sizes == 0), np.zeros_like(is_hidden)
    while (is_hidden != before).any():
        before = is_hidden
        for _ in "rows", "columns":
            # A cell whose other line already has a hidden one starts no further round of hiding.
            costs = sizes * np.where(is_hidden.any(axis=0), 1, sizes.max() + 1)
            is_hidden, sizes = np.array(list(map(in_line, is_hidden, costs))).T, sizes.T
    if _has_bridge(is_hidden, is_rare):
        return np.outer(is_hidden.any(axis=1), is_hidden.any(axis=0))
    return is_hidden


def _has_bridge(is_hidden: Mask, is_rare: Mask) -> bool:
    """Seen as edges between rows and columns, a hidden cell that lies on no cycle follows from the totals."""
    if min(is_hidden.any(axis=0).sum(), is_hidden.any(axis=1).sum()) < 4:  # two cycles need four lines each way
        return False
    import networkx  # it is slow to import

    graph = networkx.Graph((row, -1 - column) for row, column in np.argwhere(is_hidden).tolist())
    return any(is_rare[max(ends), -1 - min(ends)] for ends in networkx.bridges(graph))


def with_totals(counts: Floats, floor: Floor, is_hidden: Mask | None = None) -> Mask:
    """For a table whose first row is the sum of the others. `is_hidden` has cells to hide besides the rare ones."""
    is_hidden = floor.are_rare(counts) | (False if is_hidden is None else is_hidden)
    sizes = np.where(counts >= floor.min_count, counts, 0)
    top = in_line(is_hidden[0], sizes[0])
    if len(counts) == 1:
        return top[None]
    groups = counts[1:].sum(axis=1)
    small = in_line(floor.are_rare(groups), np.where(groups >= floor.min_count, groups, 0))
    return np.vstack([top, in_table(is_hidden[1:] | top | small[:, None], sizes[1:])])
