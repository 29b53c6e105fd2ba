"""MOON: Li, He and Song 2021 (arXiv:2103.16257), Algorithm 1."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat

from fedsim import Parts, Round
from fedsim.clients.moon import MU, TEMPERATURE
from fedsim.strategies.fedavg import FedAvg


class Moon(FedAvg):
    """MOON (Li, He and Song 2021): FedAvg whose clients add mu times a contrastive loss on their features.

    The paper adds a projection head to every method's network. Our features are the inputs of the model's last layer.
    """

    client = "moon"

    def __init__(
        self,
        mu: Annotated[NonNegativeFloat, Field(description="The weight of the contrastive loss; 0 is FedAvg.")] = 1.0,
        temperature: Annotated[PositiveFloat, Field(description="The contrastive loss's temperature.")] = 0.5,
    ) -> None:
        self.mu, self.temperature = mu, temperature

    def instruct(self, round: Round, client: str) -> Parts:
        return super().instruct(round, client) | {MU: self.mu, TEMPERATURE: self.temperature}

    def workload(self, round: Round, client: str) -> float:
        return 5 / 3  # two more forward passes
