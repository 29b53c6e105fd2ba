"""Cells of new rows that are unlike any that the model was trained on, judged by the stored preparation alone."""

import math
from collections.abc import Sequence

import numpy as np

from fedsim.common.errors import brief
from fedsim.data.features import Feature
from fedsim.data.spelling import name_key
from fedsim.data.table import ABSENT, Table
from fedsim.data.totals import Mask

_FAR = 6
"""Standard deviations from the training rows' mean."""


def find_unfamiliar(table: Table, features: Sequence[Feature]) -> dict[int, str]:
    """By row, what is unfamiliar about it."""
    found: dict[int, list[str]] = {}
    has_value = np.full(len(table), not features)
    for feature in features:
        is_empty, is_odd, problem = _judge(table, feature)
        has_value |= ~is_empty
        texts = table.texts(name_key(feature.name)) if is_odd.any() else []
        for row in _rows(is_odd):
            found.setdefault(row, []).append(f"{feature.name}: {brief(texts[row])} {problem}")
    described = {row: "; ".join(problems) for row, problems in found.items()}
    return described | dict.fromkeys(_rows(~has_value), "every input is missing")


def _rows(is_so: Mask) -> list[int]:
    return list(map(int, np.flatnonzero(is_so)))


def _judge(table: Table, feature: Feature) -> tuple[Mask, Mask, str]:
    """Which cells are empty, which are odd, and what is odd about those."""
    key = table.key(feature.name, "the model needs")
    if feature.kind == "text":
        return np.array([not text for text in table.texts(key)], bool), np.zeros(len(table), bool), ""
    if feature.kind == "categorical":
        is_empty, places = feature.places_of(table)
        return is_empty, (places == ABSENT) & ~is_empty, "is no category that the model knows"
    values = table.measurements(key, feature.kind).values
    is_far = np.abs(values - feature.mean) > _FAR * feature.spread + 1e-6 * abs(feature.mean)
    # Zeros and ones have just this variance. A rare one lies far from their mean, and is no odd value.
    if math.isclose(feature.spread**2, feature.mean * (1 - feature.mean), rel_tol=0.02) and feature.spread:
        is_far &= ~np.isin(values, (0, 1))
    return np.isnan(values), is_far, "is far from the training rows' values"
