"""Made-up rows on which the graph must agree with `fedsim predict`. A finished run keeps no rows of its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas
from numpy.typing import NDArray

from fedsim.common.csv_text import Columns
from fedsim.common.randomness import stream
from fedsim.data.features import Feature
from fedsim.data.preprocessor import Preprocessor
from fedsim.engine.export.inputs import ARRAY, array_type, notation_of
from fedsim.scenario.data import DataSettings

Feed = dict[str, NDArray[Any]]
_ROWS, _ARRAYS = 500, 8
_TOLERANCE = 1e-4
"""Two libraries round a float32 network differently, and some of these rows are far from any real one."""
_NEAR_TIES = 0.01
"""The share of labels that such rounding may change."""


def table_of(features: list[Feature], data: DataSettings) -> tuple[Feed, pandas.DataFrame]:
    """With gaps, codes for missing values, far values, other spellings and new categories."""
    feed = {feature.name: _cells(feature, data, stream(0, "export", feature.name)) for feature in features}
    return feed, pandas.DataFrame(feed)


def _cells(feature: Feature, data: DataSettings, rng: np.random.Generator) -> NDArray[Any]:
    odd: list[Any]
    if feature.kind == "categorical":
        cells = rng.choice(np.array(feature.categories or [""], object), _ROWS)
        odd = ["", "?", "an unseen value", *(f" {name.upper()} " for name in feature.categories[:5])]
    elif feature.kind == "date":
        seconds = rng.normal(feature.mean, feature.spread, _ROWS).clip(-350_000, 2_900_000) * 86_400
        cells, odd = seconds.astype("datetime64[s]").astype(str).astype(object), ["", "2024-02-29"]
    else:
        notation = notation_of(feature, data)
        cells = rng.normal(feature.mean, feature.spread, _ROWS) / notation.units.get("", 1.0)
        cells[::2] = cells[::2].round() if feature.spread > 0.2 else cells[::2]
        far = feature.mean + 1.5 * (feature.limit or 5) * feature.spread
        odd = [np.nan] if notation.units else [np.nan, far, *notation.missing[:3]]
    cells[rng.choice(np.arange(1, _ROWS), 2 * len(odd), replace=False)] = odd * 2
    return cells


def arrays_of(preparation: Preprocessor, precision: str) -> tuple[Feed, NDArray[Any]]:
    """The same rows for the graph, and as the model gets them."""
    rng, dtype, shape = stream(0, "export"), array_type(preparation, precision), (_ARRAYS, *preparation.shape)
    if dtype.kind == "f":
        given = rng.random(shape).astype(dtype)
        if preparation.array_mean:
            across = (-1,) + (1,) * (len(shape) - 2)
            given = given * np.reshape(preparation.array_spread, across) + np.reshape(preparation.array_mean, across)
        x = (given := given.astype(dtype)).copy()
    elif preparation.is_raw:
        x = given = rng.integers(0, 2, shape).astype(dtype)  # any table of embeddings has these two
    else:
        given = rng.integers(0, white := np.iinfo(dtype).max, shape).astype(dtype)
        x = np.divide(given, white, dtype=np.float32).astype(precision)
    preparation.normalize(x)
    return {ARRAY: given}, x


def largest_difference(expected: Columns, found: Mapping[str, NDArray[Any]]) -> float:
    """Relative to the value, or to its column's usual size or 1 if larger. Raises ValueError if it is no rounding."""
    largest = 0.0
    for name, ours in found.items():
        theirs = np.asarray(expected[name], object if ours.dtype == object else None)
        if theirs.shape != ours.shape:
            raise ValueError(f"its {name!r} has shape {ours.shape}, and the model's {theirs.shape}")
        if ours.dtype.kind != "f":
            are_same = ours == (theirs.astype(str) if ours.dtype == object else theirs)
            if np.count_nonzero(~are_same) > _NEAR_TIES * ours.size:
                raise ValueError(f"its {name!r} differs from the model's in {1 - are_same.mean():.0%} of trial rows")
            continue
        differs, sizes = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)), np.nan_to_num(np.abs(theirs))
        differences = np.abs(ours[differs] - theirs[differs])
        if (
            not (share := (differences / sizes[differs].clip(min=max(np.median(sizes), 1))).max(initial=0))
            <= _TOLERANCE
        ):
            raise ValueError(f"its {name!r} differs from the model's by {differences.max():.2g} on trial rows")
        largest = max(largest, float(share))
    return largest
