"""FedDyn: Acar et al. 2021 (arXiv:2111.04263), Algorithm 1."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from fedsim import WEIGHTS, Part, Parts, Round, Strategy, Updates, Weights
from fedsim.clients.feddyn import ALPHA


class FedDyn(Strategy):
    """FedDyn (Acar et al. 2021): a dynamic regulariser aligns each client's optimum with the global one.

    h <- h - (alpha / N) sum_k (w_k - w) over the cohort, and w <- mean_k w_k - h / alpha. The server stores the drift
    -h / alpha. As in the paper, all clients have equal weight. Buffers take the unweighted mean.
    """

    client = "feddyn"
    reads = "sum"
    has_server_step = True

    def __init__(
        self, alpha: Annotated[PositiveFloat, Field(description="The strength of the clients' penalty.")] = 0.01
    ) -> None:
        self.alpha = alpha
        self.drift: Weights = {}

    def instruct(self, round: Round, client: str) -> Parts:
        return super().instruct(round, client) | {ALPHA: self.alpha}

    def expects(self, round: Round) -> dict[str, Part]:
        return {WEIGHTS: Part(round.weights, self.reads, weighted=False)}

    def aggregate(self, updates: Updates) -> Weights:
        mean, share = updates.mean(), len(updates) / len(updates.round.clients)
        parameters = [name for name in mean if name not in updates.round.buffers]
        self.drift = {name: self.drift.get(name, 0) + share * mean[name] for name in parameters}
        return mean | {name: mean[name] + self.drift[name] for name in parameters}
