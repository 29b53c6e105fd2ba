"""The client of q-FedAvg: Li et al. 2020 (arXiv:1905.10497), Algorithm 2."""

import torch

from fedsim import WEIGHTS, Client, Parts, Trained
from fedsim.clients.losses import LOSS, mean_loss

RATE = "rate"
WITHHELD_LOSS = torch.finfo(torch.float32).min
"""Stands in for the loss of a site with too few rows, because a reply may hold no NaN."""


class QFedAvgClient(Client):
    """Also sends F_k(w^t), the loss of the model that it received, and its learning rate."""

    allows_dp_sgd = False  # that loss is exact

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        loss = mean_loss(self, instruction[WEIGHTS], instruction, state, trained.data)
        if not trained.data.floor.admits(len(trained.data.train), "the global model's loss on its rows"):
            loss = torch.full_like(loss, WITHHELD_LOSS)
        return {WEIGHTS: trained.weights, LOSS: loss, RATE: torch.tensor(trained.lr, dtype=torch.float64)}
