"""Gradient tracking: Pu and Nedic 2018 (arXiv:1805.11454), with the local steps of Liu et al. 2023 (2301.01313)."""

from fedsim import Part, Round
from fedsim.clients.gradient_tracking import TRACKER
from fedsim.strategies.dsgd import Dsgd


class GradientTracking(Dsgd):
    """Gradient tracking (Pu and Nedic 2018): `Dsgd` whose nodes also estimate the network's mean gradient.

    Each node corrects its steps towards that estimate, which removes the bias from non-IID data. Buffers are only
    mixed.
    """

    client = "gradient-tracking"

    def expects(self, round: Round) -> dict[str, Part]:
        parameters = {name: tensor for name, tensor in round.weights.items() if name not in round.buffers}
        return super().expects(round) | {TRACKER: Part(parameters)}
