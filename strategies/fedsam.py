"""FedSAM: Qu et al. 2022 (arXiv:2206.02618), and Caldarola et al. 2022 (arXiv:2203.11834)."""

from typing import Annotated

from pydantic import Field

from fedsim import Parts, Round
from fedsim.clients.fedsam import RHO
from fedsim.strategies.fedavg import FedAvg


class FedSAM(FedAvg):
    """FedSAM (Qu et al. 2022): FedAvg whose clients use sharpness-aware minimisation.

    A step follows the batch's gradient at w + rho g / ||g||, where g is its gradient at w. The second pass leaves
    BatchNorm's statistics unchanged.
    """

    client = "fedsam"

    def __init__(
        self,
        rho: Annotated[
            float, Field(ge=0, allow_inf_nan=False, description="The radius of SAM's perturbation; 0 is FedAvg.")
        ] = 0.05,
    ) -> None:
        self.rho = rho

    def instruct(self, round: Round, client: str) -> Parts:
        return super().instruct(round, client) | {RHO: self.rho}

    def workload(self, round: Round, client: str) -> float:
        return 2.0
