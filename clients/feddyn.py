"""The client of FedDyn: Acar et al. 2021 (arXiv:2111.04263), Algorithm 1."""

import torch
from torch import Tensor

from fedsim import WEIGHTS, Client, Parts, Trained, Weights

ALPHA = "feddyn-alpha"
_DRIFT = "drift"


class FedDynClient(Client):
    """Minimises L_k(w) - <g_k, w> + (alpha / 2) ||w - x||^2, then sets g_k <- g_k - alpha (w - x).

    It keeps the drift d_k = -g_k / alpha, which makes the two terms one square: (alpha / 2) ||w - x + d_k||^2.
    """

    begins_as_sent = True
    has_pure_hooks = True
    is_portable = True

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        if _DRIFT not in state:
            state[_DRIFT] = {name: torch.zeros_like(instruction[WEIGHTS][name]) for name in self.model.parameters}
        return super().begin(instruction, state)

    def penalty(self, weights: Weights, instruction: Parts, state: Parts) -> Tensor:
        received, alpha = instruction[WEIGHTS], instruction[ALPHA]
        squares = [(weights[name] - received[name] + drift).square().sum() for name, drift in state[_DRIFT].items()]
        penalty: Tensor = alpha / 2 * torch.stack(squares).sum()
        return penalty

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        received = instruction[WEIGHTS]
        state[_DRIFT] = {name: old + (trained.weights[name] - received[name]) for name, old in state[_DRIFT].items()}
        return {WEIGHTS: trained.weights}
