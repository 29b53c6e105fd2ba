"""The three baselines in xFedAlign's released code. Each explains the final model, once."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import nn

from fedsim import Parts, Round, SettingError
from fedsim.clients.explaining.tables import Array, normalise
from fedsim.clients.sparse import L1
from fedsim.strategies.fedavg import FedAvg
from fedsim.strategies.xfedalign.explainer import Explainer, MapsOption, Measure, WordRows
from fedsim.strategies.xfedalign.poisoning import PoisonClass, PoisonClients, Poisoning, PoisonStrength
from fedsim.strategies.xfedalign.prior import coarsen, combine
from fedsim.toolkit.options import Count


class LocalXai(Explainer):
    """A baseline of xFedAlign: each site keeps its own mean absolute integrated gradients for each class.

    The global table is their mean, and is only displayed. The authors explain the loss of a locally trained model. We
    explain the global model's class scores, so that every method explains the same function.
    """

    def source(self) -> Parts:
        return {"source": "gradients"}


class FedAttrAgg(LocalXai):
    """A baseline of xFedAlign: every site takes the median of the sites' integrated gradients, so drift is 0."""

    reads_each_later = True

    def __init__(
        self,
        pool: Annotated[Count, Field(description="The side of the squares that pixels are pooled in.")] = 4,
        poison_clients: PoisonClients = 0,
        poison_strength: PoisonStrength = 0.4,
        poison_class: PoisonClass = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.pool = pool
        self._poison = poison_clients, poison_strength, poison_class

    def setup(self, round: Round) -> None:
        super().setup(round)
        self.poisoning = Poisoning.of(round, self.layout, *self._poison) if self._poison[0] else None

    def bring_together(self, round: Round, own: dict[str, Array], honest: bool) -> tuple[Array, dict[str, Array]]:
        uploads = dict(own)
        if self.poisoning and not honest:
            uploads |= {site: self.poisoning.poisoned(own[site]) for site in self.poisoning.clients & own.keys()}
        if image := self.layout.image:
            uploads = {site: coarsen(table, image, self.pool) for site, table in uploads.items()}
        median = normalise(combine(list(uploads.values()), "median") if uploads else np.zeros(self.shape))
        return median, dict.fromkeys(own, median)


class _SparseAverage(FedAvg):
    client = "sparse"

    def __init__(self, l1: float) -> None:
        self.l1 = l1

    def instruct(self, round: Round, client: str) -> Parts:
        return super().instruct(round, client) | {L1: self.l1}


class FedXai(Explainer):
    """A baseline of xFedAlign: FedAvg on a linear model with an L1 penalty, explained by its own weights."""

    client = _SparseAverage.client

    def __init__(
        self,
        l1: Annotated[float, Field(ge=0, le=1e9, description="The L1 penalty on the weights.")] = 5e-4,
        maps: MapsOption = "example",
        measure: Measure = "auto",
        word_rows: WordRows = 5,
    ) -> None:
        super().__init__(maps, measure, word_rows, base=_SparseAverage(l1))
        self._matrix = ""

    def defaults(self) -> dict[str, Any]:
        return {"model": "linear"}

    def setup(self, round: Round) -> None:
        super().setup(round)
        layers = round.model.module.named_modules() if round.model else ()
        working = {name: layer for name, layer in layers if not isinstance(layer, nn.Sequential | nn.Flatten)}
        if [type(layer) for layer in working.values()] != [nn.Linear]:
            raise SettingError("model", "fed-xai is a linear model that explains itself. Make it linear.")
        self._matrix = f"{next(iter(working))}.weight".lstrip(".")

    def source(self) -> Parts:
        return {"source": "weights", "matrix": self._matrix}
