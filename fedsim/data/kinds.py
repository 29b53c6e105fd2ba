"""Whether a column holds numbers, dates, categories, text or ids, by the cells that are at hand."""

import re
from collections.abc import Collection
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.data import cells
from fedsim.data.conventions import BAND, CODE, ID, LIKE_AN_AMOUNT, PLACE_CODE, SEVERAL_NUMBERS, is_named
from fedsim.data.dates import looks_like_dates
from fedsim.data.identifiers import FEWEST_ROWS, has_fractions, holds_ids
from fedsim.data.indices import Indices
from fedsim.data.quantities import FEW_VALUES
from fedsim.data.summaries import Holdings, Kinds
from fedsim.data.table import ABSENT, Table
from fedsim.scenario.data import DataSettings

Kind = Literal["numeric", "date", "categorical", "text"]
BOUNDS = {"below": -1, "above": 1}
IDS = "id"
_SAMPLE, _ROWS_EXAMINED = 500, 20_000
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,3}|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")
"""Thai, Japanese and Chinese have no spaces between their words."""


def stated_kinds(settings: DataSettings) -> dict[str, tuple[str, Kind]]:
    """By the name of a column, the setting that lists it, and the kind that this gives it."""
    lists: dict[str, Kind] = {
        "text": "text",
        "numeric": "numeric",
        "categorical": "categorical",
        "codes": "categorical",
    }
    return {name: (f"data.{setting}", kind) for setting, kind in lists.items() for name in getattr(settings, setting)}


def find_kinds(
    table: Table, reserved: Collection[str], people: Collection[str], settings: DataSettings, holdings: Holdings
) -> Kinds:
    stated = {table.key(name, f"{setting} names"): kind for name, (setting, kind) in stated_kinds(settings).items()}
    training = table.sheets[: table.sheet_of_row[holdings.rows[-1]] + 1]
    sheet_with = {key: sheet for sheet in training for key in sheet.cells if key not in reserved}
    if kept := {table.key(name, "the scenario names") for name in settings.keep}:
        sheet_with = {key: sheet for key, sheet in sheet_with.items() if key in kept}
    listed = stated.keys() | kept
    ids = {
        key
        for key in sheet_with
        if key not in listed and (key in people or any(holds_ids(own, key) for own in training if key in own.cells))
    }
    # The commonest first, so that it is the odd file that is asked to change.
    for key in sorted(sheet_with, key=lambda key: sum(key not in own.cells for own in table.sheets)):
        if key not in ids:
            table.key(sheet_with[key].headers[key], f"{sheet_with[key].origin} has; add it, or list it under data.drop")
    return {
        key: (
            table.header(key),
            IDS if key in ids else stated.get(key) or _infer_kind(table, key, holdings, key in listed),
        )
        for key in sheet_with
    }


def _infer_kind(table: Table, key: str, holdings: Holdings, is_kept: bool) -> str | None:
    """Infer a column's kind from the training rows alone."""
    if any(looks_like_dates(sheet, key) for sheet in table.sheets):
        return "date"
    is_code = _is_named_as_code(table, key)
    if not is_code and (parsed := table.parse(key)).holds_numbers(holdings.rows):
        return _kind_of_numbers(table, key, parsed, is_kept)
    is_filled = table.categories(key).codes != ABSENT if is_code else parsed.is_other | ~np.isnan(parsed.values)
    rows = holdings.rows if is_filled.all() else holdings.rows[is_filled[holdings.rows]]
    return _kind_of_words(table, key, rows, is_kept) if len(rows) else None


def _is_named_as_code(table: Table, key: str) -> bool:
    is_id = is_named(table.header(key), ID) and not any(has_fractions(sheet, key) for sheet in table.sheets)
    return is_id or is_named(table.header(key), PLACE_CODE, CODE)


def _kind_of_words(table: Table, key: str, rows: Indices, is_kept: bool) -> str:
    sampled = rows[:: -(-len(rows) // _SAMPLE)].tolist()
    texts = [str(sheet.cells[key][row].as_py()) for sheet, row in map(table.locate, sampled)]
    distinct = len(set(texts))
    plain = cells.plain_spelling(cells.as_texts(texts))
    is_prose = np.mean([len(_WORD.findall(text)) for text in texts]) >= 3 and distinct > len(texts) / 2
    if is_prose and not cells.matching(plain, SEVERAL_NUMBERS).all():
        return "text"
    is_amount = cells.matching(plain, LIKE_AN_AMOUNT) & ~cells.matching(plain, BAND)
    if distinct > FEWEST_ROWS and is_amount.mean() > 0.8 and not _is_named_as_code(table, key):
        problem = (
            "is not one number that can be read. Give each number a column of its own, with one unit, or list the "
            "column under data.categorical or data.drop."
        )
        raise table.fault_at(key, sampled[is_amount.argmax()], problem)
    if is_kept or is_named(table.header(key), PLACE_CODE) or distinct < max(FEWEST_ROWS, 0.9 * len(texts)):
        return "categorical"
    return IDS if _nearly_all_differ(table, key) else "categorical"


def _nearly_all_differ(table: Table, key: str) -> bool:
    """Counted in Arrow, since making categories of a million ids takes seconds."""
    columns = [cells.distinct_cells(sheet, key) for sheet in table.sheets]
    filled = sum(column.rows(cells.is_present(column.texts)) for column in columns)
    texts = cells.without_gaps(pa.concat_arrays([column.texts for column in columns]))
    return bool(pc.count_distinct(texts).as_py() >= 0.9 * filled)


def _kind_of_numbers(table: Table, key: str, parsed: cells.Parsed, is_kept: bool) -> str:
    """Numbers are amounts, unless they are padded or all as long as a serial number."""
    sample = parsed.values[:: len(parsed.values) // _SAMPLE + 1]
    sample = sample[~np.isnan(sample)]
    distinct = len(np.unique(sample))
    all_differ = distinct == len(sample) >= FEWEST_ROWS and not (sample % 1).any()
    if (is_padded := are_padded(table, key)).any():
        if distinct <= FEW_VALUES:
            return "categorical"
        if all_differ and not is_kept:
            return IDS
        problem = "begins with a zero, as a code does. List the column under data.categorical, or else data.numeric."
        raise table.fault_at(key, int(is_padded.argmax()), problem)
    if all_differ and not is_kept and sample.min() >= 1e6 and np.ptp(np.log10(sample).astype(int)) == 0:
        problem = (
            "could be an id: the column's numbers all differ, and all have the same number of digits. "
            "List it under data.drop, or else data.numeric."
        )
        raise table.fault_at(key, int(np.nanargmin(parsed.values)), problem)
    return "numeric"


def are_padded(table: Table, key: str) -> NDArray[np.bool_]:
    """Which rows have a number such as 038.9. A month's 03 is no code."""
    parts = [np.zeros(sheet.rows, bool) for sheet in table.sheets]
    for sheet, part in zip(table.sheets, parts, strict=True):
        if cells.is_text(sheet.cells[key]):
            part[:_ROWS_EXAMINED] = cells.matching(sheet.cells[key][:_ROWS_EXAMINED], r"^0\d{2,}(\.\d+)?$")
    return np.concatenate(parts)
