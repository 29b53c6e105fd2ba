"""Our federated extension: clients fit a linear score to strong branching, and the server averages its weights."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedsim import WEIGHTS, ClientData, Exhibit, Parts, Reply, Round, SettingError, Table
from fedsim.clients.optimization.branch_and_cut.client import RESULTS, TreeCounter
from fedsim.clients.optimization.branch_and_cut.instances import instances_of
from fedsim.clients.optimization.branch_and_cut.linear import FEATURES, fit, labelled, linear
from fedsim.clients.optimization.branch_and_cut.problem import Floats
from fedsim.clients.optimization.branch_and_cut.tree import NodeLimit, solve


class LinearScore(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(len(FEATURES)))

    def forward(self, features: Tensor) -> Tensor:
        return (features * self.weight).sum(dim=-1)


@dataclass(frozen=True, kw_only=True)
class LearnedBranching(TreeCounter):
    """Round 1 fits the score, weighted by the nodes that it saw. Round 2 grows the trees with the average."""

    default_model = f"{__name__}:LinearScore"

    def defaults(self) -> dict[str, Any]:
        return {"data.test": 0, "rounds": 2}

    def setup(self) -> None:
        if not isinstance(self.model.module, LinearScore):
            raise SettingError("model", "learned-branching has a model of its own. Remove the model key.")

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        weight = instruction[WEIGHTS]["weight"]
        if data.round > 1:
            if RESULTS not in state:
                self.grow(partial(linear, weights=weight.tolist()), {}, state, data)
            return Reply({WEIGHTS: instruction[WEIGHTS]}, len(data.train))
        nodes: list[Floats] = []
        for instance in instances_of(data.train.cells):
            with suppress(NodeLimit):  # the nodes so far are labels all the same
                problem, options = self.load(instance), self.search(instance, data)
                solve(problem, cuts=self.cuts.function(), watch=lambda node, _: nodes.append(labelled(node)), **options)
        fitted = torch.from_numpy(fit(nodes)).to(weight) if nodes else weight
        return Reply({WEIGHTS: {"weight": fitted}}, max(len(nodes), 1))

    def exhibits_of_all(self, round: Round) -> Sequence[Exhibit]:
        caption = "Use them again with client.branching: {name: linear, weights: [...]}."
        weights = Table("The learned score", {"feature": FEATURES, "weight": round.weights["weight"]}, caption)
        return [*super().exhibits_of_all(round), weights]
