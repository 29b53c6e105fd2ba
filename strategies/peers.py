"""The relay that stands in for the links of a network with no server."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fedsim import Exhibit, Parts, Round, Strategy, Updates, Weights
from fedsim.clients.inbox import NEIGHBOURS, START, address, mixing_dtype
from fedsim.toolkit.tensors import part_bytes
from fedsim.toolkit.training import Mixing


class Peers(Strategy):
    """Flower's clients cannot address each other, so each node's reply is passed on to its neighbours.

    A round's weights are made among the nodes that did reply, and a node's inbox is kept until it next replies. So
    both ends of an edge always mix the same two messages, whoever is absent, and the nodes' sum is kept.
    """

    uses_topology = True

    def setup(self, round: Round) -> None:
        self.origin: Any = round.weights
        """What every node starts from."""
        self.inboxes: dict[str, tuple[int, dict[str, float]]] = {}
        """By node, the round that it last replied in, and the weights of its neighbours then."""
        self.messages: dict[tuple[int, str], Parts] = {}
        """The messages that some inbox still needs, by round and sender."""
        self.observed: Weights = {}
        """What every node holds once it has mixed, along a first axis. Only the metrics use it."""

    def instruct(self, round: Round, client: str) -> Parts:
        if client not in self.inboxes:
            return {START: self.origin}
        number, neighbours = self.inboxes[client]
        return {NEIGHBOURS: neighbours} | {
            address(name, sender): part for sender in neighbours for name, part in self.messages[number, sender].items()
        }

    def relay(self, updates: Updates, *parts: str) -> Mixing:
        """Put these parts of each reply into its neighbours' inboxes, and count the traffic."""
        round, mixing = updates.round, updates.round.mixing(updates.clients)
        each = {name: updates.part(name).each() for name in parts}
        declared = self.expects(round)
        for node in mixing.nodes:
            self.inboxes[node] = round.number, mixing.neighbours(node)
            self.messages[round.number, node] = {name: each[name][node] for name in parts}
        awaited = {(number, sender) for number, neighbours in self.inboxes.values() for sender in neighbours}
        self.messages = {key: message for key, message in self.messages.items() if key in awaited}
        round.edge_bytes = 2 * mixing.edge_count * sum(part_bytes(name, declared[name].like) for name in parts)
        if round.topology:
            round.record(spectral_gap=round.topology.graph(round.number).spectral_gap)
        return mixing

    def start_observing(self, round: Round, start: Weights) -> None:
        """The rows share their memory until `observe`, because a site runs `setup` too and has no use for them."""
        count = len(round.clients)
        self.observed = {
            name: tensor.to(mixing_dtype(tensor)).expand(count, *tensor.shape) for name, tensor in start.items()
        }

    def observe(self, round: Round, mixing: Mixing, sent: Weights) -> None:
        """`sent` is stacked in the order of the mixing's nodes."""
        numbers = {client: number for number, client in enumerate(round.clients)}
        rows, matrix = torch.tensor([numbers[node] for node in mixing.nodes]), torch.from_numpy(mixing.matrix)
        for name, stack in sent.items():
            held = self.observed[name]
            mixed = matrix.to(held) @ stack.to(held).reshape(len(rows), -1)
            self.observed[name] = held.index_copy(0, rows, mixed.view(stack.shape))

    def report(self, round: Round) -> Sequence[Exhibit]:
        return [round.topology.exhibit(round.number)] if round.topology else []


def consensus_error(stacks: Iterable[torch.Tensor]) -> float:
    """mean_n ||x_n - mean x||^2, where each stack holds a piece of every node's x."""
    return sum(float((stack - stack.mean(dim=0)).square().sum()) / len(stack) for stack in stacks)
