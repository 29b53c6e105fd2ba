"""The inputs as the trees see them, and the bin that each value falls in."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim import Preprocessor
from fedsim.clients.statistics.base import Floats

Integers = NDArray[np.int64]

MOST_BINS = 255
"""Of a column. With bin 0, which holds its gaps, a bin's number fits in a byte."""


class Column(NamedTuple):
    name: str
    categories: list[str] | None
    """None for a number or a date."""


def columns_of(preparation: Preprocessor) -> list[Column]:
    """An array's values are named by their index."""
    if not preparation.features:
        return [Column(f"x{index}", None) for index in range(math.prod(preparation.shape))]
    return [Column(each.name, each.categories if each.kind == "categorical" else None) for each in preparation.features]


def category_starts(columns: list[Column]) -> Integers:
    """Where each column begins in a list of all the categories, and then its length. Each has a gap's entry first."""
    return np.cumsum([0, *(len(column.categories or ()) + 1 for column in columns)])


def bins_of(x: Floats, columns: list[Column], cuts: NDArray[np.float32], category_bins: Integers) -> NDArray[np.uint8]:
    """The bin of each cell. `cuts` has a row for each column, filled up with infinity.

    Numbers are compared in float32, as XGBoost compares them.
    """
    bins, starts = np.empty(x.shape, np.uint8), category_starts(columns)
    for index, column in enumerate(columns):
        values = x[:, index]
        if column.categories is None:
            single = values.clip(-1e38, 1e38).astype(np.float32)
            bins[:, index] = np.where(np.isnan(values), 0, cuts[index].searchsorted(single, "right") + 1)
        else:
            bins[:, index] = category_bins[starts[index] + category_entries(values)]
    return bins


def category_entries(values: Floats) -> Integers:
    """0 for a gap and for a category that is not named, and else 1 more than the category's index."""
    entries: Integers = np.nan_to_num(values, nan=-1).astype(np.int64) + 1
    return entries
