"""A warning about a column that holds the answer."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.features import Feature
from fedsim.data.indices import Indices
from fedsim.data.labels import Labels
from fedsim.data.spelling import name_key
from fedsim.data.table import Table

logger = logging.getLogger("fedsim")

_FEWEST_ROWS, _MOST_ROWS = 20, 10_000


def audit(table: Table, features: list[Feature], labels: Labels, training: Indices) -> None:
    if len(training) < _FEWEST_ROWS:
        return
    rows = training[:: -(-len(training) // _MOST_ROWS)]
    for feature in features:
        if feature.kind not in ("numeric", "categorical"):
            continue
        key, is_numeric = name_key(feature.name), feature.kind == "numeric"
        column: NDArray[Any] = table.measurements(key).values if is_numeric else table.categories(key).codes
        if _gives_away(column[rows], is_numeric, labels.values[rows], labels.task == "regression"):
            message = "%s: column %r gives the label away. If so, list it under data.drop."
            logger.warning(message, table.origin, feature.name)


def _gives_away(values: NDArray[Any], is_numeric: bool, y: NDArray[Any], is_regression: bool) -> bool:
    """Whether this column alone leaves under 1% of the error of ignoring every column."""
    codes = np.unique(values, return_inverse=True)[1]
    sizes = np.bincount(codes)
    is_coarse = len(sizes) <= len(values) / 5
    if is_regression:
        if is_coarse and (y - (np.bincount(codes, y) / sizes)[codes]).var() < 0.01 * y.var():
            return True
        can_correlate = is_numeric and len(sizes) > 1 and y.var() > 0 and not np.isnan(values).any()
        return bool(can_correlate and np.corrcoef(values, y)[0, 1] ** 2 > 0.99)
    baseline = len(y) - np.bincount(y).max()
    if baseline < 5:
        return False
    if is_coarse:
        pairs, counts = np.unique(y * len(sizes) + codes, return_counts=True)
        best = np.zeros(len(sizes), np.int64)
        np.maximum.at(best, pairs % len(sizes), counts)
        return bool(len(y) - best.sum() <= 0.01 * baseline)
    # Sorted by a column that separates the classes, the label changes only between them.
    return bool(is_numeric and np.count_nonzero(np.diff(y[np.argsort(values, kind="stable")])) < len(np.unique(y)))
