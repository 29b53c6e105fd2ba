"""Values that stand for "missing": those that the scenario lists, and the customary codes such as -999."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.common.errors import InputError
from fedsim.data import cells
from fedsim.data.conventions import DOUBTFUL_CODES, PLACEHOLDER_DATES, SURE_CODES
from fedsim.data.sheet import Sheet
from fedsim.data.spelling import is_number, name_key, value_key

Floats = NDArray[np.float64]
_CODES = np.array(SURE_CODES + DOUBTFUL_CODES, float)
_PLACEHOLDERS = np.array(PLACEHOLDER_DATES, "datetime64[D]").astype(float)
_DECADE = 3650
_SAMPLE = 5000
_REPEATED, _FEWEST_ROWS = 3, 20


def listed_for(missing: list[str] | Mapping[str, list[str]], key: str) -> list[str] | None:
    """What `data.missing` says of one column."""
    if isinstance(missing, list):
        return missing or None
    return next((values for name, values in missing.items() if name_key(name) == key), None)


def without_listed(sheet: Sheet, missing: list[str] | Mapping[str, list[str]]) -> Sheet:
    """Empty the cells whose values `data.missing` lists."""
    emptied = {}
    for key, column in sheet.cells.items():
        if (listed := listed_for(missing, key)) and cells.is_usable(column):
            emptied[key] = pc.if_else(_holds(sheet, key, set(map(value_key, listed))), None, column)
    untrimmed = {key: column for key, column in sheet.untrimmed.items() if key not in emptied}
    return replace(sheet, cells=sheet.cells | emptied, untrimmed=untrimmed) if emptied else sheet


def _holds(sheet: Sheet, key: str, values: Collection[str]) -> NDArray[np.bool_]:
    if not cells.is_text(sheet.cells[key]):
        return np.isin(cells.as_floats(sheet.cells[key]), [float(value) for value in values if is_number(value)])
    column = cells.distinct_cells(sheet, key)
    return column.spread(np.array([value_key(text) in values for text in column.texts.to_pylist()], bool), False)


def placeholder_dates(days: Floats) -> list[float]:
    """Find the placeholder dates that lie over a decade from the column's real dates."""
    is_placeholder = np.isin(days, _PLACEHOLDERS)
    real = days[~is_placeholder & ~np.isnan(days)]
    low, high = (real.min(), real.max()) if len(real) else (0, 0)
    return [day for day in np.unique(days[is_placeholder]).tolist() if not low - _DECADE <= day <= high + _DECADE]


def customary_codes(values: Floats, header: str, error_at: Callable[[int, str], InputError]) -> list[float]:
    """The numbers in a column that surely mean "missing". It raises `error_at` a row whose number may."""
    low, high = np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)
    if low != 0 and low not in _CODES and high not in _CODES:
        return []
    # More rows only bring the other values nearer to a code, so a sample can rule it out.
    sample = values[:: len(values) // _SAMPLE + 1]
    codes = _lying_apart(values) if _lying_apart(np.append(sample, [low, high] * _REPEATED)) else []
    doubtful = [code for code in codes if code not in SURE_CODES]
    if _zero_lies_apart(sample[~np.isin(sample, codes)]):
        doubtful, codes = [*doubtful, 0], [*codes, 0]
    others = values[~np.isnan(values) & ~np.isin(values, codes)] if doubtful else values
    if doubtful and len(others) >= _FEWEST_ROWS:
        is_code = values == doubtful[0]
        raise error_at(
            int(is_code.argmax()),
            f"may stand for a missing value: it fills {np.count_nonzero(is_code):,} of {len(values):,} rows, and the "
            f"others lie from {others.min():.10g} to {others.max():.10g}. If so, write "
            f"data.missing: {{{header!r}: [{', '.join(f'{code:.10g}' for code in codes)}]}}. "
            f"If it is a real value, write data.missing: {{{header!r}: []}}.",
        )
    return [code for code in codes if code in SURE_CODES]


def sure_codes(values: Floats) -> list[float]:
    """Find the missing-value codes like `customary_codes`, but never stop to ask about a doubtful one."""
    return [code for code in _lying_apart(values) if code in SURE_CODES]


def _lying_apart(values: Floats) -> list[float]:
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    is_code = np.isin(distinct, _CODES)
    ordinary = distinct[~is_code]
    if len(ordinary) < 2:
        return [code for code in distinct.tolist() if code in SURE_CODES and (ordinary >= 0).all()]
    low, high, median = ordinary[0], ordinary[-1], abs(np.nanmedian(values))
    found = []
    for index in sorted(np.flatnonzero(is_code), key=lambda index: max(low - distinct[index], distinct[index] - high)):
        code, span, is_repeated = float(distinct[index]), high - low, counts[index] >= _REPEATED
        gap = max(low - code, code - high)
        if code < 0 <= low:
            is_scale = -code in distinct and span <= 10  # from -2 to 2
            is_apart = code <= -10 or (is_repeated and not is_scale and (gap > 1 or span > 100))
        else:
            has_long_tail = span > 10 * max(median, 1)  # incomes reach far with no code among them
            is_apart = gap > span * (20 if has_long_tail else 1 if is_repeated else 5)
        if is_apart:
            found.append(code)
        else:
            low, high = min(low, code), max(high, code)
    return found


def _zero_lies_apart(values: Floats) -> bool:
    """Whether 0 looks like a code, as a cholesterol of 0 does. Where most rows are zero, it is a real amount."""
    zeros, others = np.count_nonzero(values == 0), values[np.isfinite(values) & (values != 0)]
    if not _REPEATED <= zeros < len(others) or len(np.unique(others)) < 20:
        return False
    return bool(others.mean() > 3.5 * others.std() and others.min() > others.std())
