"""Ditto: Li et al. 2021 (arXiv:2012.04221), Algorithm 2."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat

from fedsim import Parts, Round
from fedsim.clients.ditto import PULL
from fedsim.strategies.fedavg import FedAvg


class Ditto(FedAvg):
    """Ditto (Li et al. 2021): besides FedAvg, each client trains a personalised model that stays near the global one.

    The personalised model starts from the first global model that the client receives.
    """

    client = "ditto"
    personalised = True

    def __init__(
        self,
        pull: Annotated[
            NonNegativeFloat, Field(description="The pull towards the global model (lambda); 0 is local training.")
        ] = 0.1,
    ) -> None:
        self.pull = pull

    def instruct(self, round: Round, client: str) -> Parts:
        return super().instruct(round, client) | {PULL: self.pull}

    def workload(self, round: Round, client: str) -> float:
        return 2.0
