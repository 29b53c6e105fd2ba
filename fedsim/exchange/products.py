"""The product of two large matrices, by the faster of torch's two libraries for the CPU."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_LARGE = 2**24  # multiplications
_ROWS = 128  # oneDNN takes 2 ms to compile a kernel for each shape, so changing counts of rows are rounded up to these
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_CAN_NAME_CPU = hasattr(torch.cpu, "get_capabilities")  # an older torch cannot
_IS_INTEL = _CAN_NAME_CPU and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
_ONEDNN_IS_FASTER = torch.backends.mkldnn.is_available() and _HAS_AVX512 and not _IS_INTEL


def product(left: Tensor, right: Tensor, *, rows_vary: bool = False) -> Tensor:
    """`left @ right`, where `right` is one matrix. MKL is the faster on Intel's processors, but not on AMD's."""
    if not _suits_onednn(left, right):
        return left @ right
    rows = left.flatten(0, -2)
    padded = pad(rows, (0, 0, 0, -len(rows) % _ROWS)) if rows_vary else rows.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(padded, right.T, None, "none", [], "")
    return result[: len(rows)].view(*left.shape[:-1], -1)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total += left @ right`."""
    return total.add_(product(left, right)) if _suits_onednn(left, right) else total.addmm_(left, right)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    is_plain = left.is_cpu and left.dtype == right.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = left.numel() * right.shape[1] >= _LARGE
    return _ONEDNN_IS_FASTER and is_plain and is_large and not (left.requires_grad or right.requires_grad)
