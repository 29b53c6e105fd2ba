"""A table's input columns: what each learns from the training rows, and the numbers that it becomes.

Texts become hashed words and pairs of words. Hashing needs no vocabulary, so no site has to reveal one.
"""

import logging
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from fedsim.common.errors import InputError, SettingError
from fedsim.data import quantities
from fedsim.data.columns import agree_on_columns
from fedsim.data.conventions import MISSING, SURE_CODES
from fedsim.data.indices import Indices
from fedsim.data.kinds import BOUNDS, Kind
from fedsim.data.notation import FORMAT_1, Notation, Signs
from fedsim.data.spelling import in_order, name_key
from fedsim.data.summaries import Holdings
from fedsim.data.table import ABSENT, Table
from fedsim.scenario.data import DataSettings

logger = logging.getLogger("fedsim")

MAX_CATEGORIES = 100
_LEAST_LIMIT = 5.0
TEXT_LENGTH = 3.0
"""A text's features have this Euclidean length, so that the usual learning rates suit short and long texts alike."""


class Feature(BaseModel):
    """One column of a table, and how it is encoded as a model's inputs.

    Attributes:
        name: The column's header.
        kind: `numeric`, `date`, `categorical` or `text`.
        width: How many inputs the column becomes.
        mean: The mean of a numeric or date column's training values.
        spread: Their standard deviation.
        limit: A number is clipped to this many standard deviations from the mean. No training value lies that far out.
        categories: The categories that have an input each, in order.
        marks_missing: Whether the last input says that the cell is empty.
        is_raw: Whether the only input is the number as written, a date's day or a category's index. An empty cell is
            then NaN.
        marks_unknown: Whether a raw category outside `categories` is -1, and so differs from an empty cell.
        unknown_is_missing: Whether a value outside `categories` counts as an empty cell, as a withheld one did in
            training.
        bounds: `below`, `above` or both. Each adds an input after the number, which marks a cell such as `<5`.
        notation: How the column's cells are written.
    """

    name: str
    kind: Kind
    width: int
    mean: float = 0.0
    spread: float = 1.0
    limit: float | None = None
    categories: list[str] = []
    marks_missing: bool = False
    is_raw: bool = False
    marks_unknown: bool = False
    unknown_is_missing: bool = False
    bounds: list[str] = []
    notation: Notation = FORMAT_1

    @model_serializer(mode="wrap")
    def _stored(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out `marks_unknown` where it is false, since few columns need it."""
        return {key: value for key, value in dump(self).items() if value or key != "marks_unknown"}

    def notation_of_new_rows(self) -> Notation:
        """Give the notation for new rows, which may have a missing-value code that the training rows lacked."""
        far = [code for code in SURE_CODES if self.kind == "numeric" and self.mean - code > 10 * self.spread]
        return self.notation.model_copy(update={"missing": [*self.notation.missing, *far]})

    def require_same_unit(self, table: Table) -> None:
        """Refuse new rows in another unit, such as 27 where the training rows had 27%."""
        key = table.key(self.name, "the model needs")
        if self.kind == "numeric" and not table.stated(key).units:
            for sheet in table.sheets:
                parsed = quantities.read_numbers(sheet, key, table.stated(key), self.notation)
                quantities.require_same_unit(sheet, key, parsed, self.notation, math.hypot(self.mean, self.spread))

    def indices_of(self, table: Table, rows: Indices | slice = slice(None)) -> tuple[NDArray[np.bool_], Indices]:
        """Give a mask of these rows' empty cells, and each cell's index in `categories`, or -1."""
        found = table.categories(name_key(self.name), [word for word in MISSING if word not in self.categories])
        indices, codes = {value: index for index, value in enumerate(self.categories)}, found.codes[rows]
        return codes == ABSENT, np.array([*(indices.get(value, ABSENT) for value in found.keys), ABSENT])[codes]

    def hashed(self, table: Table, rows: Indices) -> Any:
        """Give the inputs of some rows of a text column, as a sparse matrix."""
        texts = table.texts(table.key(self.name, "the model needs"))
        return TEXT_LENGTH * hash_words([texts[row] for row in rows], self.width)

    def encode(self, table: Table, rows: Indices, out: NDArray[Any], withheld: Indices | None = None) -> None:
        """Write the inputs of some rows into `out`, which is zero. The `withheld` rows' numbers count as missing."""
        key = table.key(self.name, "the model needs")
        if self.kind == "text":
            hashed = self.hashed(table, rows).tocoo()
            out[hashed.row, hashed.col] = hashed.data
            return
        if self.kind == "categorical":
            is_empty, own = self.indices_of(table, rows)
            if self.is_raw:
                out[:, 0] = np.where(is_empty if self.marks_unknown else own == ABSENT, np.nan, own)
                return
            known = np.flatnonzero(own != ABSENT)  # a category that training never saw sets no input
            out[known, own[known]] = 1
            is_missing = own == ABSENT if self.unknown_is_missing else is_empty
        else:
            parsed = table.measurements(key, self.kind)
            values = parsed.values[rows]
            if withheld is not None and len(withheld):
                values[np.isin(rows, withheld)] = np.nan
            if self.is_raw:
                write_scaled(table, key, rows, values, 1.0, out[:, 0])
                return
            is_missing = np.isnan(values)
            for index, side in enumerate(self.bounds if parsed.bounds is not None else (), start=1):
                out[:, index] = (parsed.bounds[rows] == BOUNDS[side]) & ~is_missing  # type: ignore[index]
            values[is_missing] = self.mean
            values -= self.mean
            if self.spread:  # the model learns nothing about a constant, so other values must not reach it
                write_scaled(table, key, rows, values, self.spread, out[:, 0])
                if self.limit:
                    out[:, 0].clip(-self.limit, self.limit, out=out[:, 0])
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
    table: Table,
    reserved: Collection[str],
    people: Collection[str],
    settings: DataSettings,
    holdings: Holdings,
    min_count: int,
) -> tuple[list[Feature], dict[str, Indices]]:
    """The features, and by name the rows whose value is withheld. `min_count` is the floor that all sites share.

    They are in the order of their keys, so that the order of a file's columns does not matter.
    """
    pool, features, withheld = holdings.pool, [], {}
    for key, (name, kind, signs) in agree_on_columns(table, reserved, people, settings, holdings, min_count).items():
        if kind == "text" and settings.task != "none" and settings.normalize is not False:
            feature = Feature(name=name, kind=kind, width=settings.text_features)
        elif kind in ("categorical", "text"):
            feature = _fit_categories(table, name, settings, holdings, min_count)
        else:
            feature, withheld[name] = _fit_numbers(table, name, kind, signs, settings, holdings)
        feature.notation = Notation.from_signs(signs)
        table.note_notation(key, kind)
        features.append(feature)
    if not features and (pool.columns or not settings.time):  # a survival curve needs no inputs
        if pool.columns:
            raise SettingError(
                "privacy.min_count",
                f"no site has {min_count} training rows with a value in any one column, so none may be summarised. "
                "Give the sites more rows or, if the data is public, set it to 1.",
            )
        keys = "data.keep and data.drop" if settings.keep else "data.drop"
        decided = [f" Column {header!r}: {'; '.join(notes)}." for header, notes in table.decisions.items()]
        raise InputError(
            f"{table.origin}: no column is left to learn from.{''.join(decided[:3])} "
            f"Check {keys}, data.numeric and the file's separator."
        )
    return features, withheld


def _fit_categories(table: Table, name: str, settings: DataSettings, holdings: Holdings, min_count: int) -> Feature:
    found, topic, pool = table.categories(name_key(name)), f"column {name!r}", holdings.pool
    counts = holdings.counts(topic, found.codes, len(found.keys))
    own = {found.keys[index]: int(counts[index]) for index in np.flatnonzero(counts).tolist()}
    pooled, has_floor = pool.categories(f"{topic}: categories", own), min_count > 1
    if pool.is_open(f"{topic}: categories"):
        return Feature(name=name, kind="categorical", width=1)
    if has_floor and found.keys and not pooled and not pool.is_alone:
        message = "%s: no value of column %r has %d rows at any site (privacy.min_count), so all count as missing."
        logger.warning(message, table.origin, name, min_count)
    if (is_as_written := settings.normalize is False) or settings.task == "none":
        feature = Feature(name=name, kind="categorical", width=1, categories=in_order(pooled), is_raw=True)
        return feature.model_copy(update={"marks_unknown": is_as_written})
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
    table: Table, name: str, kind: Kind, signs: Signs, settings: DataSettings, holdings: Holdings
) -> tuple[Feature, Indices]:
    values, topic = table.measurements(name_key(name), kind).values, f"column {name!r}"
    scaling = holdings.scaling(topic, values)
    feature = Feature(name=name, kind=kind, width=1, mean=scaling.mean, spread=scaling.spread)
    if settings.normalize is False:  # the method holds its own sums to the floor, and may not lose a cell
        feature.is_raw = True
        return feature, np.empty(0, np.int64)
    if settings.task == "none":  # nothing is scaled, so no value can be too far out
        feature.is_raw = True
        return feature, holdings.withheld_cells(values, scaling._replace(spread=0.0))
    feature.limit = max(scaling.reach, _LEAST_LIMIT)
    feature.marks_missing = holdings.any_has(f"{topic}: gaps", np.isnan(values))
    feature.bounds = [side for side in BOUNDS if side in signs]
    feature.width += len(feature.bounds) + feature.marks_missing
    return feature, holdings.withheld_cells(values, scaling)


def _commonest(table: Table, name: str, counts: Mapping[str, int]) -> list[str]:
    if len(counts) > MAX_CATEGORIES:
        message = "%s: column %r has %d categories; only the %d most common become features."
        logger.warning(message, table.origin, name, len(counts), MAX_CATEGORIES)
    return in_order(sorted(in_order(counts), key=lambda value: -counts[value])[:MAX_CATEGORIES])


def hash_words(texts: list[str], width: int) -> Any:
    """A sparse row of length 1 for each text."""
    return _vectorizer(width).transform(texts)


def terms_of(texts: Iterable[str]) -> list[list[str]]:
    """List the terms that fedsim hashes in each text: its distinct words and pairs of words.

    Examples:
        >>> from fedsim.toolkit.data import terms_of
        >>> terms_of(["Chest pain"])
        [['chest', 'pain', 'chest pain']]
    """
    analyse = _vectorizer(1).build_analyzer()
    return [list(dict.fromkeys(analyse(text))) for text in texts]


def places_of(terms: list[str], width: int) -> list[int]:
    """Give the index of the input that each term is hashed to.

    Args:
        terms: Terms as `terms_of` gives them.
        width: The number of inputs of the text column.
    """
    if not terms:
        return []
    indices: list[int] = _vectorizer(width, analyzer=lambda term: [term]).transform(terms).indices.tolist()
    return indices


def _vectorizer(width: int, **reading: Any) -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer

    reading = reading or {"ngram_range": (1, 2), "token_pattern": r"\w+", "strip_accents": "unicode"}
    return HashingVectorizer(n_features=width, alternate_sign=False, binary=True, **reading)
