"""The client of q-FedAvg: Li et al. 2020 (arXiv:1905.10497), Algorithm 2."""

import torch

from fedsim.base.client import Client
from fedsim.clients.losses import LOSS, mean_loss
from fedsim.parts import WEIGHTS, Parts
from fedsim.training.plain import Trained

RATE = "rate"


class QFedAvgClient(Client):
    """Also sends F_k(w^t), the loss of the model that it received, and its learning rate."""

    allows_dp_sgd = False  # that loss is exact

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        loss = mean_loss(self, instruction[WEIGHTS], instruction, state, trained.data)
        return {WEIGHTS: trained.weights, LOSS: loss, RATE: torch.tensor(trained.lr, dtype=torch.float64)}
