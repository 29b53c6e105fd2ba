"""Multi-step MAML as a composition: each adaptation step is a level."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from fedsim import Weights
from fedsim.clients.klevel.problem import Level, Problem, Scope

_SUPPORT, _QUERY = (0, 0.5), (0.5, 1)


class Maml(Problem):
    """h_k(w) = w - lr * grad l_support(w) for each of `steps`, and f = l_query. A node's rows are its one task."""

    scope: Scope = "local"

    def __init__(
        self,
        steps: Annotated[int, Field(ge=1, le=50, description="Adaptation steps. Each is a level.")] = 3,
        lr: Annotated[float, Field(gt=0, description="The learning rate of an adaptation step.")] = 0.01,
    ) -> None:
        self._names = ["start", *(f"step{number}" for number in range(1, steps + 1))]
        self._lr = lr

    def levels(self) -> Sequence[Level]:
        if self.model.preparation.task == "none":
            raise ValueError("maml needs rows with something to predict. Name it in data.label")
        network, names = self.model.module, self._names
        return [
            Level(names[0], network, self._query_loss, rows=_QUERY),
            *(
                Level(name, network, value=partial(self._adapt, before), rows=_SUPPORT)
                for before, name in pairwise(names)
            ),
        ]

    def _query_loss(self, v: Any, batch: Any) -> Tensor:
        return self.model.criterion(getattr(v, self._names[-1])(batch.x), batch.y)

    def _adapt(self, before: str, v: Any, batch: Any) -> Weights:
        network = getattr(v, before)

        def support_loss(weights: Weights) -> Tensor:
            return self.model.criterion(torch.func.functional_call(network, weights, batch.x), batch.y).mean()

        weights = {name: tensor for name, tensor in network.named_parameters() if name in self.model.parameters}
        slopes = torch.func.grad(support_loss)(weights)
        return {name: tensor - self._lr * slopes[name] for name, tensor in weights.items()}
