"""The tables in a run folder, and explaining new rows from them."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from fedsim import InputError, NewRows
from fedsim.clients.explaining.layout import Layout
from fedsim.clients.explaining.tables import Array, example_maps, leading
from fedsim.clients.explaining.vocabulary import name_own_features
from fedsim.strategies.xfedalign.findings import Findings
from fedsim.toolkit.data import csv_text
from fedsim.toolkit.options import brief

NAMES: tuple[str, ...] = "attributions.csv", "own_attributions.csv", "attributions.safetensors"
_ALIGNED, _OWN, _TENSORS = NAMES
GLOBAL = "global"
_ENTRIES_AT_ONCE = 2**22
_NEGLIGIBLE = 1e-7
"""The most importance that the words left out of a row of a CSV file hold together."""


def write(found: Findings, folder: Path) -> None:
    names = [found.name(feature) for feature in range(found.layout.count)]
    labels = {site: site for site in found.own}
    while labels.get(GLOBAL) in {GLOBAL, *found.own}:  # a site of that name must not pass for the prior
        labels[GLOBAL] += " (site)"
    aligned, own = ({labels[site]: table for site, table in each.items()} for each in (found.aligned, found.own))
    _write_csv(folder / _ALIGNED, {GLOBAL: found.table} | aligned, found.layout, names)
    _write_csv(folder / _OWN, own, found.layout, names)
    tables = {GLOBAL: found.table} | {_key(site): table for site, table in found.aligned.items()}
    (folder / _TENSORS).write_bytes(safetensors.numpy.save(tables))


def _key(site: str) -> str:
    return f"site/{site}"


def _write_csv(path: Path, tables: dict[str, Array], layout: Layout, names: list[str]) -> None:
    """Within a class, the most important first. Most of a vocabulary has no importance, and is left out."""
    least = layout.is_word * _NEGLIGIBLE / layout.count
    rows = (
        (site, label, names[feature], f"{row[feature]:.8g}")
        for site, table in tables.items()
        for label, row, order in zip(layout.classes, table, leading(table, len(names)), strict=True)
        for feature in order[row[order] >= least[order]].tolist()
    )
    path.write_bytes(csv_text(("client", "class", "feature", "importance"), rows).encode())


def explain_rows(layout: Layout, rows: NewRows) -> dict[str, Any]:
    """`feature_N` and `importance_N` from each row's map. A text's words come from the row itself."""
    table, top = _read_table(rows, layout), min(rows.top, layout.count)
    x, at_once = rows.x, -(-_ENTRIES_AT_ONCE // max(layout.count, rows.x[0].numel()))
    predicted = rows.outputs.reshape(len(x), -1)[:, : len(table)].argmax(dim=1).numpy()
    columns: dict[str, list[Any]] = {f"{kind}_{n + 1}": [] for n in range(top) for kind in ("feature", "importance")}
    for start in range(0, len(x), at_once):
        part = slice(start, start + at_once)
        maps = example_maps(table[predicted[part]], layout.magnitudes(x[part]))
        for row, (shares, order) in enumerate(zip(maps, leading(maps, top).tolist(), strict=True), start):
            words: dict[int, str] = {}
            for column, features in layout.texts.items():
                words |= name_own_features(rows.texts[column][row], features)
            for rank, feature in enumerate(order, start=1):
                share = float(shares[feature])
                columns[f"feature_{rank}"].append(layout.name(feature, words.get(feature)) if share else None)
                columns[f"importance_{rank}"].append(share or None)
    return columns


def _read_table(rows: NewRows, layout: Layout) -> Array:
    path, key = rows.folder / _TENSORS, GLOBAL if rows.client is None else _key(rows.client)
    try:
        with safe_open(path, "numpy") as file:
            table: Array | None = file.get_tensor(key) if key in set(file.keys()) else None
    except (OSError, SafetensorError, TypeError) as error:
        raise InputError(f"{path}: it cannot be read ({error}). Restore it from a copy, or run again.") from None
    if table is None and rows.client is not None:
        raise InputError(
            f"{path}: it has no table of {brief(rows.client)}, which was not measured. "
            "Leave out --client, or run again with a higher strategy.measure."
        )
    if table is None or table.shape != (len(layout.classes), layout.count) or not np.isfinite(table).all():
        raise InputError(f"{path}: it is not this run's table. Restore it from a copy, or run again.")
    return table
