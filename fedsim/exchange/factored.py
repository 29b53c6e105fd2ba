"""A stack of matrices kept as two thin factors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.exchange.products import add_product, product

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

    def __len__(self) -> int:
        return len(self.left)

    def weighted_sum(self, scale: Tensor) -> Tensor:
        """The sum over clients, without forming any client's matrix."""
        if self.lengths is not None and self.left.is_cpu:  # an accelerator prefers one product, padding and all
            return self._sum_of_real_rows(scale)
        left, right = self._padded()
        if (scale == scale[0]).all():
            return product(left.flatten(0, 1).T, right.flatten(0, 1)).mul_(scale[0].item())
        return product((left * scale.to(left)[:, None, None]).flatten(0, 1).T, right.flatten(0, 1))

    def dense(self) -> Tensor:
        left, right = self._padded()
        return left.mT @ right

    def _sum_of_real_rows(self, scale: Tensor) -> Tensor:
        """In blocks of one size, so that oneDNN compiles one kernel and the block stays in the cache."""
        width = self.left.shape[1]
        places = (torch.arange(width) < torch.tensor(self.lengths)[:, None]).flatten().nonzero()[:, 0]
        total, shares = self.left.new_zeros(self.left.shape[2], self.right.shape[2]), scale.to(self.left)[:, None]
        lefts, rights = self.left.flatten(0, 1), self.right.flatten(0, 1)
        for block in places.split(_BLOCK):  # index_select copies whole rows, where indexing goes value by value
            left, right = lefts.index_select(0, block).mul_(shares[block // width]).T, rights.index_select(0, block)
            total = add_product(total, left, right) if len(block) == _BLOCK else total.addmm_(left, right)
        return total

    def _padded(self) -> tuple[Tensor, Tensor]:
        if self.lengths is None:
            return self.left, self.right
        is_padding = torch.arange(self.left.shape[1]) >= torch.tensor(self.lengths)[:, None]
        is_padding = is_padding[..., None].to(self.left.device)
        return self.left.masked_fill(is_padding, 0), self.right.masked_fill(is_padding, 0)


Stack = Tensor | Factored
"""A tensor for each client of a chunk, along the first axis."""


def dense(stack: Stack) -> Tensor:
    return stack.dense() if isinstance(stack, Factored) else stack


def weighted_sum(stack: Stack, scale: Tensor) -> Tensor:
    if isinstance(stack, Factored):
        return stack.weighted_sum(scale)
    values = stack if stack.is_floating_point() else stack.cpu().double()
    return (scale.to(values) @ values.reshape(len(stack), stack[0].numel())).reshape(stack.shape[1:])
