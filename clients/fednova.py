"""The client of FedNova: Wang et al. 2020 (arXiv:2007.07481), section 5."""

import torch

from fedsim import WEIGHTS, Client, Parts, Trained
from fedsim.toolkit.tensors import change_dtype

WORK = "work"


class FedNovaClient(Client):
    """Sends its update divided by ||a_i||_1, and that number, so that the server needs only sums."""

    def setup(self) -> None:
        if self.train.optimizer != "sgd":
            raise ValueError("FedNova needs an update that is a weighted sum of gradients. Use train.optimizer: sgd")

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        work, weights = self.train.gradient_weight(trained.steps), dict(trained.weights)
        for name in self.model.parameters:
            received = instruction[WEIGHTS][name].to(change_dtype(weights[name].dtype))
            weights[name] = received + (weights[name] - received) / work
        return {WEIGHTS: weights, WORK: torch.tensor(work, dtype=torch.float64)}
