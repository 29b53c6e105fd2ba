"""The client of SCAFFOLD: Karimireddy et al. 2020 (arXiv:1910.06378), Algorithm 1 with option II."""

import torch
from torch import Tensor

from fedsim import WEIGHTS, Client, Parts, Trained, Weights

CONTROL = "control"


class ScaffoldClient(Client):
    """The client of SCAFFOLD (Karimireddy et al. 2020): it corrects each step with control variates.

    It steps along g - c_i + c, then sets c_i' = c_i - c + (x - y) / (steps * lr).

    The paper has no momentum. With momentum, x - y = lr sum_k a_k (g_k - c_i + c), so we divide by sum_k a_k instead of
    the steps. The corrections cancel as before, and c_i' is the mean of the gradients g_k with the weights a_k.
    """

    begins_as_sent = True
    has_pure_hooks = True
    is_portable = True

    def setup(self) -> None:
        train = self.train
        if train.optimizer != "sgd" or not train.lr or (train.momentum and train.keep_optimizer):
            raise ValueError(
                "SCAFFOLD estimates the mean gradient from the change in the weights, which must be a sum of this "
                "round's gradients. Use train.optimizer: sgd, with lr above 0, and no momentum under "
                "train.keep_optimizer"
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
        received, span = instruction[WEIGHTS], self.train.gradient_weight(trained.steps) * trained.lr
        moved = {
            name: (received[name] - trained.weights[name]).div_(span).sub_(server)
            for name, server in instruction[CONTROL].items()
        }
        for name, own in state[CONTROL].items():
            own += moved[name]
        return {WEIGHTS: trained.weights, CONTROL: moved}
