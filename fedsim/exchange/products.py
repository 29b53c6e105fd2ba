"""The product of two large matrices, by the faster of torch's two libraries for the CPU."""

import torch
from torch import Tensor

_LARGE = 2**24  # multiplications. oneDNN compiles a kernel for each shape, which only a large product repays
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where `right` is one matrix. MKL leaves AVX-512 unused on AMD's processors, and oneDNN does not."""
    is_plain = left.is_cpu and left.dtype == right.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = left.numel() * right.shape[1] >= _LARGE
    if _HAS_ONEDNN and is_plain and is_large and not (left.requires_grad or right.requires_grad):
        result: Tensor = torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.T, None, "none", [], "")
        return result
    return left @ right
