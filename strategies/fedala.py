"""FedALA: Zhang et al. 2023 (arXiv:2212.01197), Algorithm 1."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from fedsim import Parts, Round
from fedsim.clients.fedala import ETA, MIXED, SAMPLE
from fedsim.clients.layers import last_layers, model_of
from fedsim.strategies.finetune import TunedAtEvaluation


class FedALA(TunedAtEvaluation):
    """FedALA (Zhang et al. 2023): each client learns how much of each global weight to take in its last `layers`.

    Those layers start a round at own + W (global - own), where W has a value in [0, 1] for each weight. As in the
    authors' code, that starting point is the model that is evaluated, and W first trains until the loss of the last 10
    passes has a standard deviation under 0.1. We take that loss over all the training rows, and stop at 100 passes.
    """

    client = "fedala"
    takes_newcomers = True

    def __init__(
        self,
        layers: Annotated[
            NonNegativeInt, Field(description="The paper's p: how many of the last layers are mixed; 0 is FedAvg.")
        ] = 1,
        eta: Annotated[NonNegativeFloat, Field(description="The learning rate of the mixing weights.")] = 1.0,
        sample: Annotated[
            float, Field(gt=0, le=1, description="The paper's s: the share of a client's rows used to learn the mix.")
        ] = 0.8,
    ) -> None:
        self.layers, self.eta, self.sample = layers, eta, sample

    def setup(self, round: Round) -> None:
        last = last_layers(model_of(round), self.layers, "strategy.layers")
        self.mixed = [name for name in last if name not in round.buffers]

    def instruct(self, round: Round, client: str) -> Parts:
        return super().instruct(round, client) | {MIXED: self.mixed, ETA: self.eta, SAMPLE: self.sample}

    def workload(self, round: Round, client: str) -> float:
        return 1 + bool(self.layers) * self.sample / 3  # under frozen first layers a step is a forward pass
