"""FedProx: Li et al. 2020 (arXiv:1812.06127), Algorithm 2."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat

from fedsim import Parts, Round
from fedsim.clients.proximal import MU
from fedsim.strategies.fedavg import FedAvg


class FedProx(FedAvg):
    """FedProx (Li et al. 2020): FedAvg whose clients add (mu / 2) ||w - w_global||^2 to their loss.

    The paper samples clients by size and takes a plain mean. We sample uniformly and weight by size, as its experiments
    do, so that mu = 0 is FedAvg.
    """

    client = "proximal"

    def __init__(
        self, mu: Annotated[NonNegativeFloat, Field(description="The weight of the proximal term; 0 is FedAvg.")] = 0.01
    ) -> None:
        self.mu = mu

    def instruct(self, round: Round, client: str) -> Parts:
        return super().instruct(round, client) | {MU: self.mu}
