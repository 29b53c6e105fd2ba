"""The tables in a run folder, and explaining new rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from fedsim import InputError, NewRows
from fedsim.clients.explaining.layout import Layout
from fedsim.clients.explaining.reasons import effects
from fedsim.clients.explaining.tables import Array, leading, normalise
from fedsim.clients.explaining.vocabulary import name_own_features
from fedsim.strategies.xfedalign.findings import Findings
from fedsim.toolkit.data import csv_text

NAMES: tuple[str, ...] = "attributions.csv", "own_attributions.csv", "attributions.safetensors"
_ALIGNED, _OWN, _TENSORS = NAMES
GLOBAL = "global"
_ENTRIES_AT_ONCE = 2**22
_NEGLIGIBLE = 1e-7
"""The most importance that the words left out of a row of a CSV file hold together."""
_DIRECTIONS = {1: "for", -1: "against", 0: "varies"}
_REASON = "feature", "importance", "effect", "direction"


def write(found: Findings, folder: Path) -> None:
    names = [found.name(feature) for feature in range(found.layout.count)]
    labels = {site: site for site in found.own}
    while labels.get(GLOBAL) in {GLOBAL, *found.own}:  # a site of that name must not pass for the prior
        labels[GLOBAL] += " (site)"
    own, aligned = {}, {GLOBAL: (found.table, found.directions)}
    for site, directions in found.own_directions.items():
        own[labels[site]] = found.own[site], directions
        aligned[labels[site]] = found.aligned[site], np.where(np.isnan(directions), found.directions, directions)
    _write_csv(folder / _ALIGNED, aligned, found.layout, names)
    _write_csv(folder / _OWN, own, found.layout, names)
    tables = {GLOBAL: found.table} | {_key(site): table for site, table in found.aligned.items()}
    (folder / _TENSORS).write_bytes(safetensors.numpy.save(tables))


def _key(site: str) -> str:
    return f"site/{site}"


def _write_csv(path: Path, tables: dict[str, tuple[Array, Array]], layout: Layout, names: list[str]) -> None:
    """Write the positive label first, and each class's features by importance. Negligible words are left out."""
    least = layout.is_word * _NEGLIGIBLE / layout.count

    def lines(table: Array, directions: Array) -> Iterator[tuple[str, ...]]:
        for row in layout.class_order:
            order = leading(table[row], len(names))
            for feature in order[table[row, order] >= least[order]].tolist():
                direction = _DIRECTIONS.get(directions[row, feature], "")
                yield layout.classes[row], names[feature], f"{table[row, feature]:.8g}", direction

    rows = ((site, *line) for site, signed in tables.items() for line in lines(*signed))
    path.write_bytes(csv_text(("client", "class", "feature", "importance", "direction"), rows).encode())


def explain_rows(layout: Layout, rows: NewRows) -> dict[str, Any]:
    """Each row's largest effects on the positive label, or else on its prediction. A text's words come from the row."""

    @torch.no_grad()
    def scores(x: torch.Tensor) -> Array:
        return rows.predict(x).reshape(len(x), -1)[:, : len(layout.classes)].double().numpy()

    table, top = _read_table(rows, layout), min(rows.top, layout.count)
    at_once = -(-_ENTRIES_AT_ONCE // max(layout.count, rows.x[0].numel()))
    columns: dict[str, list[Any]] = {f"{kind}_{n + 1}": [] for n in range(top) for kind in _REASON}
    for start in range(0, len(rows.x), at_once):
        x = rows.x[start : start + at_once]
        classes = scores(x).argmax(axis=1) if layout.focus is None else np.full(len(x), layout.focus)
        found = layout.unit * effects(scores, x, layout, classes, table)
        shares = normalise(found, empty=0.0)
        for row, order in enumerate(leading(shares, top).tolist()):
            words: dict[int, str] = {}
            for column, features in layout.texts.items():
                words |= name_own_features(rows.texts[column][start + row], features)
            for rank, feature in enumerate(order, start=1):
                share, effect = float(shares[row, feature]), float(found[row, feature])
                cells = layout.name(feature, words.get(feature)), share, effect, layout.effect(classes[row], effect)
                for kind, cell in zip(_REASON, cells, strict=True):
                    columns[f"{kind}_{rank}"].append(cell if share else None)
    return columns


def _read_table(rows: NewRows, layout: Layout) -> Array:
    """The site's aligned table if it was measured, or else the global one. It only says which features to try."""
    path, own = rows.folder / _TENSORS, GLOBAL if rows.client is None else _key(rows.client)
    try:
        with safe_open(path, "numpy") as file:
            table: Array = file.get_tensor(own if own in set(file.keys()) else GLOBAL)
    except (OSError, SafetensorError, TypeError) as error:
        raise InputError(f"{path}: it cannot be read ({error}). Restore it from a copy, or run again.") from None
    if table.shape != (len(layout.classes), layout.count) or not np.isfinite(table).all():
        raise InputError(f"{path}: it is not this run's table. Restore it from a copy, or run again.")
    return table
