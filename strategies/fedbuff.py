"""FedBuff: Nguyen et al. 2022 (arXiv:2106.06639), Algorithm 1."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat

from fedsim import WEIGHTS, Updates, Weights
from fedsim.strategies.fedavg import FedAvg
from fedsim.toolkit.options import Count
from fedsim.toolkit.tensors import weighted_sum

Discount = Annotated[NonNegativeFloat, Field(description="A reply is weighted by (1 + staleness)^-discount.")]


def discount(staleness: int, power: float) -> float:
    return float((1 + staleness) ** -power)


class FedBuff(FedAvg):
    """FedBuff (Nguyen et al. 2022): asynchronous training that updates the model whenever `buffer` replies are in.

    w <- w + server_lr * mean_k (1 + staleness_k)^-discount delta_k. Stale changes to a variance could add up to less
    than zero, so buffers such as BatchNorm's move towards the clients' own values instead.
    """

    buffer = 10  # the option of that name is this flag

    def __init__(
        self,
        buffer: Annotated[Count, Field(description="The number of replies in each update of the model.")] = 10,
        server_lr: Annotated[PositiveFloat, Field(description="The server's learning rate.")] = 1.0,
        discount: Discount = 0.5,
        weighted: Annotated[bool, Field(description="Weight clients by their examples, instead of equally.")] = True,
    ) -> None:
        self.buffer, self.server_lr, self.discount, self.weighted = buffer, server_lr, discount, weighted

    def aggregate(self, updates: Updates) -> Weights:
        round, change = updates.round, {}
        sizes = torch.tensor(updates.examples if self.weighted else [1] * len(updates), dtype=torch.float64)
        discounts = sizes.new_tensor([discount(round.staleness[client], self.discount) for client in updates.clients])
        shares = sizes / sizes.sum() * discounts
        for name, stack in updates.stacked().items():
            if name in round.buffers:
                sent = torch.stack([round.sent[client][WEIGHTS][name] for client in updates.clients]).to(stack)
                change[name] = weighted_sum(sent - round.weights[name].to(stack) + stack, shares)
            else:
                change[name] = self.server_lr * weighted_sum(stack, shares)
        return change
