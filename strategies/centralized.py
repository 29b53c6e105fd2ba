"""No privacy: what one model reaches on all the clients' rows together."""

from collections.abc import Sequence

from fedsim import Round
from fedsim.strategies.fedavg import FedAvg


class Centralized(FedAvg):
    """A baseline without federation: one model trains on all the clients' rows pooled.

    A round is one client's training on the pooled rows. Each client is still evaluated on its own test rows.
    """

    pools_rows = True

    def select(self, round: Round) -> Sequence[str]:
        return round.clients[:1]
