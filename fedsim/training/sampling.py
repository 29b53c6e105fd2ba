"""Batches drawn with replacement, for a client whose round is one step and no pass over its rows."""

import numpy as np

from fedsim.data.rows import ClientData, Indices, Rows
from fedsim.training.batches import vary


def count_rows(data: ClientData) -> int:
    """`len(data.train)`, without gathering the rows."""
    return len(data._located()[1])


def draw_rows(data: ClientData, places: Indices, size: int | None, rng: np.random.Generator) -> Rows:
    """`size` of the training rows at `places`, or all of those. Only the rows drawn are gathered."""
    pool, own = data._located()
    if size is None:
        return pool.take(own[places])
    batch = pool.take(own[places[rng.integers(len(places), size=size)]])
    return vary(batch, rng.integers(2**31, size=size), data.augment) if data.augment else batch
