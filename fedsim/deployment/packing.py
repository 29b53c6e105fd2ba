"""A scenario as kits carry it: without its data, and with the user's own files beside it."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedsim.common.errors import InputError, SettingError, is_users_file
from fedsim.common.registry import DEPLOYMENT
from fedsim.data.assignment import without_test_site
from fedsim.data.server_rows import AT_THE_SERVER
from fedsim.data.site_mapping import read_mappings, stored_by_site
from fedsim.data.sources import AT_THE_SITES, find_origin
from fedsim.deployment.kit import FILES
from fedsim.deployment.own_rows import columns_read
from fedsim.engine.build import build_federation, method_spec, resolve_code
from fedsim.scenario import schema, yaml_text
from fedsim.scenario.data import THE_CLIENTS_OWN
from fedsim.scenario.document import Document
from fedsim.scenario.schema import Settings
from fedsim.scenario.user_code import package_root
from fedsim.store.moving import map_paths
from fedsim.transforms.every_client import uses_secure_sum_in_deployment

logger = logging.getLogger("fedsim")

_SIMULATED = ("compare", "partition")
_EACH_MACHINES = ("workers", "vectorize")


@dataclass(frozen=True)
class Packed:
    scenario: bytes
    files: dict[str, Path]
    """By its name in a kit, each file or folder that the scenario needs."""
    columns: list[str] = field(default_factory=list)
    """The columns that a simulation reads, if the data is at hand."""
    server_rows: str | list[str] | dict[str, Any] | None = None
    mappings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each site's mapping, which goes into that site's kit alone."""


def pack_for_kits(document: Document, sites: list[str]) -> Packed:
    document.override("runtime.name", DEPLOYMENT)
    with document.locating():
        settings = schema.validate(document.values)
        written = read_mappings(settings.data.mappings, document)
        mappings = stored_by_site(written, sites, is_strict=isinstance(settings.data.test, float | None))
        if settings.data.test_site:
            sites, _ = without_test_site(sites, settings.data.test_site)
        packed = replace(pack(document, settings, len(sites)), server_rows=server_source(document, settings))
        if settings.quorum > len(sites):
            raise SettingError("quorum", f"it is {settings.quorum}, but --sites names {len(sites)}. Lower it.")
    if settings.partition.name not in (None, "site"):
        logger.warning("The scenario's partition is ignored: each site is one client, with its own rows.")
    if not isinstance(settings.data.test, float | None):
        logger.warning("data.test is ignored: each site holds out a fifth of its rows, or names its own with --test.")
    return replace(packed, mappings=mappings, columns=_simulated_columns(document, settings))


def server_source(document: Document, settings: Settings) -> str | list[str] | dict[str, Any] | None:
    """`data.server`, as a real server finds it from any folder."""
    source, key = settings.data.server, "data.server"
    if not isinstance(source, float | None):
        return find_origin(key, source, document.folder_of(key)).stored
    if source:
        raise SettingError(
            key, "a share would take rows from the sites, which keep theirs. Name the server's own file."
        )
    return None


def _simulated_columns(document: Document, settings: Settings) -> list[str]:
    """The coordinator needs no data. Where it has some, `--check` can compare a site's columns with it."""
    try:
        if find_origin("data.source", settings.data.source, document.folder_of("data.source")).named:
            return []
    except SettingError:
        return []
    try:
        federation = build_federation(document)
    except InputError as error:
        logger.warning("On these rows the scenario would stop, and so it may at the sites: %s", error)
        return []
    for key, problem in federation.pool.needs:
        logger.warning("A site with rows like these will stop. %s: %s", key, problem)
    return columns_read(federation)


def pack(document: Document, settings: Settings, sites: int, is_local: bool = False) -> Packed:
    """Raises SettingError for what only a simulation can run. Local kits share folders, which may be large."""
    values = {key: value for key, value in document.values.items() if key not in _SIMULATED and value is not None}
    blocks, code = resolve_code(document)
    if settings.model.name is None and str(blocks["model"]["name"]).startswith("fedsim."):
        del blocks["model"]["name"]  # a built-in method's own, whose import path a site would take for outside code
    if isinstance(cohort := settings.clients_per_round, int) and cohort > sites:
        values["clients_per_round"] = "all"
    values["data"], column = _data_block(document, settings)
    values["partition"] = {"name": "site", "column": column}
    runtime = {key: value for key, value in values.get("runtime", {}).items() if key not in _EACH_MACHINES}
    values["runtime"] = runtime | {"name": DEPLOYMENT}
    if (spec := method_spec(document)).pools_sums:  # stated, so that a site can read it and no later site changes it
        is_secure = uses_secure_sum_in_deployment(settings, spec, sites)
        values["privacy"] = values.get("privacy", {}) | {"secure_sum": is_secure}

    paths = {Path(path) for path in code if is_users_file(path)}
    for key, block in blocks.items():
        named = block.values() if key == "data" else block if isinstance(block, list) else [block]
        names = [str(each and each.get("name")) for each in named]
        if any(name.startswith(("<", "__main__")) or "<locals>" in name for name in names):
            raise SettingError(key, "another machine cannot load it from this program. Name it as ./file.py:Name.")
        _replace_paths(block, paths.add)
    paths = {path for path in paths if not (is_local and path.is_dir())}
    root = package_root(Path(os.path.commonpath([path.parent for path in paths]))) if paths else Path()
    in_kit = {path: (FILES / path.relative_to(root)).as_posix() for path in sorted(paths)}
    blocks = _replace_paths(blocks, lambda path: f"./{in_kit[path]}" if path in in_kit else path)
    values |= blocks | {"data": values["data"] | blocks["data"]}
    return Packed(yaml_text.dump(values).encode(), {name: path for path, name in in_kit.items()})


def _data_block(document: Document, settings: Settings) -> tuple[dict[str, Any], str | None]:
    """Make the kits' `data` block, with a named set's defaults. Also gives the name of the column of sites."""
    if settings.data.is_the_clients_own:
        return {"source": THE_CLIENTS_OWN, "task": "none"}, None
    written, options = dict(document.values["data"]), (settings.partition.model_extra or {})
    column = options.get("column") or options.get("partition_by")
    try:
        named = find_origin("data.source", settings.data.source, document.folder_of("data.source")).named
    except SettingError:  # the coordinator needs no data
        named = None
    if named:
        written, column = dict(named.defaults) | written, column or named.site_column
    if not isinstance(settings.data.test, float):
        written.pop("test", None)
    written.pop("options", None)
    written.pop("mappings", None)
    if settings.data.server_has_rows:
        written["server"] = AT_THE_SERVER
    return written | {"source": AT_THE_SITES}, column


def _replace_paths(blocks: Any, rename: Callable[[Path], Any]) -> Any:
    return map_paths(blocks, lambda path: rename(path) if os.path.exists(path) else path)
