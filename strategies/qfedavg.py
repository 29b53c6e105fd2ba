"""q-FedAvg: Li et al. 2020 (arXiv:1905.10497), Algorithm 2."""

from typing import Annotated, Literal

import torch
from pydantic import Field

from fedsim import Part, Round, RunError, Updates, Weights
from fedsim.clients.losses import LOSS
from fedsim.clients.qfedavg import RATE, WITHHELD_LOSS
from fedsim.strategies.fedavg import FedAvg
from fedsim.toolkit.tensors import weighted_sum

_LEAST_LOSS = 1e-10


class QFedAvg(FedAvg):
    """q-FedAvg (Li et al. 2020): clients with a higher loss F_k get more weight, so that results are more even.

    w <- w + sum_k p_k F_k^q delta_k / sum_k p_k F_k^q (1 + q L ||delta_k||^2 / F_k), with L = 1 / lr. That is the
    paper's sum of Delta_k over the sum of h_k. The paper samples clients by size; we weight them by size, p_k, so that
    q = 0 is FedAvg. Buffers take FedAvg's mean. A site that withholds its loss is given the other sites' mean loss.
    """

    client = "qfedavg"

    def __init__(
        self,
        q: Annotated[float, Field(ge=0, le=100, description="The exponent of the loss; 0 is FedAvg.")] = 0.1,
        loss: Annotated[
            Literal["global", "training"],
            Field(description="The loss of the received model, as in the paper, or the training loss, as in Flower."),
        ] = "global",
        weighted: Annotated[bool, Field(description="Weight clients by their examples, instead of equally.")] = True,
    ) -> None:
        self.q, self.loss, self.weighted = q, loss, weighted

    def expects(self, round: Round) -> dict[str, Part]:
        return super().expects(round) | dict.fromkeys((LOSS, RATE), Part(torch.zeros((), dtype=torch.float64)))

    def workload(self, round: Round, client: str) -> float:
        return 4 / 3  # one more forward pass

    def aggregate(self, updates: Updates) -> Weights:
        steps = {name: stack for name, stack in updates.stacked().items() if name not in updates.round.buffers}
        during = torch.tensor([WITHHELD_LOSS if loss is None else loss for loss in updates.losses], dtype=torch.float64)
        losses = updates.part(LOSS).stacked() if self.loss == "global" else during
        is_told = losses != WITHHELD_LOSS
        losses = losses.where(is_told, losses[is_told].mean() if is_told.any() else 1.0) + _LEAST_LOSS
        if (losses <= 0).any():
            raise RunError("q-FedAvg takes a power of each client's loss, and one is negative. Add a constant to it.")
        sizes = torch.tensor(updates.examples if self.weighted else [1] * len(updates), dtype=torch.float64)
        shares = sizes * (losses / losses.max()) ** self.q
        squares = sum(stack.double().square().reshape(len(updates), -1).sum(dim=1) for stack in steps.values())
        curvatures = (self.q * squares / (updates.part(RATE).stacked() * losses)).nan_to_num(0)  # at lr 0, 0 / 0
        shares /= (shares * (1 + curvatures)).sum()
        return updates.mean() | {name: weighted_sum(stack, shares) for name, stack in steps.items()}
