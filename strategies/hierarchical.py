"""HierFAVG: Liu et al. 2020 (arXiv:1905.06641)."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from pydantic import Field

from fedsim import WEIGHTS, Cell, Parts, Round, SettingError, Strategy, Updates, Weights
from fedsim.toolkit.options import Count, Name, Names, brief, suggest
from fedsim.toolkit.tensors import apply_change, change_dtype, part_bytes, weighted_sum

_KEY = "strategy.groups"


class Hierarchical(Strategy):
    """HierFAVG (Liu et al. 2020): edge servers average their groups of clients, and the cloud averages the edges.

    The edges average in every round, and the cloud after every `edge_rounds` rounds (the paper's kappa_2). Both weight
    by the examples of the clients that replied. The one server simulates the edges too. Between the cloud's averages,
    the model that is evaluated is the average that the cloud would take.
    """

    has_server_step = True  # another step on the global model would not reach the edges
    not_checkpointed = ("groups", "_group_of")

    def __init__(
        self,
        groups: Annotated[
            Count | dict[Name, Names], Field(description="The number of edge servers, or a list of clients for each.")
        ] = 2,
        edge_rounds: Annotated[Count, Field(description="Rounds between the cloud's averages; 1 is FedAvg.")] = 2,
    ) -> None:
        self.groups, self.edge_rounds = groups, edge_rounds
        self.cloud_bytes = 0
        # These three count from the cloud's last mean.
        self.rounds_done = 0
        self.edges: dict[str, Weights] = {}
        self.examples: dict[str, int] = {}

    def setup(self, round: Round) -> None:
        self._group_of = _by_lot(self.groups, round) if isinstance(self.groups, int) else _by_name(self.groups, round)

    def instruct(self, round: Round, client: str) -> Parts:
        return {WEIGHTS: self.edges.get(self._group_of[client], round.weights)}

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        return {WEIGHTS: round.weights}

    def aggregate(self, updates: Updates) -> Weights:
        round, each = updates.round, updates.part(WEIGHTS).each()
        replied: dict[str, dict[str, int]] = defaultdict(dict)
        for client, examples in zip(updates.clients, updates.examples, strict=True):
            replied[self._group_of[client]][client] = examples

        self.edges = self.edges or dict.fromkeys(self._group_of.values(), round.weights)
        for group, sizes in replied.items():
            self.edges[group] = apply_change(self.edges[group], _mean(each, sizes))
            self.examples[group] = self.examples.get(group, 0) + sum(sizes.values())
        cloud = _mean(self.edges, self.examples)

        self.rounds_done += 1
        if self.rounds_done == self.edge_rounds:
            self.cloud_bytes += len(self.edges) * part_bytes(WEIGHTS, round.weights)
            self.rounds_done, self.edges, self.examples = 0, {}, {}
        round.record(cloud_bytes=self.cloud_bytes)
        return {name: cloud[name] - old for name, old in round.weights.items()}

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        return {"edge": self._group_of[client]}


def _mean(each: Mapping[str, Weights], sizes: Mapping[str, int]) -> Weights:
    """Average the entries of `each` that `sizes` names, weighted by those sizes."""
    counted, shares = [each[key] for key in sizes], torch.tensor(list(sizes.values()), dtype=torch.float64)
    stacks = ((name, torch.stack([tensors[name] for tensors in counted])) for name in counted[0])
    return {name: weighted_sum(stack.to(change_dtype(stack.dtype)), shares / shares.sum()) for name, stack in stacks}


def _by_lot(groups: int, round: Round) -> dict[str, str]:
    if groups > (count := len(round.clients)):
        raise SettingError(_KEY, f"it is {groups}, but there are only {count} clients. Lower it.")
    lots = round.rng("groups").permutation(count) % groups
    return dict(zip(round.clients, map(str, lots.tolist()), strict=True))


def _by_name(groups: Mapping[str, Sequence[str]], round: Round) -> dict[str, str]:
    group_of: dict[str, str] = {}
    for group, clients in groups.items():
        for client in clients:
            if client not in round.clients:
                raise SettingError(_KEY, f"there is no client {brief(client)}. {suggest(client, round.clients[:40])}")
            if group_of.setdefault(client, group) != group:
                raise SettingError(_KEY, f"client {brief(client)} is in two groups. Keep it in one.")
    if missing := [client for client in round.clients if client not in group_of]:
        raise SettingError(_KEY, f"client {brief(missing[0])} is in no group. Name every client, or give a number.")
    return group_of
