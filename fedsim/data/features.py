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
from fedsim.errors import InputError, SettingError
from fedsim.scenario.schema import DataSettings

logger = logging.getLogger("fedsim")

Kind = Literal["numeric", "date", "categorical", "text"]
MAX_CATEGORIES = 100
UNLISTED_VALUES = 12
"""A site names the categories of a column with more values, which may be names or ids, only if told to."""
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
    unknown_is_missing: bool = False
    """Whether a value outside `categories` counts as an empty cell, as a withheld one did in training."""

    def encode(self, table: Table, rows: Indices, out: NDArray[Any], withheld: Indices | None = None) -> None:
        """Write the inputs of some rows into `out`, which is zero. The `withheld` rows' numbers count as missing."""
        key = table.key(self.name, "the model needs")
        if self.kind == "text":
            texts = table.texts(key)
            hashed = hash_words([texts[row] for row in rows], self.width).tocoo()
            out[hashed.row, hashed.col] = _TEXT_LENGTH * hashed.data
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
            is_missing = (own if self.unknown_is_missing else found.codes[rows]) == ABSENT
        else:
            values = _values(table, key, self.kind)[rows]
            if withheld is not None and len(withheld):
                values[np.isin(rows, withheld)] = np.nan
            if self.is_raw:
                write_scaled(table, key, rows, values, 1.0, out[:, 0])
                return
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


def fit_features(
    table: Table, reserved: Collection[str], settings: DataSettings, holdings: Holdings, min_count: int
) -> tuple[list[Feature], dict[str, Indices]]:
    """The features, and by name the rows whose value is withheld. `min_count` is the floor that all sites share.

    They are in the order of their keys, so that the order of a file's columns does not matter.
    """
    pool, found = holdings.pool, _kinds(table, reserved, settings, holdings)
    pool.columns = [header for _, (header, kind) in sorted(found.items()) if kind]
    _require_listed(table, found, settings, holdings)  # before any site names a category
    told = [key for key, (_, kind) in found.items() if kind and _may_tell_kind(table, key, kind, settings, holdings)]
    kinds = pool.kinds(table, found, len(holdings.rows), told)
    _require_listed(table, {key: kinds[key] for key in found if kinds[key][1] != found[key][1]}, settings, holdings)
    for key, header in [(key, header) for key, (header, kind) in kinds.items() if kind is None]:
        cause = f"has under {min_count} values at each site (privacy.min_count)" if found[key][1] else "has no values"
        logger.warning("%s: column %r %s, and is not used.", table.origin, header, cause)
    features, withheld = [], {}
    for _, (name, kind) in sorted(kinds.items()):
        if kind == "text" and settings.task != "none":
            features.append(Feature(name=name, kind=kind, width=settings.text_features))
        elif kind in ("categorical", "text"):
            features.append(_fit_categories(table, name, settings, holdings, min_count))
        elif kind:
            feature, withheld[name] = _fit_numbers(table, name, kind, settings, holdings)
            features.append(feature)
    if not features:
        if pool.columns:
            raise SettingError(
                "privacy.min_count",
                f"no site has {min_count} training rows with a value in any one column, so none may be summarised. "
                "Give the sites more rows or, if the data is public, set it to 1.",
            )
        keys = "data.keep and data.drop" if settings.keep else "data.drop"
        raise InputError(f"{table.origin}: no column is left to learn from. Check {keys}, and the file's separator.")
    return features, withheld


def _require_listed(table: Table, kinds: Kinds, settings: DataSettings, holdings: Holdings) -> None:
    """Free text and columns of many values are where names are, so a site reads neither unasked."""
    if not holdings.pool.floor:
        return
    unlisted = {key: found for key, found in kinds.items() if not _is_listed(key, settings)}
    if texts := [header for header, kind in unlisted.values() if kind == "text"]:
        holdings.pool.require(
            "data.text",
            f"there is free text in {_columns(texts)}, which a site reads only if the scenario lists it. "
            "List it under data.drop or, to learn from it, data.text.",
        )
    worded = {key: header for key, (header, kind) in unlisted.items() if kind == "categorical"}
    if varied := [header for key, header in worded.items() if _most_values(table, key, holdings) > UNLISTED_VALUES]:
        holdings.pool.require(
            "data.categorical",
            f"a site has over {UNLISTED_VALUES} different values in {_columns(varied)}, as with names and ids. "
            "List each under data.drop or, if its values may leave the sites, data.categorical.",
        )


def _columns(headers: list[str]) -> str:
    return f"column {headers[0]!r}" if len(headers) == 1 else f"the columns {', '.join(map(repr, headers))}"


def _most_values(table: Table, key: str, holdings: Holdings) -> int:
    """The most different values that one site has in its training rows."""
    found = table.categories(key)
    codes = found.codes[holdings.rows]
    pairs = np.unique((holdings.owners * len(found.keys) + codes)[codes != ABSENT])
    return int(np.bincount(pairs // max(len(found.keys), 1)).max(initial=0))


def _is_listed(key: str, settings: DataSettings) -> bool:
    return key in map(name_key, [*settings.text, *settings.categorical])


def _may_tell_kind(table: Table, key: str, kind: Kind, settings: DataSettings, holdings: Holdings) -> bool:
    """A column's kind would show that a site has a value in it."""
    if not holdings.pool.floor or holdings.pool.floor.min_count == 1 or _is_listed(key, settings):
        return True
    is_worded = kind in ("categorical", "text")
    is_present = table.categories(key).codes != ABSENT if is_worded else ~np.isnan(_values(table, key, kind))
    return holdings.count_clients_with(is_present, f"the summary of column {table.header(key)!r}") > 0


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


def _fit_categories(table: Table, name: str, settings: DataSettings, holdings: Holdings, min_count: int) -> Feature:
    found, topic, pool = table.categories(name_key(name)), f"column {name!r}", holdings.pool
    counts = holdings.counts(topic, found.codes, len(found.keys))
    own = {found.keys[place]: int(counts[place]) for place in np.flatnonzero(counts).tolist()}
    pooled, has_floor = pool.categories(f"{topic}: categories", own), min_count > 1
    if pool.is_open(f"{topic}: categories"):
        return Feature(name=name, kind="categorical", width=1)
    if has_floor and found.keys and not pooled and not pool.is_alone:
        message = "%s: no value of column %r has %d rows at any site (privacy.min_count), so all count as missing."
        logger.warning(message, table.origin, name, min_count)
    if settings.task == "none":
        return Feature(name=name, kind="categorical", width=1, categories=in_order(pooled), is_raw=True)
    categories = _commonest(table, name, pooled)
    known = set(categories if has_floor else found.keys)
    is_missing = np.array([*(key not in known for key in found.keys), True])[found.codes]
    has_gaps = holdings.any_has(f"{topic}: gaps", is_missing) or not categories
    return Feature(
        name=name,
        kind="categorical",
        width=len(categories) + has_gaps,
        categories=categories,
        marks_missing=has_gaps,
        unknown_is_missing=has_floor,
    )


def _fit_numbers(
    table: Table, name: str, kind: Kind, settings: DataSettings, holdings: Holdings
) -> tuple[Feature, Indices]:
    values, topic = _values(table, name_key(name), kind), f"column {name!r}"
    scaling = holdings.scaling(topic, values)
    feature = Feature(name=name, kind=kind, width=1, mean=scaling.mean, spread=scaling.spread)
    if settings.task == "none":  # nothing is scaled, so no value can be too far out
        feature.is_raw = True
        return feature, holdings.withheld_cells(values, scaling._replace(spread=0.0))
    feature.marks_missing = holdings.any_has(f"{topic}: gaps", np.isnan(values))
    feature.width += feature.marks_missing
    return feature, holdings.withheld_cells(values, scaling)


def _commonest(table: Table, name: str, counts: Mapping[str, int]) -> list[str]:
    if len(counts) > MAX_CATEGORIES:
        message = "%s: column %r has %d categories; only the commonest %d are told apart."
        logger.warning(message, table.origin, name, len(counts), MAX_CATEGORIES)
    return in_order(sorted(in_order(counts), key=lambda value: -counts[value])[:MAX_CATEGORIES])


def _values(table: Table, key: str, kind: Kind) -> NDArray[np.float64]:
    return table.dates(key) if kind == "date" else table.numbers(key, ", or list the column under data.categorical")
