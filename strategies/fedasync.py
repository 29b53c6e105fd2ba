"""FedAsync: Xie, Koyejo and Gupta 2019 (arXiv:1903.03934), Algorithm 1."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat

from fedsim import WEIGHTS, Reading, Updates, Weights
from fedsim.strategies.fedbuff import Discount, discount
from fedsim.strategies.fedprox import FedProx
from fedsim.toolkit.tensors import change_dtype


class FedAsync(FedProx):
    """FedAsync (Xie et al. 2019): the server mixes in each client's model as soon as it arrives.

    x <- (1 - a) x + a x_new, where a = alpha (1 + staleness)^-discount.
    """

    buffer = 1
    reads: Reading = "sum"

    def __init__(
        self,
        alpha: Annotated[float, Field(gt=0, le=1, description="The mixing weight of a model that is not stale.")] = 0.6,
        discount: Discount = 0.5,
        mu: Annotated[NonNegativeFloat, Field(description="The weight of the clients' proximal term.")] = 0.005,
    ) -> None:
        super().__init__(mu)
        self.alpha, self.discount = alpha, discount

    def aggregate(self, updates: Updates) -> Weights:
        round, (client,) = updates.round, updates.clients
        share, change = self.alpha * discount(round.staleness[client], self.discount), {}
        for name, update in updates.mean().items():
            sent, now = (
                held[name].to(change_dtype(held[name].dtype)) for held in (round.sent[client][WEIGHTS], round.weights)
            )
            change[name] = share * (sent - now + update)
        return change
