"""FedLEASE: Wang et al. (github.com/lei-wang-link/FedLEASE)."""

from typing import Annotated

import numpy as np
from pydantic import Field

from fedsim import Cell, Parts, Round, Weights
from fedsim.clients.adapters import adapters_of, new_routers
from fedsim.strategies.lora import tree
from fedsim.strategies.lora.uploads import instruction
from fedsim.strategies.lora.warmup import EqualSteps, Joins, WarmUp, WarmUpStrategy
from fedsim.toolkit.pretrained import ROUTER, as_frozen


class FedLEASE(WarmUpStrategy):
    """FedLEASE (Wang et al.): one LoRA expert for each of M clusters of clients, mixed by a router.

    A client holds all M experts, and trains its own cluster's expert and a router. The router has 2M - 1 scores, M of
    them for the client's own expert, and each token keeps its best M. Experts and routers are averaged within a
    cluster, and the clusters are the same in all blocks.
    """

    client = "routed-adapter"

    def __init__(
        self,
        warmup: Annotated[WarmUp, Field(ge=1)] = 5,
        max_experts: Annotated[int, Field(ge=2, description="The largest number of clusters to try.")] = 4,
        equal_steps: EqualSteps = True,
        joins: Joins = None,
    ) -> None:
        super().__init__(warmup, equal_steps, joins or {})
        self.max_experts = max_experts

    def setup(self, round: Round) -> None:
        self.groups: tree.Partition = []
        self.routers: Weights = {}
        """The routers' common starting weights."""
        super().setup(round)

    def form_groups(self, round: Round) -> None:
        apart = np.mean([tree.distances(rows, "cosine") for rows in self.features()], axis=0)
        counts = range(2, min(len(apart), self.max_experts + 1))
        self.groups = tree.best_cut(tree.build_tree(apart), apart, counts, tau=0).groups
        experts = max(self.groups) + 1
        self.routers = new_routers(adapters_of(round.model), 2 * experts - 1) if experts > 1 else {}
        self.uploads = {client: upload | self.routers for client, upload in self.uploads.items()}
        round.record(groups=experts)

    def place(self, round: Round) -> None:
        apart = np.mean([tree.distances_to_last(rows, "cosine") for rows in self.features()], axis=0)
        self.groups.append(tree.nearest_group(self.groups, apart, range(len(self.groups))))

    def instruct_member(self, round: Round, member: int) -> Parts:
        own, experts = self.groups[member], [self._expert(group) for group in range(max(self.groups) + 1)]
        others = self.once(("others", own), lambda: as_frozen(experts[:own] + experts[own + 1 :]))
        return instruction(self.shared_head() | experts[own], others, send=self.send())

    def send(self) -> list[str]:
        return [*super().send(), ROUTER]

    def echoed(self) -> Weights:
        return self.routers

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        return {"group": self.groups[self.members.index(client)] if client in self.members else None}

    def _expert(self, group: int) -> Weights:
        inside = [client for client, own in zip(self.members, self.groups, strict=True) if own == group]
        return self.once(group, lambda: self.mean(inside, [*self._factors, *self.routers]))
