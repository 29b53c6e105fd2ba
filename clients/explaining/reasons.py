"""The reasons for single predictions, measured on the model itself by occlusion. This is a fedsim extension."""

from collections.abc import Callable
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from fedsim.clients.explaining.layout import Layout
from fedsim.clients.explaining.tables import Array, leading
from fedsim.toolkit.data import Feature

MOST_REMOVED = 128
_QUARTERS = np.array([NormalDist().inv_cdf(eighths / 8) for eighths in (1, 3, 5, 7)])
_TYPICAL = _QUARTERS / _QUARTERS.std()
"""Four values with a column's mean and SD. Against its mean alone, the middle of a U would have no effect."""


def typical_inputs(column: Feature) -> Array:
    """(values, inputs): each category of a column, or four numbers around its mean. No site's row is needed."""
    if column.kind == "categorical":
        count = max(len(column.categories), 1)
        return np.arange(count, dtype=np.float64)[:, None] if column.is_raw else np.eye(count, column.width)
    numbers = column.mean + column.spread * _TYPICAL if column.is_raw else _TYPICAL * bool(column.spread)
    return np.outer(numbers, np.eye(1, column.width))


def effects(scores: Callable[[Tensor], Array], x: Tensor, layout: Layout, classes: Array, table: Array) -> Array:
    """(rows, features): how much each feature raises the log-odds of each row's class, or a regression's output.

    A table's column is set against its typical values, and any other feature against its removal. Each costs a pass
    through the model, so only the `MOST_REMOVED` that lead in `table` times |x| are removed.
    """
    whole, found = _log_odds(scores(x), classes), np.zeros((len(x), layout.count))
    magnitudes = layout.magnitudes(x)
    for feature in filter(layout.columns.__contains__, layout.shuffled):
        others = (
            scores(layout.replacing(x, feature, torch.from_numpy(values)))
            for values in typical_inputs(layout.columns[feature])
        )
        found[:, feature] = np.mean([whole - _log_odds(other, classes) for other in others], axis=0)
        magnitudes[:, feature] = 0
    # A feature that the table lacks still comes before one that the row lacks.
    order = leading((table[classes] + np.finfo(np.float32).tiny) * magnitudes, MOST_REMOVED)
    for features in order.T:
        if len(rows := np.flatnonzero(magnitudes[np.arange(len(x)), features])):
            without = layout.keeping(x[rows], np.arange(layout.count) != features[rows, None])
            found[rows, features[rows]] = whole[rows] - _log_odds(scores(without), classes[rows])
    return found


def _log_odds(scores: Array, classes: Array) -> Array:
    from scipy.special import logsumexp

    if scores.shape[1] == 1:
        return scores[:, 0]
    is_own = np.arange(scores.shape[1]) == classes[:, None]
    odds: Array = scores[is_own] - logsumexp(np.where(is_own, -np.inf, scores), axis=1)
    return odds
