"""Arithmetic for the metrics of many clients at once. Their rows lie one client after another."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Sizes = NDArray[np.int64]


def owners_of(sizes: Sizes) -> Sizes:
    return np.repeat(np.arange(len(sizes)), sizes)


def sums_of(values: Any, sizes: Sizes) -> Floats:
    return np.asarray(np.bincount(owners_of(sizes), values, len(sizes)), np.float64)


def ratio(above: Any, below: Any) -> Floats:
    """NaN where there is nothing to divide by."""
    return np.asarray(np.divide(above, below, out=np.full(np.shape(below), np.nan), where=below > 0))
