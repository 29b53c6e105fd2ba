"""Federated averaging: McMahan et al. 2017 (arXiv:1602.05629), Algorithm 1."""

from fedsim import Reading, Strategy, Updates, Weights


class FedAvg(Strategy):
    """Federated averaging (McMahan et al. 2017): the model moves by the mean update, weighted by examples.

    w <- w + sum_k (n_k / n) (w_k - w), where n counts the examples of the clients that replied.
    """

    reads: Reading = "sum"
    takes_newcomers = True

    def aggregate(self, updates: Updates) -> Weights | None:
        return updates.mean() if updates.round.weights else None
