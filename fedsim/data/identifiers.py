"""Columns that number the rows or identify people. They are no inputs, and a person's rows stay in one split."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsim.data import cells
from fedsim.data.conventions import CODE, ID, NUMBERING, PERSON, PERSON_ID, PLACE_CODE, TIME_AXIS, UNNAMED, is_named
from fedsim.data.dates import looks_like_dates
from fedsim.data.indices import Indices
from fedsim.data.quantities import numbers_if_any
from fedsim.data.sheet import Sheet
from fedsim.data.spelling import name_key
from fedsim.data.table import Table

FEWEST_ROWS = 20
"""In fewer, any column's values may all differ."""
_FEWEST_PEOPLE, _MOST_VISITS = 10, 20
_SAMPLE = 5000
_COMPARED_COLUMNS = 30


@dataclass(frozen=True)
class People:
    keys: list[str]
    """The column that tells them apart. Each site's file may have another."""
    first_rows: Indices
    """For each row, the first of that person's."""


def has_fractions(sheet: Sheet, key: str) -> bool:
    """Whether a column has fractions. If so it is a measurement, even if it is called `id` or `user`."""
    if not pa.types.is_floating(sheet.cells[key].type):
        return False
    values = cells.as_floats(sheet.cells[key][:200])
    return bool((np.floor(values) < values).any())


def holds_ids(sheet: Sheet, key: str) -> bool:
    """Whether a column holds ids. Each file is judged alone, since each may count from 0."""
    header, column = sheet.headers[key], sheet.cells[key]
    if not cells.is_usable(column) or has_fractions(sheet, key):
        return False
    if is_named(header, PERSON_ID):
        return True
    if is_named(header, ID):
        return 2 * len(column.unique()) > sheet.rows
    if cells.is_text(column) and not cells.matching(column[:FEWEST_ROWS], r"^\d+(\.0)?$").all():
        return False
    if is_named(header, UNNAMED):
        return len(column.unique()) > min(sheet.rows / 2, FEWEST_ROWS)
    if sheet.rows < FEWEST_ROWS or is_named(header, TIME_AXIS, PLACE_CODE):
        return False
    if len(column[:_SAMPLE].unique()) < FEWEST_ROWS or (values := numbers_if_any(sheet, key, None)) is None:
        return False
    if not np.isfinite(values).all():
        return False
    steps = np.diff(values[:_SAMPLE])
    if (step := np.median(steps)) and np.mean(steps == step) >= 0.9:  # it may start again, or skip a deleted row
        return not looks_like_dates(sheet, key)
    if len(np.unique(values[:_SAMPLE])) < 0.9 * len(steps) or (values % 1 != 0).any():
        return False
    is_dense = len(np.unique(values)) == len(values) and np.ptp(values) < 1.5 * len(values)
    return bool(is_dense or is_named(header, NUMBERING, CODE, PERSON))


def find_people(
    table: Table, files: int, skipped: Collection[str], dropped: Collection[str], by_file: bool
) -> People | None:
    """Find a column that repeats people in the first `files` sheets. With `by_file`, each site has its own ids."""
    edges = np.cumsum([0, *(sheet.rows for sheet in table.sheets)])
    sites: dict[str, list[int]] = {}
    for number, sheet in enumerate(table.sheets):
        sites.setdefault(name_key(sheet.site) if by_file else "", []).append(number)
    keys, first_rows = [], np.arange(len(table))
    for numbers in sites.values():
        training = [table.sheets[number] for number in numbers if number < files]
        common = (
            [key for key in training[0].cells if key not in skipped and _all_have(training, key)] if training else []
        )
        common.sort(key=lambda key: not is_named(table.header(key), PERSON_ID, PERSON))
        if key := next((key for key in common if _repeats_people(training, key, key in dropped)), None):
            # Held-out files count too, so that a person who is also in one of them is noticed.
            numbers = [number for number in numbers if _all_have([table.sheets[number]], key)]
            rows = np.concatenate([np.arange(edges[number], edges[number + 1]) for number in numbers])
            first_rows[rows] = rows[_first_rows([table.sheets[number] for number in numbers], key)]
            keys.append(key)
    return People(list(dict.fromkeys(keys)), first_rows) if keys else None


def _all_have(sheets: Sequence[Sheet], key: str) -> bool:
    return all(key in sheet.cells and cells.is_usable(sheet.cells[key]) for sheet in sheets)


def _first_rows(sheets: Sequence[Sheet], key: str, rows: int | None = None) -> Indices:
    """A row with no id is a person of its own."""
    parts = [sheet.cells[key][:rows] for sheet in sheets]
    if any(cells.is_text(part) or part.type != parts[0].type for part in parts):
        parts = [pc.utf8_lower(cells.without_gaps(part.cast(pa.large_string()))) for part in parts]
    codes = pa.concat_arrays(parts).dictionary_encode().indices.fill_null(-1).to_numpy()
    numbers = np.arange(len(codes))
    first = np.empty(codes.max(initial=0) + 2, np.int64)
    first[codes[::-1]] = numbers[::-1]
    return np.where(codes < 0, numbers, first[codes])


def _repeats_people(sheets: Sequence[Sheet], key: str, is_dropped: bool) -> bool:
    header, column = sheets[0].headers[key], sheets[0].cells[key]
    if has_fractions(sheets[0], key):
        return False
    if not is_named(header, PERSON_ID, PERSON, ID):
        may_be = sheets[0].x is None and not is_named(header, TIME_AXIS, PLACE_CODE)
        return may_be and _marks_near_copies(sheets[0], key, is_dropped)
    if len(sheets) > 1 and header.lower() == "id" and all(_counts_from_the_start(sheet, key) for sheet in sheets):
        return False
    first = _first_rows(sheets, key)
    people = int(np.count_nonzero(first == np.arange(len(first))))
    if not 1 < people < len(first):
        return False
    if is_named(header, PERSON_ID):
        return True
    sample = column[:200].cast(pa.large_string()).drop_null()
    if people < _FEWEST_PEOPLE or cells.matching(sample, r"(\s.+){4}").any():
        return False
    is_numbered = is_named(header, PERSON) and bool(cells.matching(sample, r"\d").all())
    return is_numbered or (1.1 if is_named(header, ID) else 1) <= len(first) / people <= _MOST_VISITS


def _counts_from_the_start(sheet: Sheet, key: str) -> bool:
    return sheet.cells[key][:2].cast(pa.large_string()).to_pylist() in (["0", "1"], ["1", "2"])


def _marks_near_copies(sheet: Sheet, key: str, is_dropped: bool) -> bool:
    """Whatever the column is called, rows that share its value hardly differ in several measurements."""
    column = sheet.cells[key]
    if not cells.is_text(column):
        values = cells.as_floats(column[:200])
        if not is_dropped and np.count_nonzero(values[1:] == values[:-1]) < 0.3 * len(values):
            return False
    _, groups, sizes = np.unique(_first_rows([sheet], key, _SAMPLE), return_inverse=True, return_counts=True)
    if len(sizes) < FEWEST_ROWS or not 1.5 <= sizes.mean() <= 50 or looks_like_dates(sheet, key):
        return False
    others = [
        own for other, own in sheet.cells.items() if other != key and cells.is_usable(own) and not cells.is_text(own)
    ]
    ratios = []
    for values in (cells.as_floats(own[:_SAMPLE]) for own in others[:_COMPARED_COLUMNS]):
        if (np.abs(values) < 1e100).all() and values.var() > 0:
            within = np.square(values - (np.bincount(groups, values) / sizes)[groups]).sum() / (
                len(values) - len(sizes)
            )
            ratios.append(within / values.var())
    return sum(bool(ratio < 0.05) for ratio in ratios) >= max(3, len(ratios) / 3)
