"""Estimates of the items' worth that respect a partial order. `above[i, j]` says that i is worth more than j."""

import numpy as np
from numpy.typing import NDArray

Order = NDArray[np.bool_]
"""A partial order, which is transitive and has no cycle."""
Worth = NDArray[np.float64]

EXACT_UP_TO = 16
_BURN_IN, _SWEEPS = 100, 500


def topological(above: Order) -> Worth:
    """d, d - 1, ..., 1, each for the first item with nothing left above it."""
    worth, waiting = np.zeros(len(above)), above.sum(axis=0)
    for value in range(len(above), 0, -1):
        item = np.flatnonzero((waiting == 0) & (worth == 0))[0]
        worth[item], waiting = value, waiting - above[item]
    return worth


def centroid(above: Order, rng: np.random.Generator) -> Worth:
    """The centre of gravity of the points of the unit cube that respect the order.

    That body is a product over the order's connected pieces, so it is exact wherever a piece is small enough.
    """
    from scipy.sparse.csgraph import connected_components

    worth, (count, pieces) = np.full(len(above), 0.5), connected_components(above, directed=False)
    for items in (np.flatnonzero(pieces == piece) for piece in range(count)):
        own = above[np.ix_(items, items)]
        if len(items) > 1:
            worth[items] = exact_centroid(own)[0] if len(items) <= EXACT_UP_TO else sampled_centroid(own, rng)
    return worth


def exact_centroid(above: Order) -> tuple[Worth, int]:
    """The centroid, and the number of total orders that agree. Each such order is a simplex of the same volume.

    An order is built from the bottom. A subset, as a bit mask, counts the ways to reach it and the ways to finish.
    """
    size = len(above)
    bits = 1 << np.arange(size)
    below, subsets, moves = above @ bits, np.zeros(1, np.int64), []
    reaching, finishing = np.zeros((2, 1 << size), np.int64)
    reaching[0] = finishing[-1] = 1
    for _ in range(size):
        indices, items = np.nonzero(subsets[:, None] & (below | bits) == below)
        before, after = subsets[indices], subsets[indices] | bits[items]
        np.add.at(reaching, after, reaching[before])
        moves.append((before, items, after))
        subsets = np.unique(after)
    ranks = np.zeros(size, np.int64)
    for rank, (before, items, after) in reversed(list(enumerate(moves, start=1))):
        np.add.at(finishing, before, finishing[after])
        np.add.at(ranks, items, rank * reaching[before] * finishing[after])
    return ranks / ((size + 1) * reaching[-1]), int(reaching[-1])


def sampled_centroid(above: Order, rng: np.random.Generator) -> Worth:
    """Gibbs sampling. Items of which none lies directly above another are independent, and are redrawn at once."""
    import networkx

    direct = above & ~(above.astype(np.float32) @ above > 0)
    colours = networkx.greedy_color(networkx.from_numpy_array(direct))
    groups = [[item for item in sorted(colours) if colours[item] == each] for each in sorted(set(colours.values()))]
    neighbours = [(np.array(items), direct[items], direct.T[items]) for items in groups]
    worth, total = topological(above) / (len(above) + 1), np.zeros(len(above))
    for sweep in range(_BURN_IN + _SWEEPS):
        for items, lower, upper in neighbours:
            low, high = (lower * worth).max(axis=1), 1 - (upper * (1 - worth)).max(axis=1)
            worth[items] = low + (high - low) * rng.random(len(items))
        total += worth * (sweep >= _BURN_IN)
    return total / _SWEEPS
