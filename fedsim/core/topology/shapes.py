"""The named graphs, on the nodes 0 to N - 1."""

import math

import networkx
import numpy as np

from fedsim.common.errors import SettingError
from fedsim.scenario.schema import TopologySettings

MAX_NODES = 2_000
MAX_EDGES = 200_000
_DRAWS_AT_MOST = 200
_LEAST_CHANCE = 1e-15  # networkx divides by log(1 - chance)


def named_graph(settings: TopologySettings, count: int, rng: np.random.Generator) -> networkx.Graph:
    if settings.name == "ring":
        return networkx.cycle_graph(count)
    if settings.name == "star":
        return networkx.star_graph(count - 1)
    if settings.name == "torus":
        grid = networkx.grid_2d_graph(*_torus_sides(count), periodic=True)
        return networkx.convert_node_labels_to_integers(grid, ordering="sorted")
    pairs = count * (count - 1) // 2
    if settings.name == "complete":
        check_edge_count(pairs)
        return networkx.complete_graph(count)
    chance = settings.p or _ample_chance(count)
    check_edge_count(round(chance * pairs))
    for _ in range(_DRAWS_AT_MOST):
        graph = networkx.fast_gnp_random_graph(count, max(chance, _LEAST_CHANCE), seed=int(rng.integers(2**63)))
        if networkx.is_connected(graph):
            return graph
    raise SettingError(
        "topology.p",
        f"none of {_DRAWS_AT_MOST} random graphs on {count} clients was connected at {chance:g}. "
        f"Raise it to about {_ample_chance(count):.2g}, or remove it.",
    )


def check_edge_count(edges: int) -> None:
    if edges > MAX_EDGES:
        raise SettingError("topology", f"it has {edges:,} edges, and the limit is {MAX_EDGES:,}. Use a sparser graph.")


def _ample_chance(count: int) -> float:
    """Twice the chance of an edge above which a large random graph is connected."""
    return min(2 * math.log(count) / count, 1.0)


def _torus_sides(count: int) -> tuple[int, int]:
    rows = max(side for side in range(1, math.isqrt(count) + 1) if count % side == 0)
    if rows == 1:
        raise SettingError(
            "topology",
            f"{count} clients do not fill a torus of two or more rows. Use a ring, or {max(count + 1, 4)} clients.",
        )
    return rows, count // rows
