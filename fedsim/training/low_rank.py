"""A linear layer's weights for many clients, kept as the steps that they have taken."""

import torch
from torch import Tensor

from fedsim.exchange.factored import Factored


def batched_linear(inputs: Tensor, matrices: Tensor) -> Tensor:
    """Each client's inputs times its own matrix, transposed."""
    return inputs.bmm(matrices.mT)


class LowRank:
    """After plain SGD a client's matrix is `start - lr * D.T @ H`, for its inputs H and output gradients D so far.

    Keeping H and D lets all the clients share one product with `start`, and spares writing a matrix for each.
    """

    def __init__(self, start: Tensor, clients: int, rows: int) -> None:
        self.start, self.dtype = start, start.dtype
        self._left = start.new_empty(clients, rows, start.shape[0])
        self._right = start.new_empty(clients, rows, start.shape[1])
        self._rows = 0

    @staticmethod
    def pays(start: Tensor, rows: int) -> bool:
        """Whether the factors for this many rows are smaller than the matrix."""
        return rows * sum(start.shape) < start.numel()

    def linear(self, inputs: Tensor) -> Tensor:
        """The layer's outputs, without a bias, for the first `len(inputs)` clients."""
        outputs = inputs @ self.start.T
        if not self._rows:
            return outputs
        left, right = (factor[: len(inputs), : self._rows] for factor in (self._left, self._right))
        likeness = batched_linear(inputs, right)
        return outputs.baddbmm_(likeness, left.to(likeness.dtype))  # under autocast, the products have another type

    def descend(self, gradient: Factored, lr: float) -> None:
        """One step for the first `len(gradient)` clients; the others have finished."""
        active, new = len(gradient), slice(self._rows, self._rows + gradient.left.shape[1])
        torch.mul(gradient.left, -lr, out=self._left[:active, new])
        self._right[:active, new] = gradient.right
        if active < len(self._left):
            self._left[active:, new] = 0
            self._right[active:, new] = 0
        self._rows = new.stop

    def change(self) -> Factored:
        return Factored(self._left[:, : self._rows], self._right[:, : self._rows])


CohortWeights = dict[str, Tensor | LowRank]
"""Every client's weights, along the first axis."""
