"""Decentralized SGD: Lian et al. 2017 (arXiv:1705.09056), with local training before each mixing."""

from fedsim import Part, Round, Updates, Weights
from fedsim.clients.dsgd import MODEL
from fedsim.strategies.peers import Peers, consensus_error


class Dsgd(Peers):
    """Decentralized SGD (Lian et al. 2017): each node trains its own model, and then w_i <- sum_j W_ij w_j.

    The run's model is the unweighted mean of the nodes' models. It is evaluated and saved, but never sent to a node.
    """

    client = "dsgd"

    def setup(self, round: Round) -> None:
        super().setup(round)
        self.start_observing(round, round.weights)

    def expects(self, round: Round) -> dict[str, Part]:
        return {MODEL: Part(round.weights)}

    def aggregate(self, updates: Updates) -> Weights:
        round = updates.round
        self.observe(round, self.relay(updates, *self.expects(round)), updates.part(MODEL).stacked())
        parameters = (stack for name, stack in self.observed.items() if name not in round.buffers)
        round.record(consensus_error=consensus_error(parameters))
        return {name: stack.mean(dim=0) - round.weights[name].to(stack) for name, stack in self.observed.items()}
