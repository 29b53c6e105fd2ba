"""The inputs of a table, prepared as they are read, so that large ones are never copied."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedsim.data import lazy, mapping
from fedsim.data.indices import Indices
from fedsim.data.lazy import LazyArray, Survey
from fedsim.data.mapping import Array
from fedsim.data.partitioners import group_rows
from fedsim.data.pixels import find_whites, holds_bytes
from fedsim.data.sheet import Sheet

_ABOUT_FORM = frozenset(
    {"shape", "dtype", "ndim", "device", "layout", "requires_grad", "is_cpu", "is_sparse", "nbytes", "itemsize"}
    | {"__len__", "size", "dim", "numel", "element_size", "is_floating_point", "is_complex"}
)


def raw_type(own: np.dtype[Any], precision: str) -> str:
    """Whole numbers stay whole, in a type that torch can index with. Masks are large, so bytes stay bytes."""
    if own.kind == "f":
        return precision
    return own.name if own.name in ("bool", "uint8") else "int64"


class Readable(Protocol):
    """What deferred rows are read from."""

    row_shape: tuple[int, ...]

    @property
    def arrays(self) -> list[Array]:
        """All that another machine needs of the rows."""

    def take(self, rows: Indices, dtype: str) -> Array:
        """A copy that may be written to."""

    def survey(self, rows: Indices) -> Survey | None:
        """Summarise these rows if they are slow to read. Otherwise give None."""


class Inputs:
    """The sheets' `x` as one run of rows. Images of 8 or 16 bits are scaled to [0, 1]."""

    def __init__(self, sheets: Sequence[Sheet], trained: int | None = None, as_format_1: bool = False) -> None:
        """`trained` is the depth of a finished run's images. Format 1 scaled only whole numbers from 0 to 255."""
        filled = [sheet for sheet in sheets if sheet.rows]
        parts = [(sheet.x, sheet.rows_of_x) for sheet in filled if sheet.x is not None]
        self._as_format_1 = as_format_1
        self._are_lazy = any(isinstance(x, LazyArray) for x, _ in parts)
        # Decoding is slow, so images are kept if they take no more room than inputs that are converted at once.
        are_few = sum(math.prod(x.shape) * x.dtype.itemsize for x, _ in parts) <= 4 * mapping.LARGE
        self._parts = [(x.whole if are_few and isinstance(x, LazyArray) else x, kept) for x, kept in parts]
        self._starts = np.cumsum([0, *(sheet.rows for sheet in filled)])
        self.row_shape: tuple[int, ...] = self._parts[0][0].shape[1:]
        self.depth: int | None = None
        self._own_type = np.result_type(*self.arrays) if filled[0].is_raw else None
        if filled[0].is_raw:
            self._whites = [1] * len(filled)
        elif len(self.row_shape) == 3 and not as_format_1:
            self.depth, self._whites = find_whites(filled, trained)
        else:
            self._whites = [255 if holds_bytes(sheet) else 1 for sheet in filled]

    def type_under(self, precision: str) -> str:
        return precision if self._own_type is None else raw_type(self._own_type, precision)

    @property
    def should_stay(self) -> bool:
        """Whether to leave the rows where they are. Whole numbers in memory are converted once, which is quicker."""
        is_large = int(self._starts[-1]) * math.prod(self.row_shape) > mapping.LARGE
        return is_large and (self._are_lazy or any(lazy.is_mapped(x) or x.dtype.kind == "f" for x, _ in self._parts))

    @property
    def arrays(self) -> list[Array]:
        return [array for x, _ in self._parts for array in (x.packed() if isinstance(x, LazyArray) else [x])]

    def survey(self, rows: Indices) -> Survey | None:
        # A stored run of format 1 has the digest and the spread that reading all the values gives.
        surveys = [(x.survey(), kept) for x, kept in self._parts if isinstance(x, LazyArray) and not self._as_format_1]
        if len(surveys) < len(self._parts):
            return None
        of_parts = ([values if kept is None else values[kept] for values in own] for own, kept in surveys)
        return Survey(*(np.concatenate(values)[rows] for values in zip(*of_parts, strict=True)))

    def take(self, rows: Indices, dtype: str) -> Array:
        if len(self._parts) == 1:
            return np.require(self._of_part(0, rows), dtype, ["C", "W"])
        found, parts = np.empty((len(rows), *self.row_shape), dtype), np.searchsorted(self._starts, rows, "right") - 1
        for indices in group_rows(parts):
            part = parts[indices[0]]
            found[indices] = self._of_part(part, rows[indices] - self._starts[part])
        return found

    def _of_part(self, part: int, rows: Indices) -> Array:
        x, kept = self._parts[part]
        found = lazy.gather(x, rows if kept is None else kept[rows])
        return found if self._whites[part] == 1 else np.divide(found, self._whites[part], dtype=np.float32)


@dataclass(frozen=True)
class Deferred:
    """Some of those rows in an order, and what is still to be done to them. A slice of it is an array."""

    inputs: Readable
    rows: Indices
    precision: str
    finish: Callable[[Array], None]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: slice | Indices) -> Array:
        x = self.inputs.take(self.rows[indices], self.precision)
        self.finish(x)
        return x

    def tensor(self) -> Tensor:
        shell = torch.tensor(torch.nan).to(getattr(torch, self.precision)).expand(len(self), *self.inputs.row_shape)
        tensor = shell.as_subclass(_DeferredTensor)
        tensor.source = self
        return tensor


def in_blocks(x: Array | Deferred, rows: int | None = None) -> Iterator[tuple[slice, Array]]:
    """All the rows, or the first so many, a few megabytes at a time."""
    rows = len(x) if rows is None else rows
    for span in mapping.spans(rows, x[:1].shape[1:]):
        span = slice(span.start, min(span.stop, rows))
        yield span, x[span]


def selected(tensor: Tensor, indices: Indices) -> Tensor | None:
    """Some rows of inputs that are prepared as they are read, still unread. None for any other tensor."""
    if not isinstance(tensor, _DeferredTensor):
        return None
    return replace(tensor.source, rows=tensor.source.rows[indices]).tensor()


def values_behind(tensor: Tensor) -> Sequence[Tensor | Array]:
    """The tensor itself, or the arrays that it reads from."""
    return tensor.source.inputs.arrays if isinstance(tensor, _DeferredTensor) else [tensor]


def stand_in(tensor: Tensor) -> Tensor:
    """What to digest for a tensor: itself or, if its rows are slow to read, the digest that each of them has."""
    survey = tensor.source.inputs.survey(tensor.source.rows) if isinstance(tensor, _DeferredTensor) else None
    return tensor if survey is None else torch.from_numpy(survey.digests)


class _DeferredTensor(Tensor):
    """It has a tensor's form and no values. Indexing its rows reads those; any other use first reads them all."""

    source: Deferred

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if (function.__self__.__name__ if name == "__get__" else name) in _ABOUT_FORM:
                return function(*args, **kwargs)
            if name == "index_select" and len(args) == 3 and args[1] == 0:
                return args[0]._rows(args[2])
            if name == "__getitem__" and isinstance(args[0], cls) and _names_rows(args[1]):
                return args[0]._rows(args[1])
            is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            if is_in_place and isinstance(args[0], cls):
                raise TypeError("these rows are too large to copy, and so cannot be written to")
            return function(*_whole(args), **{key: _whole(value) for key, value in kwargs.items()})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Deferred.tensor, (self.source,)

    def _rows(self, index: Any) -> Tensor:
        if isinstance(index, slice):
            return torch.from_numpy(self.source[index])
        indices = np.asarray(index)
        indices = np.flatnonzero(indices) if indices.dtype == bool else indices.astype(np.int64, copy=False)
        return torch.from_numpy(self.source[indices.reshape(-1)]).reshape(*indices.shape, *self.shape[1:])


def _names_rows(index: object) -> bool:
    if isinstance(index, Tensor | np.ndarray):
        return index.ndim == 1 or "bool" not in str(index.dtype)
    return type(index) in (int, slice) or (isinstance(index, list) and all(type(item) is int for item in index))


def _whole(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_whole(item) for item in value)
    if not isinstance(value, _DeferredTensor):
        return value
    return value._rows(slice(None))
