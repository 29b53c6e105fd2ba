"""A graph's Metropolis weights."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedsim.data.federated import Roster


class Mixing:
    """A graph of clients with its Metropolis mixing weights, as `round.mixing()` gives it.

    W_ij = 1 / (1 + max(deg i, deg j)) on the edges, and the diagonal has the rest of each row. So W is symmetric and
    doubly stochastic on any graph, and mixing keeps the nodes' mean.

    Args:
        nodes: The clients' names.
        adjacency: A symmetric matrix that is True where two nodes share an edge.
    """

    def __init__(self, nodes: Iterable[str], adjacency: NDArray[np.bool_]) -> None:
        self.nodes = Roster(nodes)
        self.adjacency = adjacency
        self.edge_count = int(adjacency.sum()) // 2

    @cached_property
    def matrix(self) -> NDArray[np.float64]:
        """W, in the order of `nodes`."""
        degrees = self.adjacency.sum(axis=1)
        weights: NDArray[np.float64] = self.adjacency / (1 + np.maximum.outer(degrees, degrees))
        np.fill_diagonal(weights, 1 - weights.sum(axis=1))
        return weights

    @cached_property
    def spectral_gap(self) -> float:
        """1 - ||W - 11'/N||: the least share of the nodes' disagreement that one mixing removes."""
        return float(1 - np.abs(np.linalg.eigvalsh(self.matrix - 1 / len(self.nodes))).max())

    def neighbours(self, node: str) -> dict[str, float]:
        """The weight of each of a node's neighbours. The node's own weight is 1 minus their sum."""
        row = self.nodes.numbers[node]
        return {self.nodes[column]: self.matrix.item(row, column) for column in np.flatnonzero(self.adjacency[row])}

    def edges(self) -> list[tuple[str, str, float]]:
        """Each edge once, as (node, node, weight)."""
        pairs = np.argwhere(np.triu(self.adjacency)).tolist()
        return [(self.nodes[row], self.nodes[column], self.matrix.item(row, column)) for row, column in pairs]

    def among(self, present: Iterable[str]) -> "Mixing":
        """The weights made anew without the other nodes and their edges."""
        nodes = tuple(present)
        if nodes == self.nodes:
            return self
        kept = [self.nodes.numbers[node] for node in nodes]
        return Mixing(nodes, self.adjacency[np.ix_(kept, kept)])
