"""From a scenario's `topology` block to settings that have one meaning."""

import logging
from hashlib import sha256
from pathlib import Path

from fedsim.common.errors import SettingError, brief, suggest
from fedsim.common.files import absolute
from fedsim.scenario.document import Document
from fedsim.scenario.schema import TopologySettings

logger = logging.getLogger("fedsim")

_OPTIONS = {
    **dict.fromkeys(("ring", "torus", "star"), ("redraw",)),
    "complete": (),
    "random": ("p", "redraw"),
    "edges": ("edges",),
}


def resolve_topology(written: TopologySettings | None, document: Document) -> TopologySettings:
    """With its name filled in and its path made absolute."""
    settings = (written or TopologySettings()).model_copy()
    edges_key = "topology.edges"
    if settings.name and settings.name not in _OPTIONS:
        if not Path(settings.name).suffix:
            hint = suggest(settings.name, [name for name in _OPTIONS if name != "edges"])
            raise SettingError("topology.name", f"there is no {brief(settings.name)}. {hint} Your own is ./edges.csv.")
        settings.name, settings.edges, edges_key = "edges", settings.name, "topology.name"
    elif not settings.name or (edges_key in document.overridden and "topology.name" not in document.overridden):
        settings.name = "ring" if settings.edges is None else "edges"
    for option in ("p", "redraw", "edges"):
        if option not in _OPTIONS[settings.name] and getattr(settings, option) is not None:
            if f"topology.{option}" not in document.inherited:
                raise SettingError(f"topology.{option}", f"the topology {settings.name} does not take it. Remove it.")
            setattr(settings, option, None)
    if settings.name == "edges" and settings.edges is None:
        raise SettingError("topology.edges", "missing. Name a file, or list pairs of clients, as [[0, 1], [1, 2]].")
    if isinstance(settings.edges, str):
        settings.edges = str(absolute(settings.edges, document.folder_of(edges_key)))
    return settings


def refuse_unused(strategy: str, document: Document) -> None:
    """Like its options, a strategy's topology lapses when an override or an arm replaces the strategy."""
    problem = f"{strategy} sends everything through a server, and uses no topology."
    is_typed = any(key.partition(".")[0] == "topology" for key in document.overridden)
    if is_typed or "strategy.name" not in document.replaced:
        raise SettingError("topology", f"{problem} Remove it, or choose a strategy that has no server model.")
    logger.warning("The scenario's topology is ignored: %s", problem)


def file_digests(settings: TopologySettings) -> dict[str, str]:
    """So that a run does not resume on another graph."""
    path = settings.edges
    return {path: sha256(Path(path).read_bytes()).hexdigest()} if isinstance(path, str) else {}
