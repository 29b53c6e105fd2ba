"""A stack of matrices kept as two thin factors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.exchange.products import product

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
        owners, rows = (torch.arange(width) < torch.tensor(self.lengths)[:, None]).nonzero(as_tuple=True)
        total, shares = self.left.new_zeros(self.left.shape[2], self.right.shape[2]), scale.to(self.left)[:, None]
        for owner, row in zip(owners.split(_BLOCK), rows.split(_BLOCK), strict=True):
            left, right = self.left[owner, row].mul_(shares[owner]).T, self.right[owner, row]
            total += product(left, right) if len(row) == _BLOCK else left @ right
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
