"""The inputs as the trees see them, and the bin that each value falls in."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim import Preprocessor
from fedsim.clients.statistics.base import Floats

Integers = NDArray[np.int64]

MOST_BINS = 255
"""The most bins of a column. With bin 0, which holds missing values, a bin's number fits in a byte."""


class Column(NamedTuple):
    name: str
    categories: list[str] | None
    """None for a number or a date."""


def columns_of(preparation: Preprocessor) -> list[Column]:
    """The model's input columns. An array's columns are named by their index."""
    if not preparation.features:
        return [Column(f"x{index}", None) for index in range(math.prod(preparation.shape))]
    return [Column(each.name, each.categories if each.kind == "categorical" else None) for each in preparation.features]


def category_starts(columns: list[Column]) -> Integers:
    """Each column's start in a list of all categories, then that list's length. A column's first entry is "missing"."""
    return np.cumsum([0, *(len(column.categories or ()) + 1 for column in columns)])


class Binning:
    """Each column's bins. A column of numbers has its cuts, and one of categories the bin of each entry.

    Numbers are compared in float32, as XGBoost compares them.
    """

    def __init__(self, columns: list[Column], packed: NDArray[np.float32]) -> None:
        """`packed` has the length of each column's table, and then the tables."""
        self.is_categorical = np.array([column.categories is not None for column in columns])
        self.tables = np.split(packed[len(columns) :], packed[: len(columns) - 1].astype(np.int64).cumsum())
        kinds = zip(self.tables, self.is_categorical, strict=True)
        self.sizes = np.array(
            [int(table.max()) + 1 if is_categorical else len(table) + 2 for table, is_categorical in kinds]
        )
        """Each column's number of bins, including the bin for missing values."""
        self.starts = np.concatenate([[0], self.sizes.cumsum()])
        """Where each column's bins begin among the cells of a histogram, and then the number of cells."""

    @staticmethod
    def pack(tables: list[Floats]) -> NDArray[np.float32]:
        return np.concatenate([list(map(len, tables)), *tables]).astype(np.float32)

    def of(self, x: Floats) -> NDArray[np.uint8]:
        """The bin of each value."""
        bins = np.empty(x.shape, np.uint8)
        for index, (table, values) in enumerate(zip(self.tables, x.T, strict=True)):
            if self.is_categorical[index]:
                bins[:, index] = table[category_entries(values)]
            else:
                single = values.clip(-1e38, 1e38).astype(np.float32)
                bins[:, index] = np.where(np.isnan(values), 0, table.searchsorted(single, "right") + 1)
        return bins


def category_entries(values: Floats) -> Integers:
    """0 for a missing value or an unnamed category, and otherwise the category's index plus 1."""
    entries: Integers = np.nan_to_num(values, nan=-1).astype(np.int64) + 1
    return entries
