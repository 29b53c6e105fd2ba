"""The default learning rate of SGD on a table, which must be stable whatever its columns hold."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.features import TEXT_LENGTH
from fedsim.data.preparation import Preparation
from fedsim.data.summaries import Holdings
from fedsim.scenario.schema import Settings

_USUAL_RATE, _RATE_AT_SITES = 0.1, 0.03
_TIMES_CURVATURE = {"classification": 3.0, "regression": 0.7}
"""The rate times the largest curvature that the columns could give. A squared error diverges where that passes 2."""
_USUAL_BATCH = 10
_ENOUGH_ROWS = 250


def stable_rate(
    preparation: Preparation, x: NDArray[Any], y: NDArray[Any], holdings: Holdings, settings: Settings
) -> float:
    """`x` and `y` begin with the rows of `holdings`, in that order."""
    train, rows = settings.train, holdings.count("training rows", len(holdings.rows))
    batch = preparation.rows_per_client if train.batch_size == "full" else train.batch_size
    # The curvature is at most a row's mean squared length, and reaches that where the columns are all correlated.
    # Scaling has fixed that length, so no summary is needed: each column adds about 1, as the bias does.
    length = 1 + sum(TEXT_LENGTH**2 if feature.kind == "text" else 1 for feature in preparation.features)
    # Few rows cannot tell a good round from a bad one. Shorter steps keep the model from fitting their noise.
    rate = _TIMES_CURVATURE[preparation.task] / length * min(rows / _ENOUGH_ROWS, 1)
    # A softmax is flatter with more classes, each of which also has fewer rows to be learnt from.
    highest = _USUAL_RATE * min(max(len(preparation.classes) / 2, 1), 3)
    if holdings.pool.floor:  # natural sites differ, and drift apart by as much as each trains in a round
        steps = train.steps or train.epochs * preparation.rows_per_client / batch
        highest *= min(max(3 / steps, _RATE_AT_SITES / _USUAL_RATE), 1)
    rate = min(rate, highest) * math.sqrt(min(batch / _USUAL_BATCH, 1))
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
