"""A linear layer's weights for many clients, kept as the steps that they have taken."""

import numpy as np
import torch
from torch import Tensor

from fedsim.exchange.factored import Factored
from fedsim.exchange.products import product
from fedsim.training import scratch


def first_clients(stack: Tensor, count: int) -> Tensor:
    """Those that still have batches. Even a slice costs a torch call, and a step is short."""
    return stack if count == stack.shape[0] else stack[:count]


class LowRank:
    """After plain SGD a client's matrix is `start - lr * D.T @ H`, for its inputs H and output gradients D so far.

    Keeping H and D lets all the clients share one product with `start`, and spares writing a matrix for each.
    """

    def __init__(self, start: Tensor, clients: int, rows: int) -> None:
        self.start, self.dtype = start, start.dtype
        self._transposed = start.T
        self._left = scratch.empty(start, clients, rows, start.shape[0])
        self._right = scratch.empty(start, clients, rows, start.shape[1])
        self._rows = 0
        self._lengths = np.zeros(clients, np.int64)

    @staticmethod
    def pays(start: Tensor, rows: float) -> bool:
        """Whether the factors for this many rows are smaller than the matrix."""
        return rows * sum(start.shape) < start.numel()

    def linear(self, inputs: Tensor) -> Tensor:
        """The layer's outputs, without a bias, for the first `len(inputs)` clients."""
        return self._times(inputs, self._transposed, self._right, self._left)

    def backward(self, gradient: Tensor) -> Tensor:
        """The gradient of `linear`'s inputs, from that of its outputs."""
        return self._times(gradient, self.start, self._left, self._right)

    def descend(self, gradient: Factored, lr: float) -> None:
        """One step for the first `len(gradient)` clients; the others have finished."""
        active, new = len(gradient), slice(self._rows, self._rows + gradient.left.shape[1])
        torch.mul(gradient.left, -lr, out=self._left[:active, new])
        self._right[:active, new] = gradient.right
        self._rows = self._lengths[:active] = new.stop

    def change(self) -> Factored:
        if self._lengths[-1] == self._rows:
            return Factored(self._left[:, : self._rows], self._right[:, : self._rows])
        return Factored(self._left, self._right, self._lengths.tolist())  # whole, so that they flatten without a copy

    def _times(self, values: Tensor, shared: Tensor, near: Tensor, far: Tensor) -> Tensor:
        """`values @ (shared + near.T @ far)` for each client."""
        so_far = slice(values.shape[0]), slice(self._rows)
        result = product(values, shared, rows_vary=values.shape[0] < near.shape[0])
        if not self._rows:
            return result
        likeness = values.bmm(near[so_far].mT)
        return result.baddbmm_(likeness, far[so_far].to(likeness.dtype))  # under autocast, products have another type


CohortWeights = dict[str, Tensor | LowRank]
"""Every client's weights, along the first axis."""
