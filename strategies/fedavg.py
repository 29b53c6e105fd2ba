"""Federated averaging: McMahan et al. 2017 (arXiv:1602.05629), Algorithm 1."""

from fedsim.base.strategy import Strategy
from fedsim.exchange.messages import Reading
from fedsim.exchange.updates import Updates
from fedsim.parts import Weights


class FedAvg(Strategy):
    """w <- w + sum_k (n_k / n) (w_k - w), where n counts the examples of the clients that replied."""

    reads: Reading = "sum"

    def aggregate(self, updates: Updates) -> Weights | None:
        return updates.mean() if updates.round.weights else None
