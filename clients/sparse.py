"""A client that prefers few weights."""

import torch
from torch import Tensor

from fedsim import Client, Parts, Weights

L1 = "l1"


class SparseClient(Client):
    """Minimises F_k(w) + l1 * sum |W| over the weight matrices. Biases are free."""

    is_portable = True

    def penalty(self, weights: Weights, instruction: Parts, state: Parts) -> Tensor:
        l1: float = instruction[L1]
        matrices = [weights[name] for name in self.model.parameters if weights[name].ndim > 1]
        return l1 * torch.stack([matrix.abs().sum() for matrix in matrices]).sum()
