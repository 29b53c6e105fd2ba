"""Row numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
"""A numpy array of row indices, as int64."""


def stable_order(keys: NDArray[Any]) -> Indices:
    """A stable argsort. numpy sorts 16-bit keys by radix, several times as fast, and most keys here are that small."""
    is_small = keys.dtype.kind in "iu" and len(keys) and keys.min() >= -(2**15) and keys.max() < 2**15
    return np.argsort(keys.astype(np.int16) if is_small else keys, kind="stable")
