"""A model's loss on a client's own training rows, without training."""

import torch
from torch import Tensor

from fedsim import Client, ClientData, Parts, Weights

LOSS = "loss"


@torch.no_grad()
def mean_loss(client: Client, weights: Weights, instruction: Parts, state: Parts, data: ClientData) -> Tensor:
    rows = data.train
    parts = (part for _, part in client.model.parts_of(rows, client.train))
    with client.model.evaluating():
        totals = [client.loss(weights, part, instruction, state).mean().double() * len(part) for part in parts]
    return torch.stack(totals).sum() / len(rows)


def answer_loss(client: Client, instruction: Parts, state: Parts, data: ClientData) -> Parts:
    """The loss of the model that this client would start from."""
    return {LOSS: mean_loss(client, client.begin(instruction, state), instruction, state, data)}
