"""APFL: Deng, Kamani and Mahdavi 2020 (arXiv:2003.13461)."""

from typing import Annotated

from pydantic import Field

from fedsim import Parts, Round
from fedsim.clients.apfl import ADAPTIVE, ALPHA
from fedsim.strategies.fedavg import FedAvg


class Apfl(FedAvg):
    """APFL (Deng et al. 2020): each client predicts with a learned mix of its personal model and the global model.

    Besides FedAvg's w, a client trains personal weights v through the mix `alpha` v + (1 - `alpha`) w. v starts from
    the first model that the client receives. If `adaptive`, alpha takes one gradient step a round and stays in [0, 1],
    as in the authors' code. That code mixes the two models' outputs, and we mix their weights and buffers. `train_loss`
    is the sum of the two losses, and `train.clip_norm` bounds both gradients together.
    """

    client = "apfl"
    personalised = True

    def __init__(
        self,
        alpha: Annotated[float, Field(ge=0, le=1, description="The personal model's initial share of the mix.")] = 0.5,
        adaptive: Annotated[bool, Field(description="Whether each client learns its own alpha.")] = True,
    ) -> None:
        self.alpha, self.adaptive = alpha, adaptive

    def instruct(self, round: Round, client: str) -> Parts:
        return super().instruct(round, client) | {ALPHA: self.alpha, ADAPTIVE: self.adaptive}

    def workload(self, round: Round, client: str) -> float:
        return 2.0
