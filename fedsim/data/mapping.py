"""Reading arrays that may be mapped from disk, without their pages piling up in this process's memory."""

import math
import mmap
from collections.abc import Iterator
from itertools import pairwise
from typing import IO, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

Array = NDArray[Any]

LARGE = 2**26
"""Inputs of more values than this, which are 256 MiB in float32, stay where they are."""
_VALUES_AT_ONCE = 2**21
_KEPT_BYTES = 2**29
"""A mapping up to this size keeps the pages that have been read. A larger one gives them back."""
_TOUCHED_BYTES = 2**26
_BYTES_PER_FAULT = 2**21
"""The most that a system maps in when one byte is read."""


class _Transient(mmap.mmap):
    """It gives its pages back whatever its size, because it may be one of many."""


def map_file(file: IO[bytes]) -> Array:
    """Its bytes, which can still be read once it is closed."""
    mapping = _Transient(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray(len(mapping), np.uint8, mapping)


def spans(rows: int, row_shape: tuple[int, ...]) -> Iterator[slice]:
    """The rows in runs of a few megabytes."""
    step = max(_VALUES_AT_ONCE // max(math.prod(row_shape), 1), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def blocks(x: Array) -> Iterator[Array]:
    for span in spans(len(x), x.shape[1:]):
        yield x[span]
        give_back(x[span])


def gather(x: Array, rows: NDArray[np.int64]) -> Array:
    """`x[rows]`."""
    if not len(rows) or _transient_mapping(x) is None:
        return x.take(rows, axis=0) if x.flags.c_contiguous and x.flags.aligned else x[rows]
    order, found = np.argsort(rows), np.empty((len(rows), *x.shape[1:]), x.dtype)
    ascending, row_bytes = rows[order], x[:1].nbytes
    touched = np.minimum(np.diff(ascending, prepend=ascending[0]) * row_bytes, _BYTES_PER_FAULT + row_bytes)
    cuts = np.flatnonzero(np.diff(np.cumsum(touched) // _TOUCHED_BYTES)) + 1
    for start, end in pairwise([0, *cuts.tolist(), len(rows)]):
        found[order[start:end]] = x[ascending[start:end]]
        give_back(x[ascending[start] : ascending[end - 1] + 1])
    return found


def is_mapped(x: Array) -> bool:
    return isinstance(_root(x).base, mmap.mmap)


def _root(x: Array) -> Array:
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x


def _transient_mapping(x: Array) -> mmap.mmap | None:
    root = _root(x)
    # In mode `c` a page may hold the user's own changes, which giving it back would undo.
    is_shared = isinstance(root, np.memmap) and root.mode != "c"
    mapping: object = root.base
    if not (isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED")):
        return None
    return mapping if isinstance(mapping, _Transient) or (is_shared and len(mapping) > _KEPT_BYTES) else None


def give_back(x: Array) -> None:
    """The pages stay in the system's cache for as long as it has room, so reading them again needs no disk."""
    if (mapping := _transient_mapping(x)) is None:
        return
    origin = byte_bounds(np.frombuffer(mapping, np.uint8))[0]
    low, high = (address - origin for address in byte_bounds(x))
    start = max(low // _BYTES_PER_FAULT - 1, 0) * _BYTES_PER_FAULT
    mapping.madvise(mmap.MADV_DONTNEED, start, min(high + _BYTES_PER_FAULT, len(mapping)) - start)
