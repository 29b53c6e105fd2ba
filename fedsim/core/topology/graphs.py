"""The named graphs, and the user's own as pairs of client names in the scenario or in a table."""

import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import networkx
import numpy as np

from fedsim.common.errors import InputError, SettingError, brief, suggest
from fedsim.data.readers.paths import read_path
from fedsim.data.sheet import Reading
from fedsim.data.spelling import finder
from fedsim.data.table import Table
from fedsim.scenario.schema import TopologySettings

logger = logging.getLogger("fedsim")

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


_COLUMNS = "source", "target"
_FORM = "Give a table of two columns, source and target, with two clients' names in each row."


def listed_graph(edges: Path | Sequence[Sequence[str]], clients: Sequence[str]) -> networkx.Graph:
    """An edge has no direction, and one that is repeated or joins a client to itself adds nothing."""
    number_of = finder(clients)
    pairs, where = _read(edges, number_of) if isinstance(edges, Path) else (edges, lambda row: f"edge {row + 1}")
    check_edge_count(len(pairs))
    graph = networkx.empty_graph(len(clients))
    for row, pair in enumerate(pairs):
        if len(pair) != 2 or not all(pair):
            raise SettingError("topology.edges", f"{where(row)}: it is {brief(list(pair))}. Name two clients.")
        if strangers := [name for name in pair if number_of(name) < 0]:
            hint = suggest(strangers[0], clients[:40])
            raise SettingError("topology.edges", f"{where(row)}: there is no client {brief(strangers[0])}. {hint}")
        graph.add_edge(*map(number_of, pair))
    if not networkx.is_connected(graph):
        groups = sorted(networkx.connected_components(graph), key=len)
        first, second = clients[min(groups[0])], clients[min(groups[-1])]
        raise SettingError(
            "topology.edges",
            f"the graph is disconnected: it has {len(groups)} separate groups, and no path leads from {first!r} to "
            f"{second!r}, so they could never agree. Add an edge between the groups.",
        )
    return graph


def _read(path: Path, number_of: Callable[[str], int]) -> tuple[Sequence[Sequence[str]], Callable[[int], str]]:
    if not path.is_file():
        raise SettingError("topology.edges", f"there is no file {path}. Correct the path.")
    try:
        table = Table(read_path(path, Reading(wanted=_COLUMNS, verbatim=_COLUMNS, columns=_COLUMNS)).sheets)
    except InputError as error:
        if "data.columns" not in str(error):  # that advice is for the data's own files
            raise
        raise SettingError("topology.edges", f"{path}: its rows do not have two cells. {_FORM}") from None
    if table.sheets[0].cells.keys() != set(_COLUMNS):
        found = brief(list(table.sheets[0].headers.values()))
        raise SettingError("topology.edges", f"{path}: it has the columns {found}, and edges take no weights. {_FORM}")
    pairs = list(zip(*map(table.texts, _COLUMNS), strict=True))
    has_other_header = not any(number_of(name) >= 0 or name.isdecimal() for name in pairs[0])
    if has_other_header:
        logger.info("%s: %s names no client, so it is taken as the header.", table.where(0), brief(list(pairs[0])))
    return pairs[has_other_header:], lambda row: table.where(row + has_other_header)
