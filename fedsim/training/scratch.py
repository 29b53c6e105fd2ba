"""Large uninitialised tensors whose memory is used again."""

import math
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The allocator itself reuses smaller blocks. A larger one comes fresh from the system, with a fault for each page.
_LEAST, _MOST = 32 * 1024**2, 128 * 1024**2
_free: deque[NDArray[np.uint8]] = deque(maxlen=2)


def empty(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`. The memory is free for another call once the tensor and all its views are gone."""
    size = math.prod(shape) * like.element_size()
    if not (like.is_cpu and _LEAST <= size <= _MOST):
        return like.new_empty(shape)
    try:
        block = _free.pop()
    except IndexError:
        block = torch.empty(_MOST, dtype=torch.uint8).numpy()  # torch aligns it, and untouched pages cost nothing
    weakref.finalize(lent := block[:size], _free.append, block)
    return torch.from_numpy(lent).view(like.dtype).view(shape)
