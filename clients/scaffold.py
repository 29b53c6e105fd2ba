"""The client of SCAFFOLD: Karimireddy et al. 2020 (arXiv:1910.06378), Algorithm 1 with option II."""

import torch
from torch import Tensor

from fedsim import WEIGHTS, Client, Parts, Trained, Weights

CONTROL = "control"


class ScaffoldClient(Client):
    """Steps along g - c_i + c, then sets c_i' = c_i - c + (x - y) / (steps * lr)."""

    begins_as_sent = True
    is_portable = True

    def setup(self) -> None:
        if self.train.optimizer != "sgd" or self.train.momentum or not self.train.lr:
            raise ValueError(
                "SCAFFOLD reads the mean gradient off the distance moved, which holds only for plain steps. "
                "Use train.optimizer: sgd, with no momentum and lr above 0"
            )

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        if CONTROL not in state:
            state[CONTROL] = {name: torch.zeros_like(tensor) for name, tensor in instruction[CONTROL].items()}
        return super().begin(instruction, state)

    def penalty(self, weights: Weights, instruction: Parts, state: Parts) -> Tensor:
        # The gradient of <c - c_i, w> is the paper's correction.
        server, own = instruction[CONTROL], state[CONTROL]
        return torch.stack([((server[name] - own[name]) * weights[name]).sum() for name in own]).sum()

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        received, span = instruction[WEIGHTS], trained.steps * trained.lr
        moved = {
            name: (received[name] - trained.weights[name]) / span - server
            for name, server in instruction[CONTROL].items()
        }
        state[CONTROL] = {name: own + moved[name] for name, own in state[CONTROL].items()}
        return {WEIGHTS: trained.weights, CONTROL: moved}
