"""The graph of each round."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import networkx
import numpy as np

from fedsim.common.errors import SettingError
from fedsim.common.exhibits import Graph
from fedsim.common.randomness import stream
from fedsim.core.topology.graphs import MAX_NODES, listed_graph, named_graph
from fedsim.core.topology.mixing import Mixing
from fedsim.scenario.schema import TopologySettings

_LAID_OUT_AT_MOST = 200


class Topology:
    """A round's graph follows from the seed and the round's number alone, so nothing of it is checkpointed."""

    def __init__(self, settings: TopologySettings, clients: Sequence[str], seed: int) -> None:
        if len(clients) > MAX_NODES:
            raise SettingError(
                "topology", f"there are {len(clients):,} clients, and a graph may have {MAX_NODES:,}. Use fewer."
            )
        self.settings = settings
        self._clients = clients
        self._seed = seed
        self._drawn = 0, self._draw(0)

    def graph(self, round: int) -> Mixing:
        """With every node and link up."""
        period = max(round - 1, 0) // self.settings.redraw if self.settings.redraw else 0
        if period != self._drawn[0]:
            self._drawn = period, self._draw(period)
        return self._drawn[1]

    def mixing(self, round: int, present: Iterable[str]) -> Mixing:
        """Among the nodes that are present, over the links that are up."""
        graph = self.graph(round)
        if self.settings.link_loss:
            draws = stream(self._seed, "lost links", round=round).random(graph.adjacency.shape)
            is_up = np.triu(draws >= self.settings.link_loss)
            graph = Mixing(graph.nodes, graph.adjacency & (is_up | is_up.T))
        return graph.among(present)

    def exhibit(self, round: int) -> Graph:
        graph, name = self.graph(round), self.settings.name
        places = []
        if name not in ("ring", "complete") and 2 < len(graph.nodes) <= _LAID_OUT_AT_MOST:
            places = list(networkx.kamada_kawai_layout(networkx.from_numpy_array(graph.adjacency)).values())
        caption = f"Topology: {name}, with {graph.edge_count:,} edges and a spectral gap of {graph.spectral_gap:.3g}."
        caption += " It changes; this is the last round's." * bool(self.settings.redraw)
        return Graph("The graph", graph.nodes, graph.edges(), caption, places)

    def _draw(self, period: int) -> Mixing:
        edges, count = self.settings.edges, len(self._clients)
        rng = stream(self._seed, "topology", round=period)
        if edges is None:
            graph = named_graph(self.settings, count, rng)
        else:
            graph = listed_graph(Path(edges) if isinstance(edges, str) else edges, self._clients)
        seats = rng.permutation(count).tolist() if period else range(count)
        adjacency = networkx.to_numpy_array(graph, nodelist=seats, dtype=bool)
        np.fill_diagonal(adjacency, False)
        return Mixing(self._clients, adjacency)
