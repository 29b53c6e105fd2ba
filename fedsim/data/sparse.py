"""A table's prepared rows, where most of the inputs are the zeros of hashed text."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from fedsim.data.features import Feature
from fedsim.data.indices import Indices
from fedsim.data.mapping import Array
from fedsim.data.table import Table


class SparseInputs:
    """The texts are held sparse and the other columns dense. Rows are made dense as they are read."""

    def __init__(
        self, features: Sequence[Feature], table: Table, rows: Indices, dtype: str, withheld: Mapping[str, Indices]
    ) -> None:
        starts = [0, *accumulate(feature.width for feature in features)]
        self.row_shape: tuple[int, ...] = (starts[-1],)
        self._dense: dict[int, Array] = {}
        self._texts = {}
        for start, feature in zip(starts, features, strict=False):
            if feature.kind == "text":
                self._texts[start] = feature.hashed(table, rows).astype(dtype)
            else:
                self._dense[start] = np.zeros((len(rows), feature.width), dtype)
                feature.encode(table, rows, self._dense[start], withheld.get(feature.name))

    @property
    def arrays(self) -> list[Array]:
        sparse = (array for text in self._texts.values() for array in (text.data, text.indices, text.indptr))
        return [*self._dense.values(), *sparse]

    def take(self, rows: Indices, dtype: str) -> Array:
        x = np.zeros((len(rows), *self.row_shape), dtype)
        for start, values in self._dense.items():
            x[:, start : start + values.shape[1]] = values[rows]
        for start, text in self._texts.items():
            own = text[rows].tocoo()
            x[own.row, start + own.col] = own.data
        return x

    def survey(self, rows: Indices) -> None:
        """The rows are at hand, so reading them again is cheap."""
