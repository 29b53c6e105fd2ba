"""The user's own graph: pairs of client names, in the scenario or in a table."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import networkx

from fedsim.common.errors import InputError, SettingError, brief, suggest
from fedsim.core.topology.shapes import check_edge_count
from fedsim.data.readers.paths import read_path
from fedsim.data.sheet import Reading
from fedsim.data.spelling import finder
from fedsim.data.table import Table

logger = logging.getLogger("fedsim")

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
