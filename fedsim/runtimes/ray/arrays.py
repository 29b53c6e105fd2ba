"""The form in which Ray is given tensors and arrays.

Left alone, it would send the whole storage behind a view, and hand over arrays that cannot be written to.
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

KINDS = Tensor, np.ndarray
Pieces = tuple[Any, ...]
"""A function, its arguments, and perhaps a state to give its result."""
Layout = tuple[Any, torch.dtype, tuple[int, ...], tuple[int, ...]]
"""A tensor's bytes, type, shape and strides."""

_apart: ContextVar[Sequence[Tensor]] = ContextVar("apart", default=())


@contextmanager
def travelling_apart(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Within a value that is sent or received in this block, these tensors are only their places in the list."""
    token = _apart.set(tensors)
    try:
        yield
    finally:
        _apart.reset(token)


def take_apart(value: Tensor | NDArray[Any]) -> Pieces:
    for place, tensor in enumerate(_apart.get()):
        if tensor is value:
            return _tensor_at, (place,)
    if isinstance(value, Tensor) and _is_plain(value):
        return copied, (layout_of(value),)
    return tuple(value.__reduce_ex__(4))  # from protocol 5, numpy would keep Ray's read-only buffer


def put_together(pieces: Pieces) -> Any:
    make: Callable[..., Any] = pieces[0]
    value = make(*pieces[1])
    if len(pieces) > 2:
        value.__setstate__(pieces[2])
    return value


def layout_of(tensor: Tensor) -> Layout:
    """Strides are kept where they leave no gaps, because torch chooses kernels by them, and so the last digits."""
    is_dense = tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous()
    dense = tensor if is_dense else tensor.contiguous()
    return PickleBuffer(_bytes_of(dense).data), dense.dtype, tuple(dense.shape), dense.stride()


def copied(layout: Layout) -> Tensor:
    content, dtype, shape, strides = layout
    tensor = torch.empty_strided(shape, strides, dtype=dtype)
    _bytes_of(tensor)[:] = np.frombuffer(content, np.uint8)
    return tensor


def viewed(layout: Layout) -> Tensor:
    """A tensor in the node's shared memory, which nothing may write to."""
    content, dtype, shape, strides = layout
    if 0 in shape:
        return copied(layout)
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and says so
        return torch.from_numpy(np.frombuffer(content, np.uint8)).view(dtype).as_strided(shape, strides)


def _bytes_of(dense: Tensor) -> NDArray[np.uint8]:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special


def _tensor_at(place: int) -> Tensor:
    return _apart.get()[place]
