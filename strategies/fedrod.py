"""FedRoD: Chen and Chao 2022 (arXiv:2107.00778), with a linear personal head."""

from typing import Annotated

from pydantic import Field

from fedsim import Parts, Round
from fedsim.clients.fedrod import GAMMA
from fedsim.strategies.fedavg import FedAvg


class FedRoD(FedAvg):
    """FedRoD (Chen and Chao 2022): a class-balanced loss for the global model, and a personal head for each client.

    The global model trains on the cross-entropy of z_c + `gamma` log n_c, where the client has n_c rows of class c. In
    the same steps, the personal head trains on the plain cross-entropy of its logits added to z. That head is linear
    and starts at zero; there is no hypernetwork. The stored model is the global one. `train_loss` is the sum of the two
    losses, and `train.clip_norm` bounds their gradients together.
    """

    client = "fedrod"
    personalised = True

    def __init__(
        self,
        gamma: Annotated[
            float, Field(ge=0, le=4, description="The exponent of the label counts; at 0 the global model is FedAvg's.")
        ] = 1.0,
    ) -> None:
        self.gamma = gamma

    def instruct(self, round: Round, client: str) -> Parts:
        return super().instruct(round, client) | {GAMMA: self.gamma}
