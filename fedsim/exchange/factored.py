"""A stack of matrices kept as two thin factors."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Factored:
    """Client c's matrix is `left[c].T @ right[c]`, the form of a linear layer's gradient over a few rows."""

    left: Tensor
    """(clients, rows, outputs)"""
    right: Tensor
    """(clients, rows, inputs)"""

    def __len__(self) -> int:
        return len(self.left)

    def weighted_sum(self, scale: Tensor) -> Tensor:
        """The sum over clients as one product, without forming any client's matrix."""
        if (scale == scale[0]).all():
            return (self.left.flatten(0, 1).T @ self.right.flatten(0, 1)).mul_(scale[0].item())
        return (self.left * scale.to(self.left)[:, None, None]).flatten(0, 1).T @ self.right.flatten(0, 1)


Stack = Tensor | Factored
"""A tensor for each client of a chunk, along the first axis."""


def dense(stack: Stack) -> Tensor:
    return stack.left.mT @ stack.right if isinstance(stack, Factored) else stack


def weighted_sum(stack: Stack, scale: Tensor) -> Tensor:
    if isinstance(stack, Factored):
        return stack.weighted_sum(scale)
    values = stack if stack.is_floating_point() else stack.cpu().double()
    return (scale.to(values) @ values.reshape(len(stack), stack[0].numel())).reshape(stack.shape[1:])
