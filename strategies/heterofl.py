"""HeteroFL: Diao et al. 2021 (arXiv:2010.01264), Algorithm 1."""

import math
from collections import Counter
from typing import Annotated

import torch
from pydantic import Field

from fedsim import WEIGHTS, Cell, Round, Updates, Weights
from fedsim.clients.layers import model_of, narrow_shapes
from fedsim.strategies.sizes import Sized, deal
from fedsim.toolkit.tensors import corner

Width = Annotated[float, Field(gt=0, le=1)]


class HeteroFL(Sized):
    """HeteroFL (Diao et al. 2021): weak clients train a narrower network, made of the first units of each layer.

    Each weight moves by the mean update of the clients that hold it. That mean is weighted by examples, so that full
    widths give FedAvg. BatchNorm's statistics are averaged likewise, where the paper gathers them after training. We do
    not mask absent labels.
    """

    client = "narrow"
    reads = "sum"

    def __init__(
        self,
        widths: Annotated[
            tuple[Width, ...] | dict[str, Width],
            Field(
                min_length=1,
                description="Shares of each layer's units: a list, whose widest goes to the fastest clients, or one "
                "for each client by name.",
            ),
        ] = (1.0, 0.5, 0.25),
    ) -> None:
        self.widths = widths

    def setup(self, round: Round) -> None:
        self.size_of = dict(zip(round.clients, deal(self.widths, round), strict=True))
        if max(self.size_of.values()) < 1:
            raise ValueError("no client has width 1, so some units would never train. Add it, and shrink the model")
        self.shapes = {width: narrow_shapes(model_of(round), width) for width in set(self.size_of.values())}
        if len(self.shapes) > 1 and self.shapes[min(self.shapes)] == self.shapes[1]:
            raise ValueError("the model has no hidden layer to narrow. Use mlp, cnn or resnet18")

    def workload(self, round: Round, client: str) -> float:
        own, whole = (sum(map(math.prod, self.shapes[width].values())) for width in (self.size_of[client], 1))
        return own / whole

    def aggregate(self, updates: Updates) -> Weights:
        examples, change = Counter[float](), {}
        for client, count in zip(updates.clients, updates.examples, strict=True):
            examples[self.size_of[client]] += count
        for name, total in updates.part(WEIGHTS).sum().items():
            holders = torch.zeros_like(total)
            for width, count in examples.items():
                corner(holders, self.shapes[width][name]).add_(count)
            change[name] = total / holders.clamp(min=1)
        return change

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        return {"width": self.size_of[client]}
