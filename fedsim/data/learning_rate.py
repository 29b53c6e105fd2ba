"""The default learning rate of SGD on a table, which must be stable whatever its columns hold."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.features import TEXT_LENGTH
from fedsim.data.preparation import Preparation
from fedsim.data.summaries import Holdings
from fedsim.scenario.schema import Settings

_HIGHEST = 0.1
_TIMES_CURVATURE = {"classification": 3.0, "regression": 0.7}
"""The rate times the largest curvature that the columns could give. A squared error diverges where that passes 2."""
_USUAL_BATCH = 10
_ENOUGH_ROWS = 250


def stable_rate(
    preparation: Preparation, x: NDArray[Any], y: NDArray[Any], holdings: Holdings, settings: Settings
) -> float:
    """`x` and `y` begin with the rows of `holdings`, in that order."""
    train = settings.train
    # The curvature is at most a row's mean squared length, and reaches that where the columns are all correlated.
    # Scaling has fixed that length, so no summary is needed: each column adds about 1, as the bias does.
    length = 1 + sum(TEXT_LENGTH**2 if feature.kind == "text" else 1 for feature in preparation.features)
    rows = holdings.count("training rows", len(holdings.rows))
    batch = preparation.rows_per_client if train.batch_size == "full" else train.batch_size
    rate = min(_HIGHEST, _TIMES_CURVATURE[preparation.task] / length) * min(batch / _USUAL_BATCH, 1) ** 0.5
    # Few rows are too few to validate on. Shorter steps keep the model from fitting their noise, as a ridge would.
    rate = min(rate, _TIMES_CURVATURE[preparation.task] / length * rows / _ENOUGH_ROWS)
    # A cross-entropy's gradient is bounded, and so is a private step. Only a squared error explodes on one long row.
    if preparation.task == "regression" and not (settings.privacy and settings.privacy.level):
        rate = min(rate, batch / _longest_rows(x, y, holdings))
    return float(f"{rate * (1 - train.momentum):.2g}")


def _longest_rows(x: NDArray[Any], y: NDArray[Any], holdings: Holdings) -> float:
    """A rough bound on any row's squared length, from each client's sum of fourth powers, as a power of two."""
    rows, pool = len(holdings.rows), holdings.pool
    squares = np.einsum("ij,ij->i", x[:rows], x[:rows]).astype(np.float64) + np.square(y[:rows], dtype=np.float64) + 1
    sums, sizes = np.bincount(holdings.owners, np.square(squares)), np.bincount(holdings.owners)
    largest = sums[sizes >= (pool.floor.min_count if pool.floor else 1)].max(initial=1.0)
    exponents = pool.categories("size of the longest rows", {str(round(math.log2(largest) / 2)): 1})
    pool.settle()
    return float(2 ** max(map(int, exponents)))
