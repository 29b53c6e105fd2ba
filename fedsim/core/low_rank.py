"""Many clients' matrices as thin factors, in which they train and are added up without ever being formed."""

import math
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 512


@dataclass(frozen=True)
class Factored:
    """Client c's matrix is `left[c].T @ right[c]`, the form of a linear layer's gradient over a few rows."""

    left: Tensor
    """(clients, rows, outputs)"""
    right: Tensor
    """(clients, rows, inputs)"""
    lengths: list[int] | None = None
    """How many rows each client has, where they differ. The rest may hold anything."""
    shared: tuple[Tensor, Tensor] | None = None
    """One more term: a factor for each client, and the matrix that it multiplies."""

    def __len__(self) -> int:
        return self.left.shape[0]

    def weighted_sum(self, scale: Tensor) -> Tensor:
        """The sum over clients, without forming any client's matrix."""
        total = self._sum_of_products(scale)
        if self.shared is None:
            return total
        return total.add_(self.shared[1], alpha=float(self.shared[0] @ scale.double().cpu()))

    def dense(self) -> Tensor:
        left, right = self._padded()
        stack = left.mT.bmm(right)
        return stack if self.shared is None else stack.addcmul_(self.shared[0].to(stack)[:, None, None], self.shared[1])

    def each(self, scale: Tensor) -> list[Tensor]:
        """Each client's matrix times its entry in `scale`, in memory of its own."""
        lefts = (self.left * scale.to(self.left)[:, None, None]).mT.contiguous()
        pairs: Iterable[tuple[Tensor, Tensor]] = zip(lefts, self.right, strict=True)
        if self.lengths is not None:
            pairs = ((left[:, :rows], right[:rows]) for (left, right), rows in zip(pairs, self.lengths, strict=True))
        matrices = [product(left, right) for left, right in pairs]
        if self.shared is not None:
            for matrix, factor in zip(matrices, (self.shared[0] * scale).tolist(), strict=True):
                matrix.add_(self.shared[1], alpha=factor)
        return matrices

    @property
    def is_thin(self) -> bool:
        """Whether the factors are smaller than the matrices."""
        (_, rows, outputs), inputs = self.left.shape, self.right.shape[2]
        return rows * (outputs + inputs) < outputs * inputs

    def _sum_of_products(self, scale: Tensor) -> Tensor:
        if self.lengths is not None and self.left.is_cpu:  # an accelerator prefers one product, padding and all
            return self._sum_of_real_rows(scale)
        left, right = self._padded()
        if (scale == scale[0]).all():
            return product(left.flatten(0, 1).T, right.flatten(0, 1)).mul_(scale[0].item())
        return product((left * scale.to(left)[:, None, None]).flatten(0, 1).T, right.flatten(0, 1))

    def _sum_of_real_rows(self, scale: Tensor) -> Tensor:
        """In blocks of one size, so that oneDNN compiles one kernel and the block stays in the cache."""
        width = self.left.shape[1]
        indices = (torch.arange(width) < torch.tensor(self.lengths)[:, None]).flatten().nonzero()[:, 0]
        total, shares = self.left.new_zeros(self.left.shape[2], self.right.shape[2]), scale.to(self.left)[:, None]
        lefts, rights = self.left.flatten(0, 1), self.right.flatten(0, 1)
        for block in indices.split(_BLOCK):  # index_select copies whole rows, where indexing goes value by value
            left, right = lefts.index_select(0, block).mul_(shares[block // width]).T, rights.index_select(0, block)
            if len(block) == _BLOCK:
                add_products(total[None], left[None], right[None])
            else:
                total.addmm_(left, right)
        return total

    def _padded(self) -> tuple[Tensor, Tensor]:
        if self.lengths is None:
            return self.left, self.right
        is_padding = torch.arange(self.left.shape[1]) >= torch.tensor(self.lengths)[:, None]
        is_padding = is_padding[..., None].to(self.left.device)
        return self.left.masked_fill(is_padding, 0), self.right.masked_fill(is_padding, 0)


class Unformed(Protocol):
    """The clients' tensors in a form from which their sum costs less than they do."""

    def __len__(self) -> int: ...

    def weighted_sum(self, scale: Tensor) -> Tensor: ...

    def dense(self) -> Tensor: ...


Stack = Tensor | Unformed
"""A tensor for each client of a chunk, along the first axis."""


def dense(stack: Stack) -> Tensor:
    return stack if isinstance(stack, Tensor) else stack.dense()


def weighted_sum(stack: Stack, scale: Tensor) -> Tensor:
    """Sum a stack of tensors over its first axis, each multiplied by its entry in `scale`."""
    if not isinstance(stack, Tensor):
        return stack.weighted_sum(scale)
    values = stack if stack.is_floating_point() else stack.cpu().double()
    return (scale.to(values) @ values.reshape(len(stack), stack[0].numel())).reshape(stack.shape[1:])


def norms(stack: Stack, dtype: torch.dtype) -> Tensor:
    """Each client's, worked out in `dtype`. Thin factors give it from the products of their rows with each other."""
    if isinstance(stack, Factored) and stack.is_thin and stack.lengths is None and stack.shared is None:
        if stack.left.shape[1] == 1:
            return norms(stack.left, dtype).mul_(norms(stack.right, dtype))
        left, right = stack.left.to(dtype), stack.right.to(dtype)
        return left.bmm(left.mT).mul_(right.bmm(right.mT)).sum((1, 2)).clamp_(min=0).sqrt_()
    values = dense(stack)
    values = values if values.ndim > 1 else values[:, None]
    found: Tensor = torch.linalg.vector_norm(values, dim=tuple(range(1, values.ndim)), dtype=dtype)
    return found


def scaled(stack: Stack, factors: Tensor) -> Stack:
    """Each client's gradient times its factor."""
    if isinstance(stack, Factored):
        return replace(stack, left=stack.left * factors.to(stack.left)[:, None, None])
    values = dense(stack)
    return values * factors.to(values).view(-1, *[1] * (values.ndim - 1))


def first_clients(stack: Tensor, count: int) -> Tensor:
    """Those that still have batches. Even a slice costs a torch call, and a step is short."""
    return stack if count == stack.shape[0] else stack[:count]


class LowRank:
    """After plain SGD a client's matrix is `start - lr * D.T @ H`, for its inputs H and output gradients D so far.

    Keeping H and D lets all the clients share one product with `start`, and spares writing a matrix for each. Any rule
    that is linear in the weights and the gradients keeps this form, with a factor on `start` and on each step's rows.
    """

    def __init__(self, start: Tensor, clients: int, rows: int, factors: NDArray[np.float64] | None = None) -> None:
        """After t steps, `factors[t, 0]` is that on `start` and `factors[t, s]` that on step s. Else all are 1."""
        self.start, self.dtype = start, start.dtype
        self._shared = start
        self._left = _scratch(start, clients, rows, start.shape[0])
        self._right = _scratch(start, clients, rows, start.shape[1])
        self._factors = factors
        self._widths: list[int] = []
        """Each step's number of rows."""
        self._rows = 0
        self._steps = np.zeros(clients, np.int64)
        self._on_start, self._on_rows = 1.0, start.new_empty(0)

    @staticmethod
    def pays(start: Tensor, rows: float) -> bool:
        """Whether the factors for this many rows are smaller than the matrix."""
        return rows * sum(start.shape) < start.numel()

    def linear(self, inputs: Tensor) -> Tensor:
        """The layer's outputs, without a bias, for the first `len(inputs)` clients."""
        return self._times(inputs, self._shared.T, self._right, self._left)

    def backward(self, gradient: Tensor) -> Tensor:
        """The gradient of `linear`'s inputs, from that of its outputs."""
        return self._times(gradient, self._shared, self._left, self._right)

    def descend(self, gradient: Factored, lr: float) -> None:
        """One step for the first `len(gradient)` clients; the others have finished."""
        active, new = len(gradient), slice(self._rows, self._rows + gradient.left.shape[1])
        torch.mul(gradient.left, -lr, out=self._left[:active, new])
        self._right[:active, new] = gradient.right
        self._widths.append(new.stop - new.start)
        self._rows, self._steps[:active] = new.stop, len(self._widths)
        if self._factors is not None:
            now = self._factors[len(self._widths)]
            self._on_start, self._on_rows = now[0], self._by_row(now)

    def change(self) -> Factored:
        """It reuses the factors' memory, so it is the last call."""
        shared = None
        if self._factors is not None:
            final = self._factors[self._steps]
            self._left[:, : self._rows] *= self._by_row(final)[..., None]
            shared = (torch.from_numpy(final[:, 0] - 1), self.start) if (final[:, 0] != 1).any() else None
        if self._steps[-1] == len(self._widths):
            return Factored(self._left[:, : self._rows], self._right[:, : self._rows], None, shared)
        lengths = np.cumsum(self._widths)[self._steps - 1].tolist()
        return Factored(self._left, self._right, lengths, shared)  # whole, so that they flatten without a copy

    def _by_row(self, factors: NDArray[np.float64]) -> Tensor:
        return torch.from_numpy(factors[..., 1 : len(self._widths) + 1].repeat(self._widths, axis=-1)).to(self.start)

    def _times(self, values: Tensor, shared: Tensor, near: Tensor, far: Tensor) -> Tensor:
        """`values @ (shared + near.T @ far)` for each client, with the factors."""
        so_far = slice(values.shape[0]), slice(self._rows)
        result = product(values, shared, rows_vary=values.shape[0] < near.shape[0])
        if not self._rows:
            return result
        likeness = values.bmm(near[so_far].mT)
        if self._factors is not None:
            likeness.mul_(self._on_rows)
        # Under autocast, products have another type.
        return result.baddbmm_(likeness, far[so_far].to(likeness.dtype), beta=self._on_start)


class Repeated:
    """Each client's matrix, for a replay in which each of its rows passes as a client of its own."""

    def __init__(self, matrices: Tensor) -> None:
        self._matrices, self.dtype = matrices, matrices.dtype

    def linear(self, inputs: Tensor) -> Tensor:
        return self._times(inputs, self._matrices.mT)

    def backward(self, gradient: Tensor) -> Tensor:
        return self._times(gradient, self._matrices)

    @staticmethod
    def _times(values: Tensor, matrices: Tensor) -> Tensor:
        return products(values.reshape(matrices.shape[0], -1, values.shape[2]), matrices).view(*values.shape[:2], -1)


CohortWeights = Mapping[str, Tensor | LowRank | Repeated]
"""Every client's weights, along the first axis."""


_LARGE, _LARGE_IF_PADDED = 2**22, 2**24  # multiplications
_ROWS = 128  # oneDNN takes 2 ms to compile a kernel for each shape, so changing counts of rows are rounded up to these
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_CAN_NAME_CPU = hasattr(torch.cpu, "get_capabilities")  # an older torch cannot
_IS_INTEL = _CAN_NAME_CPU and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
_ONEDNN_IS_FASTER = torch.backends.mkldnn.is_available() and _HAS_AVX512 and not _IS_INTEL


def product(left: Tensor, right: Tensor, *, rows_vary: bool = False) -> Tensor:
    """`left @ right`, where `right` is one matrix. MKL is the faster on Intel's processors, but not on AMD's."""
    if not _suits_onednn(left, right, _LARGE_IF_PADDED if rows_vary else _LARGE):
        return left @ right
    if not rows_vary:
        return _in_onednn(left.contiguous(), right)
    rows = left.flatten(0, -2)
    return _in_onednn(pad(rows, (0, 0, 0, -len(rows) % _ROWS)), right)[: len(rows)].view(*left.shape[:-1], -1)


def _in_onednn(left: Tensor, right: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")
    return result


def products(lefts: Tensor, rights: Tensor) -> Tensor:
    """`lefts.bmm(rights)`. oneDNN has no batched form, so it takes large matrices one by one."""
    if not _suits_onednn(lefts, rights, _LARGE * len(lefts)):
        return lefts.bmm(rights)
    return torch.stack([_in_onednn(left, right) for left, right in zip(lefts.contiguous(), rights, strict=True)])


def add_products(totals: Tensor, lefts: Tensor, rights: Tensor, kept: float = 1, factor: float = 1) -> None:
    """`totals = kept * totals + factor * lefts.bmm(rights)` in place, likewise."""
    if not _suits_onednn(lefts, rights, _LARGE * len(lefts)):
        totals.baddbmm_(lefts, rights, beta=kept, alpha=factor)
        return
    for total, left, right in zip(totals, lefts.contiguous(), rights, strict=True):
        (total if kept == 1 else total.mul_(kept)).add_(_in_onednn(left, right), alpha=factor)


def _suits_onednn(left: Tensor, right: Tensor, least: int) -> bool:
    is_plain = left.is_cpu and left.dtype == right.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = left.numel() * right.shape[-1] >= least
    return _ONEDNN_IS_FASTER and is_plain and is_large and not (left.requires_grad or right.requires_grad)


# The allocator itself reuses smaller blocks. A larger one comes fresh from the system, with a fault for each page.
_LEAST, _MOST = 32 * 1024**2, 128 * 1024**2
_free: deque[NDArray[np.uint8]] = deque(maxlen=2)


def _scratch(like: Tensor, *shape: int) -> Tensor:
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
