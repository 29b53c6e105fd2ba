"""The client of FedProx: Li et al. 2020 (arXiv:1812.06127), equation 2."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedsim import WEIGHTS, Client, Parts, Weights

MU = "proximal-mu"
"""Flower's name for it, so that either framework's FedProx can drive the other's client."""


def squared_distance(weights: Weights, anchor: Weights, names: Iterable[str]) -> Tensor:
    return torch.stack([(weights[name] - anchor[name]).square().sum() for name in names]).sum()


class ProximalClient(Client):
    """The client of FedProx (Li et al. 2020): it minimises F_k(w) + (mu / 2) ||w - w_global||^2.

    The strategy sends mu in the instruction, as the part `proximal-mu`.
    """

    has_pure_hooks = True
    is_portable = True

    def penalty(self, weights: Weights, instruction: Parts, state: Parts) -> Tensor:
        mu: float = instruction[MU]
        return mu / 2 * squared_distance(weights, instruction[WEIGHTS], self.model.parameters)
