"""FedLC: Zhang et al. 2022 (arXiv:2209.00189)."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat

from fedsim import Parts, Round
from fedsim.clients.fedlc import TAU
from fedsim.strategies.fedavg import FedAvg


class FedLC(FedAvg):
    """FedLC (Zhang et al. 2022): FedAvg whose clients calibrate their logits by their label counts.

    In training, a client with n_c rows of class c lowers that logit by `tau` n_c^(-1/4), so a class that it lacks drops
    out of its softmax. The softmax includes the row's own class, as in FL-bench, PFLlib and fluke. The counts stay with
    the client, and the model is evaluated with its plain logits.
    """

    client = "fedlc"

    def __init__(
        self, tau: Annotated[NonNegativeFloat, Field(description="The size of the margins; 0 is FedAvg.")] = 1.0
    ) -> None:
        self.tau = tau

    def instruct(self, round: Round, client: str) -> Parts:
        return super().instruct(round, client) | {TAU: self.tau}
