"""FedRep: Collins et al. 2021 (arXiv:2102.07078), Algorithm 1."""

from typing import Annotated

from pydantic import Field

from fedsim import Parts, Round
from fedsim.clients.fedrep import HEAD_PASSES
from fedsim.strategies.fedper import FedPer, Layers


class FedRep(FedPer):
    """FedRep (Collins et al. 2021): each client trains its personal head first, and then the shared body.

    We weight the mean by examples.
    """

    client = "fedrep"

    def __init__(
        self,
        layers: Layers = 1,
        head_passes: Annotated[
            int, Field(ge=1, le=1000, description="How many steps the head takes for each step of the body.")
        ] = 5,
    ) -> None:
        super().__init__(layers)
        self.head_passes = head_passes

    def instruct(self, round: Round, client: str) -> Parts:
        return super().instruct(round, client) | {HEAD_PASSES: self.head_passes}

    def workload(self, round: Round, client: str) -> float:
        return 1 + bool(self.layers) * self.head_passes / 3  # under a frozen body a step is a forward pass
