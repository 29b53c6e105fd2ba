"""Importance tables: a row for each class and a column for each feature."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Inputs = Any
"""(rows, inputs), as an array or as scipy's `csr_array`."""


def normalise(values: Array, empty: Array | float | None = None) -> Array:
    """Norm(v) = |v| / sum |v| along the last axis. A row of zeros becomes `empty`, by default uniform."""
    sizes = np.abs(values, dtype=np.float64)
    totals = sizes.sum(axis=-1, keepdims=True)
    is_empty = totals == 0  # not so for NaN, which must show
    return np.where(is_empty, 1 / sizes.shape[-1] if empty is None else empty, sizes / np.where(is_empty, 1, totals))


def mix(table: Array, other: Array, share: float) -> Array:
    return (1 - share) * table + share * other


def jsd(p: Array, q: Array) -> Array:
    """The Jensen-Shannon divergence along the last axis, in nats."""
    from scipy.special import rel_entr

    middle = (p + q) / 2
    divergence: Array = (rel_entr(p, middle) + rel_entr(q, middle)).sum(axis=-1) / 2
    return divergence.clip(min=0)


def drifts(tables: Array, counts: Array | None = None) -> Array:
    """Each client's mean divergence from the mean table; their mean is the EDI.

    `tables` is (clients, classes, features). `counts` says which classes count for each client, by default all.
    """
    counts = np.ones(tables.shape[:2], bool) if counts is None else counts
    mean = (tables * counts[..., None]).sum(axis=0) / counts.sum(axis=0).clip(min=1)[:, None]
    by_client: Array = (jsd(tables, mean) * counts).sum(axis=1) / counts.sum(axis=1).clip(min=1)
    return by_client


def leading(values: Array, count: int) -> Array:
    """Return the indices of the largest values along the last axis, largest first. The earlier index wins a tie."""
    return np.argsort(-values, axis=-1, kind="stable")[..., :count]


def leanings(table: Array, directions: Array) -> Array:
    """A site's vote on the directions, as (weight, signed weight). Votes add up. A row that is uniform has none."""
    weights = table * (np.ptp(table, axis=1, keepdims=True) > 0) if table.shape[1] > 1 else table
    return np.stack([weights, weights * directions])


def example_maps(class_rows: Array, magnitudes: Array) -> Array:
    """Norm(A[c] * |x|), given A[c] for each example's predicted class c. One with nothing to show stays zero."""
    return normalise(class_rows * magnitudes, empty=0.0)
