"""FedPer: Arivazhagan et al. 2019 (arXiv:1912.00818), Algorithms 1 and 2."""

from typing import Annotated

from pydantic import Field, NonNegativeInt

from fedsim import WEIGHTS, Model, Part, Parts, Reading, Round, Updates, Weights
from fedsim.clients.layers import last_layers, model_of
from fedsim.strategies.fedavg import FedAvg

Layers = Annotated[NonNegativeInt, Field(description="How many of the last layers stay with each client; 0 is FedAvg.")]


class SharedLayers(FedAvg):
    """FedAvg on all the weights but the `personal` ones, which stay at their start in the stored model."""

    client = "personal-layers"
    personalised = True
    reads: Reading = "sum"

    def choose_personal(self, model: Model) -> list[str]:
        raise NotImplementedError

    def setup(self, round: Round) -> None:
        self.personal = self.choose_personal(model_of(round))

    def instruct(self, round: Round, client: str) -> Parts:
        return {WEIGHTS: shared} if (shared := self._shared(round)) else {}

    def expects(self, round: Round) -> dict[str, Part]:
        return {WEIGHTS: Part(shared, self.reads)} if (shared := self._shared(round)) else {}

    def aggregate(self, updates: Updates) -> Weights | None:
        return updates.mean() if self._shared(updates.round) else None

    def _shared(self, round: Round) -> Weights:
        return {name: tensor for name, tensor in round.weights.items() if name not in self.personal}


class FedPer(SharedLayers):
    """FedPer (Arivazhagan et al. 2019): clients share the body of the network, and each trains a personal head."""

    def __init__(self, layers: Layers = 1) -> None:
        self.layers = layers

    def choose_personal(self, model: Model) -> list[str]:
        return last_layers(model, self.layers, "strategy.layers")
