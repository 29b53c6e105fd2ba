"""A convolution of a large kernel over few pixels, as one product of matrices.

The usual kernels first copy the weights into a layout of their own, which then costs as much as the arithmetic.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from torch.overrides import TorchFunctionMode

_LARGE = 2**18
_PIXELS_PER_CHANNEL = 2


def using_patches(kernels: Iterable[Tensor]) -> AbstractContextManager[object]:
    """With wider vectors than AVX2's, some processors convolve far faster than they multiply matrices."""
    return _Patches() if has_large(kernels) and torch.backends.cpu.get_cpu_capability() == "AVX2" else nullcontext()


def has_large(kernels: Iterable[Tensor]) -> bool:
    return any(kernel.is_cpu and kernel.numel() >= _LARGE for kernel in kernels)


def convolve(
    x: Tensor, kernel: Tensor, bias: Tensor | None, stride: tuple[int, ...], margin: tuple[int, ...]
) -> Tensor:
    """`conv2d`, for a kernel with its channels last. So has the result."""
    padded = pad(x.permute(0, 2, 3, 1), (0, 0, margin[1], margin[1], margin[0], margin[0]))
    height, width = kernel.shape[2:]
    down, across = padded.shape[1] - height + 1, padded.shape[2] - width + 1
    shifted = [
        padded[:, top : top + down : stride[0], left : left + across : stride[1]]
        for top in range(height)
        for left in range(width)
    ]
    return linear(torch.cat(shifted, -1), kernel.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


def _pays(x: Tensor, kernel: Tensor, bias: object, stride: Any, margin: Any, dilation: object, groups: int) -> bool:
    is_usual = x.ndim == 4 and dilation == (1, 1) and groups == 1
    if not (is_usual and all(isinstance(pair, tuple) and len(pair) == 2 for pair in (stride, margin))):
        return False
    is_few = x[:, 0].numel() <= _PIXELS_PER_CHANNEL * len(kernel) * stride[0] * stride[1]
    return is_few and kernel.numel() >= _LARGE and kernel.is_contiguous(memory_format=torch.channels_last)


class _Patches(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and len(args) == 7 and _pays(*args):  # as nn.Conv2d calls it
            return convolve(*args[:5])
        return function(*args, **kwargs or {})
