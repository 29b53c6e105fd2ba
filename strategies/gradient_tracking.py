"""Gradient tracking: Pu and Nedic 2018 (arXiv:1805.11454), with the local steps of Liu et al. 2023 (2301.01313)."""

from fedsim import Part, Round
from fedsim.clients.gradient_tracking import TRACKER
from fedsim.strategies.dsgd import Dsgd


class GradientTracking(Dsgd):
    """As `Dsgd`, and the nodes also mix their estimates of the network's mean gradient. Buffers have none."""

    client = "gradient-tracking"

    def expects(self, round: Round) -> dict[str, Part]:
        parameters = {name: tensor for name, tensor in round.weights.items() if name not in round.buffers}
        return super().expects(round) | {TRACKER: Part(parameters)}
