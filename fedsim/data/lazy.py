"""Rows that are made only when they are read, such as images that are decoded from their files."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fedsim.data import mapping
from fedsim.data.indices import Indices
from fedsim.data.mapping import Array


class Survey(NamedTuple):
    """What a run needs to know of each row before it trains, so that one reading of the rows is enough."""

    sums: NDArray[np.float64]
    """(rows, channels), of the values as a model is given them before they are normalised."""
    squares: NDArray[np.float64]
    """(rows, channels), of the differences from the mean of that row and channel."""
    digests: NDArray[np.uint8]


class LazyArray(ABC):
    """It stands in for the array of a sheet's inputs."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.whole, dtype, copy=copy)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def whole(self) -> Array:
        """All the rows, which are then kept."""
        return self.take(np.arange(len(self)))

    @abstractmethod
    def take(self, rows: Indices) -> Array: ...

    @abstractmethod
    def survey(self) -> Survey:
        """The first call reads every row, and so refuses any that is damaged."""

    @abstractmethod
    def packed(self) -> list[Array]:
        """Arrays that from now on hold all that it reads, so that it can go to a machine that lacks the files."""

    @property
    @abstractmethod
    def is_mapped(self) -> bool: ...


def blocks(x: Array | LazyArray) -> Iterator[Array]:
    if isinstance(x, LazyArray):
        return (x.take(np.arange(*span.indices(len(x)))) for span in mapping.spans(len(x), x.shape[1:]))
    return mapping.blocks(x)


def gather(x: Array | LazyArray, rows: Indices) -> Array:
    return x.take(rows) if isinstance(x, LazyArray) else mapping.gather(x, rows)


def is_mapped(x: Array | LazyArray) -> bool:
    return x.is_mapped if isinstance(x, LazyArray) else mapping.is_mapped(x)
