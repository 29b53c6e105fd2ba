"""The form in which tensors and arrays go to another process.

Left alone, pickle would send the whole storage behind a view, and Ray would hand over read-only arrays.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pickle import PickleBuffer
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

KINDS = Tensor, np.ndarray, np.memmap
Values = Tensor | NDArray[Any]
Pieces = tuple[Any, ...]
"""A function, its arguments, and perhaps a state to give its result."""
Layout = tuple[Any, Any, tuple[int, ...], tuple[int, ...]]
"""The bytes, type, shape and strides of a tensor or an array."""

_apart: ContextVar[Sequence[Values]] = ContextVar("apart", default=())


@contextmanager
def travelling_apart(large: Sequence[Values]) -> Iterator[None]:
    """Within a value that is sent or received in this block, these are only their indices in the list."""
    token = _apart.set(large)
    try:
        yield
    finally:
        _apart.reset(token)


def take_apart(value: Values) -> Pieces:
    for index, large in enumerate(_apart.get()):
        if large is value:
            return _large_at, (index,)
    if isinstance(value, Tensor) and _is_plain(value):
        return copied, (layout_of(value),)
    return tuple(value.__reduce_ex__(4))  # from protocol 5, numpy would keep Ray's read-only buffer


def put_together(pieces: Pieces) -> Any:
    make: Callable[..., Any] = pieces[0]
    value = make(*pieces[1])
    if len(pieces) > 2:
        value.__setstate__(pieces[2])
    return value


def layout_of(values: Values) -> Layout:
    """Strides are kept where they leave no gaps, because torch chooses kernels by them, and so the last digits."""
    if isinstance(values, np.ndarray):
        array = values if values.flags.f_contiguous else np.ascontiguousarray(values)
        return PickleBuffer(array.ravel("K").view(np.uint8).data), array.dtype, array.shape, array.strides
    is_dense = values.is_contiguous() or values.permute(values.dim_order()).is_contiguous()
    dense = values if is_dense else values.contiguous()
    return PickleBuffer(_bytes_of(dense).data), dense.dtype, tuple(dense.shape), dense.stride()


def copied(layout: Layout) -> Tensor:
    content, dtype, shape, strides = layout
    tensor = torch.empty_strided(shape, strides, dtype=dtype)
    _bytes_of(tensor)[:] = np.frombuffer(content, np.uint8)
    return tensor


def opened(layout: Layout, is_shared: bool) -> Values:
    """A shared tensor stays in the node's memory, and nothing may write to it. So does any array."""
    content, dtype, shape, strides = layout
    if isinstance(dtype, np.dtype):
        return np.ndarray(shape, dtype, np.frombuffer(content, np.uint8), strides=strides)
    if 0 in shape or not is_shared:
        return copied(layout)
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and says so
        return torch.from_numpy(np.frombuffer(content, np.uint8)).view(dtype).as_strided(shape, strides)


def _bytes_of(dense: Tensor) -> NDArray[np.uint8]:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special


def _large_at(index: int) -> Values:
    return _apart.get()[index]
