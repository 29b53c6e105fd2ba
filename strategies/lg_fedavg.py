"""LG-FedAvg: Liang et al. 2020 (arXiv:2001.01523)."""

from typing import Annotated

from pydantic import Field, NonNegativeInt

from fedsim import Model, Parts, Round, Updates, Weights
from fedsim.clients.layers import last_layers
from fedsim.clients.personal_layers import START
from fedsim.strategies.fedper import SharedLayers


class LGFedAvg(SharedLayers):
    """LG-FedAvg (Liang et al. 2020): each client keeps its first layers, and only the last layers are averaged.

    The authors start from a model that FedAvg has trained, which `warmup` rounds provide here. Their code weights
    clients equally, and we weight the mean by examples.
    """

    reads = "sum"

    def __init__(
        self,
        shared_layers: Annotated[
            NonNegativeInt, Field(description="How many of the last layers are averaged; 0 is local training.")
        ] = 1,
        warmup: Annotated[NonNegativeInt, Field(description="Initial rounds of FedAvg on the whole model.")] = 0,
    ) -> None:
        self.shared_layers, self.warmup = shared_layers, warmup
        self.started: set[str] = set()
        """The clients that have trained since the warm-up, and so hold their own layers."""

    def choose_personal(self, model: Model) -> list[str]:
        shared = last_layers(model, self.shared_layers, "strategy.shared_layers")
        return [name for name in model.names if name not in shared]

    def instruct(self, round: Round, client: str) -> Parts:
        if 0 < self.warmup < round.number and self.personal and client not in self.started:
            return super().instruct(round, client) | {START: {name: round.weights[name] for name in self.personal}}
        return super().instruct(round, client)

    def aggregate(self, updates: Updates) -> Weights | None:
        # Client-level privacy hides who took part, so there the starting layers go out every time.
        if 0 < self.warmup < updates.round.number and updates.round.privacy_level != "client":
            self.started.update(updates.clients)
        return super().aggregate(updates)

    def _shared(self, round: Round) -> Weights:
        return dict(round.weights) if self.warmup and round.number <= self.warmup else super()._shared(round)
