"""A table's feature columns: what kind each is, what it learns from the training rows, and its numbers."""

import logging
from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedsim.data.cells import looks_like_dates
from fedsim.data.rows import Indices
from fedsim.data.spelling import in_order, name_key
from fedsim.data.summaries import Holdings, Kinds
from fedsim.data.table import ABSENT, Table
from fedsim.data.words import hash_words
from fedsim.errors import InputError
from fedsim.scenario.schema import DataSettings

logger = logging.getLogger("fedsim")

Kind = Literal["numeric", "date", "categorical", "text"]
MAX_CATEGORIES = 100
_TEXT_LENGTH = 3.0
"""A text's features have this Euclidean length, so that the usual learning rates suit short and long texts alike."""


class Feature(BaseModel):
    """One column, and the `width` inputs that it becomes."""

    name: str
    kind: Kind
    width: int
    mean: float = 0.0
    spread: float = 1.0
    categories: list[str] = []
    marks_missing: bool = False
    """Whether the last input says that the cell is empty."""
    is_raw: bool = False
    """Whether the one input is the number as written, a date's day or a category's place, and NaN where empty."""

    def encode(self, table: Table, rows: Indices, out: NDArray[Any]) -> None:
        """Write the inputs of some rows into `out`, which is zero."""
        key = table.key(self.name, "the model needs")
        if self.kind == "text":
            texts = table.texts(key)
            hashed = hash_words([texts[row] for row in rows], self.width).tocoo()
            out[hashed.row, hashed.col] = _TEXT_LENGTH * hashed.data
            return
        if self.is_raw and self.kind != "categorical":
            write_scaled(table, key, rows, _values(table, key, self.kind)[rows], 1.0, out[:, 0])
            return
        if self.kind == "categorical":
            found = table.categories(key)
            places = {value: place for place, value in enumerate(self.categories)}
            own = np.array([*(places.get(value, ABSENT) for value in found.keys), ABSENT])[found.codes[rows]]
            if self.is_raw:
                out[:, 0] = np.where(own == ABSENT, np.nan, own)
                return
            known = np.flatnonzero(own != ABSENT)  # a category that training never saw sets no input
            out[known, own[known]] = 1
            is_missing = found.codes[rows] == ABSENT
        else:
            values = _values(table, key, self.kind)[rows]
            is_missing = np.isnan(values)
            values[is_missing] = self.mean
            values -= self.mean
            if self.spread:  # the model learns nothing about a constant, so other values must not reach it
                write_scaled(table, key, rows, values, self.spread, out[:, 0])
        if self.marks_missing:
            out[:, -1] = is_missing


def write_scaled(table: Table, key: str, rows: Indices, values: NDArray[Any], spread: float, out: NDArray[Any]) -> None:
    """Divide into `out`. Only training rows set the spread, so another row's value can pass what `out` holds."""
    try:
        with np.errstate(over="raise"):
            np.divide(values, spread, out=out, casting="same_kind")
    except FloatingPointError:
        problem = f"is too far from the column's other values for {out.dtype.name}. Correct it or leave it empty."
        raise table.fault_at(key, int(rows[np.nanargmax(np.abs(values))]), problem) from None


def fit_features(table: Table, reserved: Collection[str], settings: DataSettings, holdings: Holdings) -> list[Feature]:
    """In the order of their keys, so that the order of a file's columns does not matter."""
    kinds = holdings.pool.kinds(table, _kinds(table, reserved, settings, holdings), len(holdings.rows))
    for header in [header for header, kind in kinds.values() if kind is None]:
        logger.warning("%s: column %r has no values, and is not used.", table.origin, header)
    features = [_fit(table, name, kind, settings, holdings) for _, (name, kind) in sorted(kinds.items()) if kind]
    if not features:
        keys = "data.keep and data.drop" if settings.keep else "data.drop"
        raise InputError(f"{table.origin}: no column is left to learn from. Check {keys}, and the file's separator.")
    return features


def _kinds(table: Table, reserved: Collection[str], settings: DataSettings, holdings: Holdings) -> Kinds:
    stated: dict[str, Kind] = {table.key(name, "data.text names"): "text" for name in settings.text}
    stated |= {table.key(name, "data.categorical names"): "categorical" for name in settings.categorical}
    training = table.sheets[: table.sheet_of_row[holdings.rows[-1]] + 1]
    sheet_with = {key: sheet for sheet in training for key in sheet.cells if key not in reserved}
    if kept := {table.key(name, "the scenario names") for name in settings.keep}:
        sheet_with = {key: sheet for key, sheet in sheet_with.items() if key in kept}
    for key, sheet in sheet_with.items():
        table.key(sheet.headers[key], f"{sheet.origin} has; add it, or list it under data.drop")
    return {key: (table.header(key), stated.get(key) or _infer_kind(table, key, holdings)) for key in sheet_with}


def _infer_kind(table: Table, key: str, holdings: Holdings) -> Kind | None:
    """By the training cells alone."""
    if any(looks_like_dates(sheet, key) for sheet in table.sheets):
        return "date"
    values, is_other = table.parse_numbers(key)
    if not np.isnan(values).any():
        return "numeric"
    is_number, is_other = ~np.isnan(values)[holdings.rows], is_other[holdings.rows]
    numbers, others = np.count_nonzero(is_number), np.count_nonzero(is_other)
    if numbers > others or not others:
        return "numeric" if numbers else None
    worded = holdings.rows[is_other]
    places = map(table.locate, worded[:: -(-len(worded) // 500)].tolist())
    sample = [str(sheet.cells[key][row].as_py()) for sheet, row in places]
    is_prose = np.mean([len(text.split()) for text in sample]) >= 3 and len(set(sample)) > len(sample) / 2
    return "text" if is_prose else "categorical"


def _fit(table: Table, name: str, kind: Kind, settings: DataSettings, holdings: Holdings) -> Feature:
    key, topic, is_raw = name_key(name), f"column {name!r}", settings.task == "none"
    if kind == "text" and not is_raw:
        return Feature(name=name, kind=kind, width=settings.text_features)
    if kind in ("categorical", "text"):
        found = table.categories(key)
        counts = holdings.counts(found.codes, len(found.keys))
        own = {found.keys[place]: int(counts[place]) for place in np.flatnonzero(counts).tolist()}
        pooled = holdings.pool.categories(f"{topic}: categories", own, key in map(name_key, settings.categorical))
        if is_raw:
            return Feature(name=name, kind="categorical", width=1, categories=in_order(pooled), is_raw=True)
        has_gaps = holdings.count(f"{topic}: gaps", len(holdings.rows) - counts.sum()) > 0
        categories = _commonest(table, name, pooled)
        return Feature(
            name=name, kind=kind, width=len(categories) + has_gaps, categories=categories, marks_missing=has_gaps
        )
    values = _values(table, key, kind)
    mean, spread = holdings.mean_and_spread(topic, values)
    if is_raw:
        return Feature(name=name, kind=kind, width=1, mean=mean, spread=spread, is_raw=True)
    is_missing = np.isnan(values)
    has_gaps = holdings.count(f"{topic}: gaps", is_missing[holdings.rows].sum() if is_missing.any() else 0) > 0
    return Feature(name=name, kind=kind, width=1 + has_gaps, mean=mean, spread=spread, marks_missing=has_gaps)


def _commonest(table: Table, name: str, counts: Mapping[str, int]) -> list[str]:
    if len(counts) > MAX_CATEGORIES:
        message = "%s: column %r has %d categories; only the commonest %d are told apart."
        logger.warning(message, table.origin, name, len(counts), MAX_CATEGORIES)
    return in_order(sorted(in_order(counts), key=lambda value: -counts[value])[:MAX_CATEGORIES])


def _values(table: Table, key: str, kind: Kind) -> NDArray[np.float64]:
    return table.dates(key) if kind == "date" else table.numbers(key, ", or list the column under data.categorical")
