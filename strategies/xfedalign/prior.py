"""The server's mathematics: from the sites' uploads to one table."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from fedsim.clients.explaining.tables import Array, mix, normalise

Rule = Literal["median", "mean", "uniform"]


def warmed(beta: float, warmup: int, round: int) -> float:
    return beta * min(1, round / warmup) if warmup else beta


def combine(uploads: Sequence[Array], rule: Rule) -> Array:
    """The median or mean of each entry, over uploads whose rows are normalised. Sorting makes their order moot."""
    middle = np.median if rule == "median" else np.mean
    by_class = (np.sort(normalise(np.stack(rows), empty=0.0), axis=0) for rows in zip(*uploads, strict=True))
    return np.stack([middle(rows, axis=0) for rows in by_class])


def next_prior(prior: Array, uploads: Sequence[Array], beta: float, rule: Rule = "median") -> Array:
    """Pi <- Norm((1 - beta) median_i S_i + beta Pi). A row that would be all zero keeps its old value."""
    if rule == "uniform" or not uploads:
        return prior
    return normalise(mix(combine(uploads, rule), prior, beta), empty=prior)


def coarsen(table: Array, image: tuple[int, int], side: int) -> Array:
    """Each pixel as the mean of its square of side x side."""
    down, across = np.indices(image) // side
    square = (down * (across.max() + 1) + across).ravel()
    means: Array = np.stack([np.bincount(square, row) / np.bincount(square) for row in table])
    return means[:, square]
