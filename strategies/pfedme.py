"""pFedMe: Dinh, Tran and Nguyen 2020 (arXiv:2006.08848)."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from fedsim import Parts, Round
from fedsim.clients.pfedme import INNER_STEPS, PERSONAL_LR, PULL
from fedsim.strategies.fedavg import FedAvg


class PFedMe(FedAvg):
    """pFedMe (Dinh et al. 2020): each client's personalised model solves a proximal problem around the global model.

    On each batch, a client takes `inner_steps` of plain SGD on f(theta) + (pull / 2) ||theta - w||^2. The scenario's
    optimiser then moves w along pull (theta - w). The server averages w, and the paper's beta is `server.lr`. Buffers
    are theta's.

    As in the authors' code, theta carries over from batch to batch, and the mean is weighted by examples. In that code
    every client trains in every round. Here only the cohort does, and a client is evaluated with its latest theta.
    """

    client = "pfedme"
    personalised = True

    def __init__(
        self,
        pull: Annotated[
            PositiveFloat, Field(description="The paper's lambda; a lower value personalises more.")
        ] = 15.0,
        inner_steps: Annotated[int, Field(ge=1, le=1000, description="The paper's K: steps on each batch.")] = 5,
        personal_lr: Annotated[
            PositiveFloat | None,
            Field(
                description="The inner steps' learning rate. Default: lr / (1 + lr x pull), which is stable if "
                "`train.lr` is."
            ),
        ] = None,
    ) -> None:
        if personal_lr and personal_lr * pull >= 2:
            raise ValueError(f"at this pull the inner steps diverge. Lower strategy.personal_lr below {2 / pull:.3g}")
        self.pull, self.inner_steps, self.personal_lr = pull, inner_steps, personal_lr

    def instruct(self, round: Round, client: str) -> Parts:
        options = {PULL: self.pull, INNER_STEPS: self.inner_steps, PERSONAL_LR: self.personal_lr}
        return super().instruct(round, client) | options

    def workload(self, round: Round, client: str) -> float:
        return self.inner_steps
