"""The graph's inputs, and the preprocessing that makes the model's of them. It mirrors `Feature.encode`."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedsim.data.conventions import MISSING, NO_NUMBER
from fedsim.data.features import Feature
from fedsim.data.missing import listed_for
from fedsim.data.notation import FORMAT_1, Notation
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.spelling import is_number, name_key, value_key
from fedsim.data.table import ABSENT, stated_notation
from fedsim.engine.export.dates import read_dates
from fedsim.engine.export.graph import Graph, Value
from fedsim.engine.export.spellings import spellings_of
from fedsim.scenario.data import DataSettings

logger = logging.getLogger("fedsim")

ARRAY = "x"
"""The one input of a run on arrays or images."""
_WHOLE_PIXELS = {8: np.uint8, 16: np.uint16}
_GAPS_TO_PANDAS = frozenset({"none", "na", "null", "nan", "n/a"})


def add_table(graph: Graph, features: Sequence[Feature], data: DataSettings, precision: str) -> Value:
    blocks = []
    for feature in features:
        listed = [value_key(word) for word in listed_for(data.missing, name_key(feature.name)) or ()]
        if feature.kind == "categorical":
            blocks += _categories(graph, feature, listed)
        else:
            read = _dates if feature.kind == "date" else _numbers
            blocks += _scaled(graph, feature, read(graph, feature, notation_of(feature, data), listed))
    return graph("Concat", *(graph.cast(block, precision) for block in blocks), axis=1)


def notation_of(feature: Feature, data: DataSettings) -> Notation:
    """What the scenario states comes first, as it does for new rows."""
    stated = stated_notation(data, name_key(feature.name))
    return feature.notation_of_new_rows().model_copy(update=stated.model_dump(exclude_defaults=True))


def _numbers(graph: Graph, feature: Feature, notation: Notation, listed: list[str]) -> Value:
    factor = notation.units.get("", 1.0)
    description = "a number, or NaN for a gap"
    if units := [unit for unit in notation.units if unit and feature.notation != FORMAT_1]:
        written = (f"1 {unit} as {notation.units[unit] / factor:g}" for unit in units)
        description += f". Leave out the unit, and give {' and '.join(written)}"
    if feature.bounds:
        description += ". A bound such as <5 cannot be given, and its number alone gives another result"
    numbers = graph("Unsqueeze", graph.input(feature.name, np.float64, description), [1])
    numbers = _without(graph, numbers, [float(word) for word in listed if is_number(word)])
    return _without(graph, graph("Mul", numbers, factor) if factor != 1 else numbers, notation.missing)


def _dates(graph: Graph, feature: Feature, notation: Notation, listed: list[str]) -> Value:
    other = {"day-first": " or 31/01/2024", "month-first": " or 01/31/2024"}.get(notation.dates or "", "")
    texts, indices = _texts(graph, feature, f"a date such as 2024-01-31{other}")
    is_gap = graph.matches(texts, *map(spellings_of, ("", *NO_NUMBER, *listed)))
    days, is_date = read_dates(graph, texts, notation)
    problem = f"column {feature.name!r} has a text that is no date. Write it as 2024-01-31, or leave it empty."
    days = graph.require(graph("Or", is_gap, is_date), days, problem)
    return _without(graph, graph("Gather", graph("Where", is_gap, np.nan, days), indices), notation.missing)


def _texts(graph: Graph, feature: Feature, description: str) -> tuple[Value, Value]:
    """The different ones as a column, and each row's index among them."""
    texts, indices = graph.distinct(graph.input(feature.name, object, f"{description}, or an empty text for a gap"))
    return graph("Unsqueeze", texts, [1]), indices


def _without(graph: Graph, column: Value, codes: Sequence[float]) -> Value:
    if not codes:
        return column
    is_code = graph("ReduceMax", graph.cast(graph("Equal", column, np.array(codes, float)), np.int32), [1])
    return graph("Where", graph.cast(is_code, bool), np.nan, column)


def _scaled(graph: Graph, feature: Feature, column: Value) -> list[Value]:
    if feature.is_raw:
        return [column]
    is_gap = graph("IsNaN", column)
    scaled = zeros = graph("Where", is_gap, 0.0, 0.0) if feature.bounds or not feature.spread else column
    if feature.spread:
        scaled = graph("Where", is_gap, 0.0, graph("Div", graph("Sub", column, feature.mean), feature.spread))
    if feature.limit:
        scaled = graph("Clip", scaled, -feature.limit, feature.limit)
    return [scaled, *[zeros] * len(feature.bounds), *[is_gap] * feature.marks_missing]


def _categories(graph: Graph, feature: Feature, listed: list[str]) -> list[Value]:
    notation, names = feature.notation, feature.categories
    shown = ", ".join([*map(repr, names[:4]), *["..."] * (len(names) > 4)])
    texts, indices = _texts(graph, feature, f"a category ({shown})")
    _warn_of_pandas(feature)
    gaps = [word for word in MISSING if word not in names and not (notation.keeps_na and word == "na")]
    matches = [
        graph.matches(texts, *map(spellings_of, ("", *gaps, *listed))),
        *(graph.matches(texts, spellings_of(name, notation.keeps_case, notation.keeps_zeros)) for name in names),
        graph.matches(texts, "(?s).*"),
    ]
    first = graph("Gather", graph("ArgMax", graph.cast(graph("Concat", *matches, axis=1), np.uint8), axis=1), indices)
    index = graph("Gather", np.array([ABSENT, *range(len(names)), ABSENT]), first)
    is_unknown_a_gap = not feature.marks_unknown if feature.is_raw else feature.unknown_is_missing
    is_gap = graph("Equal", index, ABSENT) if is_unknown_a_gap else graph("Equal", first, 0)
    if feature.is_raw:
        return [graph("Where", is_gap, np.nan, graph.cast(index, np.float64))]
    one_hot = [graph("Equal", index, np.arange(len(names)))] if names else []
    return one_hot + [is_gap] * feature.marks_missing


def _warn_of_pandas(feature: Feature) -> None:
    """It would change these before the graph could see them."""
    for name in feature.categories:
        is_changed = is_number(name) and feature.notation.fold(str(float(name))) != name
        if name.lower() in _GAPS_TO_PANDAS or (is_changed and all(map(is_number, feature.categories))):
            message = "Column %r has the category %r, which pandas.read_csv changes. Read it with converters={%r: str}."
            logger.warning(message, feature.name, name, feature.name)
            return


def array_type(preparation: Preprocessor, precision: str) -> np.dtype[Any]:
    if preparation.is_raw and preparation.form:
        return np.dtype(preparation.form.dtype)
    return np.dtype(_WHOLE_PIXELS.get(preparation.pixels.depth if preparation.pixels else 0, precision))


def add_array(graph: Graph, preparation: Preprocessor, precision: str) -> Value:
    dtype, description = array_type(preparation, precision), "the values as the run's own rows had them"
    if has_whole_pixels := dtype.kind == "u" and not preparation.is_raw:
        description = f"pixels from 0 to {np.iinfo(dtype).max}, channels first. Resize images to this shape first"
    elif len(preparation.shape) == 3 and not preparation.is_raw:
        description += ", channels first" + ". Divide whole pixels by 255" * (preparation.pixels is None)
    x = graph.input(ARRAY, dtype, description, preparation.shape)
    if has_whole_pixels:
        x = graph.cast(graph("Div", graph.cast(x, np.float32), np.float32(np.iinfo(dtype).max)), precision)
    if preparation.array_mean:
        shape = (-1,) + (1,) * (len(preparation.shape) - 1)
        mean, spread = (
            np.array(own, precision).reshape(shape) for own in (preparation.array_mean, preparation.array_spread)
        )
        x = graph("Div", graph("Sub", x, mean), spread)
    return x
