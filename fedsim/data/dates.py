"""Reading cells as dates, in days since 1970."""

from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.data import cells
from fedsim.data.cells import Distinct, Parsed
from fedsim.data.conventions import DATE_FORMS, MONTHS, TIME, WEAK_DATE_FORMS, WEEKDAY
from fedsim.data.notation import Notation
from fedsim.data.sheet import Sheet

Fields = dict[str, NDArray[np.float64]]
"""By the name of a group in the forms, a number for each text, or NaN."""
_MARKS = "-/."
_SOON, _LATER = 10, 20
"""Two digits that are up to so many years ahead may well mean the future."""
_DAY = 86_400


def looks_like_dates(sheet: Sheet, key: str) -> bool:
    column = cells.usable_cells(sheet, key)
    if cells.is_text(column):
        texts = cells.distinct_cells(sheet, key).texts
    elif (cells.as_floats(column[:100]) < 19000101).any():
        return False
    else:
        texts = column.unique().cast(pa.large_string())
    texts = cells.without_gaps(texts[:: len(texts) // 200 + 1]).drop_null()
    if not cells.matching(texts, r"\d\d").any():
        return False
    if 2 * np.count_nonzero(~np.isnan(_fields(texts, DATE_FORMS)["year"])) > len(texts):
        return True
    return not np.isnan(_days(_fields(texts, WEAK_DATE_FORMS))).any()


def read_dates(sheet: Sheet, key: str, stated: Notation, trained: Notation | None) -> Parsed:
    """What the scenario has `stated` settles 01/02/24. Otherwise the cells written like it do, and then the notation
    that the model was `trained` on."""
    column, signs = cells.distinct_cells(sheet, key), dict[str, int]()
    fields = _fields(column.texts, DATE_FORMS + WEAK_DATE_FORMS)
    first, second, last = fields["first"], fields["second"], fields["year"].copy()
    for mark in np.unique(fields["mark"][~np.isnan(first)]):
        alike = fields["mark"] == mark  # 24.10.2023 says nothing of 10/01/2023
        order = stated.dates or _order(column, alike, fields, trained)
        if order == "year-first":
            alike &= fields["is_short"] == 1
            fields["year"][alike] = first[alike]
        fields["day"][alike] = {"day-first": first, "year-first": last}.get(order or "", second)[alike]
        fields["month"][alike] = (first if order in ("month-first", None) else second)[alike]
        if order:
            signs[f"dates {order}"] = signs.get(f"dates {order}", 0) + column.rows(alike)
    if (is_short := fields["is_short"] == 1).any():
        start = stated.first_year or (trained and trained.first_year) or _first_year(column, is_short, fields["year"])
        fields["year"][is_short] = start + (fields["year"][is_short] - start) % 100
        signs[f"first_year {start}"] = column.rows(is_short)
    return column.parsed(_days(fields), signs)


def _fields(texts: pa.Array, forms: tuple[str, ...]) -> Fields:
    left, fields = cells.plain_spelling(texts), dict[str, NDArray[np.float64]]()
    for name in ("year", "month", "day", "first", "second", "mark", "is_short"):
        fields[name] = np.full(len(texts), np.nan)
    for form in forms:
        found = pc.extract_regex(left, f"^{WEEKDAY}{form}{TIME}$")
        own = {field.name: pc.struct_field(found, field.name) for field in found.type}
        numbers: dict[str, Any] = {name: cells.look_up(part, number_of, np.nan) for name, part in own.items()}
        numbers = {"year": 1970.0, "month": 1.0, "day": 1.0} | numbers
        if "year" in own:
            numbers["is_short"] = cells.as_mask(pc.equal(pc.binary_length(own["year"]), 2))
        fits = cells.as_mask(found.is_valid()) & ~np.isnan(numbers["month"])  # any word has the form of a month
        for name, values in numbers.items():
            fields[name] = np.where(fits, values, fields.get(name, np.nan))
        if (left := pc.if_else(fits, None, left)).null_count == len(left):
            break
    return fields


def number_of(text: str) -> float:
    """Convert any group of a date form to a number. `pm` is 12, and a mark is its index in `_MARKS`."""
    if text.isdigit():
        return float(text)
    if len(text) == 1:
        return float((_MARKS + "+").index(text))
    if (half := text.replace(".", "")) in ("am", "pm"):
        return 12.0 * (half == "pm")
    months = [number for number, names in enumerate(MONTHS, 1) if text and any(n.startswith(text) for n in names)]
    return float(months[0]) if len(months) == 1 else np.nan


def _days(fields: Fields) -> NDArray[np.float64]:
    """NaN for a date that does not exist."""
    known: dict[str, Any] = {name: np.nan_to_num(values).astype(np.int64) for name, values in fields.items()}
    month = (12 * (known["year"] - 1970) + known["month"] - 1).astype("datetime64[M]")
    day = month.astype("datetime64[D]") + (known["day"] - 1)
    exists = (known["month"] >= 1) & (known["month"] <= 12) & (day.astype("datetime64[M]") == month)
    exists &= (known["hour"] <= 24) & (known["minute"] < 60) & (known["seconds"] <= 60)
    hour = np.where(np.isnan(fields["half"]), known["hour"], known["hour"] % 12 + known["half"])
    zone = (60 * known["zone_hours"] + known["zone_minutes"]) * np.where(known["zone_sign"] == _MARKS.index("-"), -1, 1)
    seconds = day.astype(np.int64) * _DAY + 60 * (60 * hour + known["minute"] - zone) + known["seconds"]
    return np.where(exists, seconds / _DAY, np.nan)


def _order(column: Distinct, alike: NDArray[np.bool_], fields: Fields, trained: Notation | None) -> str | None:
    """Find the order of day, month and year. It is None if every date has the same day and month."""
    first, second, last = (fields[name][alike] for name in ("first", "second", "year"))
    usual = trained.dates if trained else None
    if (fields["is_short"][alike] == 1).all() and ((last >= 1) & (last <= 31) & (second <= 12)).all():
        if usual == "year-first" or 2 * np.count_nonzero((first > 31) | (first == 0)) > len(first):
            return "year-first"
        if not usual and len(np.unique(last)) > max(12, 2 * len(np.unique(first))):  # more years than days
            raise column.error(
                alike, "could have the year first. Set data.dates to year-first, day-first or month-first."
            )
    if (first > 12).any() or (second > 12).any():
        return "day-first" if (first > 12).sum() >= (second > 12).sum() else "month-first"
    if not usual and (first != second).any():
        problem = "could have the day or the month first. Set data.dates to day-first or month-first."
        raise column.error(alike & (fields["first"] != fields["second"]), problem)
    return usual


def _first_year(column: Distinct, is_short: NDArray[np.bool_], years: NDArray[np.float64]) -> int:
    """Two-digit years lie on a circle. It is cut where the column has none, so that none is in the future."""
    now = date.today().year
    ahead = np.unique((years[is_short].astype(int) - now - 1) % 100) + 1  # from 1 for next year to 100 for this one
    gaps = np.diff(ahead, append=ahead[0] + 100)
    cut = len(ahead) - 1 if ahead[0] > _SOON else int(gaps.argmax())
    if ahead[0] <= _SOON and (ahead[cut] <= _LATER or gaps[cut] <= 2):
        raise column.error(
            is_short & (years == (now + ahead[0]) % 100),
            f"could be in {now + ahead[0] - 100} or in {now + ahead[0]}. Write four digits, or give the earliest year "
            f"that two can stand for: data.first_year: {{{column.sheet.headers[column.key]!r}: YEAR}}.",
        )
    # The window leaves room on both sides for new rows. A round year says little of the oldest or the latest one.
    before = now + int(ahead[cut]) - 200
    middle = before + (int(gaps[cut]) + 1) // 2
    return round(middle, -1) if before < round(middle, -1) <= before + gaps[cut] else middle
