"""Finding rows that are not observations: totals and averages of other rows, and repeated headers."""

import logging
import re

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.data import cells
from fedsim.data.conventions import SUM_ROW, SUMMARY_ROW
from fedsim.data.quantities import Floats, numbers_if_any
from fedsim.data.sheet import Sheet
from fedsim.data.spelling import first_few

logger = logging.getLogger("fedsim")

Mask = NDArray[np.bool_]
_NAMED_AT_MOST = 5
_LONGEST_CAPTION = 70
_FEWEST_ROWS, _FIRST_ROWS = 3, 200
_AMOUNT = re.compile(r"([A-Z]{3}|\W*)\s?\d[\d.,'\s]*\D*")


def without_totals(sheet: Sheet, decimal: str | None) -> Sheet:
    if sheet.x is not None or sheet.rows < _FEWEST_ROWS:
        return sheet
    sheet = _without(sheet, repeated_headers(sheet), "repeats the header")
    return _without(sheet, find_totals(sheet, decimal), "sums up other rows")


def find_totals(sheet: Sheet, decimal: str | None) -> Mask:
    """A word such as `total` is not enough, since it may be a kind of surgery. The row's numbers must bear it out."""
    is_total = np.zeros(sheet.rows, bool)
    if sheet.rows < _FEWEST_ROWS:
        return is_total
    if captioned := {key: rows for key in sheet.cells if (rows := _captioned(sheet, key)) is not None}:
        numbers, is_plain = _numbers(sheet, decimal), ~np.any(list(captioned.values()), axis=0)
        for key, is_captioned in captioned.items():
            is_total |= _borne_out(sheet, key, numbers, is_captioned, is_plain)
    if not is_total.any():
        is_total[-1] = _last_row_adds_up(sheet, decimal)
    return is_total


def _without(sheet: Sheet, is_left_out: Mask, cause: str) -> Sheet:
    rows = np.flatnonzero(is_left_out).tolist()
    if not rows or len(rows) == sheet.rows:
        return sheet
    lines = first_few(list(map(sheet.place, rows[:_NAMED_AT_MOST])), _NAMED_AT_MOST, len(rows))
    logger.warning("%s, %s: %s %s, and is left out.", sheet.origin, lines, "each" if rows[1:] else "it", cause)
    return sheet.take(~is_left_out)


def repeated_headers(sheet: Sheet) -> Mask:
    """Files that were joined end to end leave them."""
    is_header = np.full(sheet.rows, len(sheet.cells) > 1 and all(map(cells.is_text, sheet.cells.values())))
    for key in list(sheet.cells)[1:]:  # the first cell may begin with a byte-order mark
        if is_header.any():
            is_header &= cells.as_mask(pc.equal(sheet.cells[key], sheet.header_in_file(key)))
    return is_header


def _captioned(sheet: Sheet, key: str) -> Mask | None:
    """The rows that this column calls a total, an average or the like."""
    if not cells.is_text(sheet.cells[key]):
        return None
    column = cells.distinct_cells(sheet, key)
    short = pc.if_else(pc.greater(pc.binary_length(column.texts), _LONGEST_CAPTION), None, column.texts)
    is_caption = cells.matching(short, f"(?i){SUM_ROW}|{SUMMARY_ROW}")
    return column.spread(is_caption, False) if 0 < 2 * column.rows(is_caption) <= sheet.rows else None


def _numbers(sheet: Sheet, decimal: str | None) -> list[Floats]:
    found = (numbers_if_any(sheet, key, decimal) for key in sheet.cells)
    return [values for values in found if values is not None and 2 * np.isfinite(values).sum() > len(values)]


def _borne_out(sheet: Sheet, key: str, numbers: list[Floats], is_captioned: Mask, is_plain: Mask) -> Mask:
    rows, is_total = np.flatnonzero(is_captioned), np.zeros(sheet.rows, bool)
    if not numbers or not is_plain.any():
        return is_total
    sums, means, filled, beyond = (np.zeros(len(rows), int) for _ in range(4))
    for values in numbers:
        own, plain = values[rows], np.where(is_plain & np.isfinite(values), values, np.nan)
        is_sum, is_mean = np.zeros(len(rows), bool), np.zeros(len(rows), bool)
        # A total is of all the rows, and a subtotal of those since the one before.
        for total, count, contributors in _block_sums(plain, rows):
            is_sum |= _is_near(own, total) & (contributors >= 2)
            is_mean |= _is_near(own, total / count.clip(min=1)) & (count >= 2) & (own != 0)
        sums, means, filled = sums + is_sum, means + (is_mean & ~is_sum), filled + ~np.isnan(own)
        beyond += own > 2 * np.fmax.reduce(np.abs(plain))
    adds_up = (2 * (sums + means) >= filled) & (2 * sums + means >= 2)
    is_total[rows] = adds_up & (adds_up.mean() >= 0.8)  # among many rows, a few add up by chance
    # Below the last plain row, a total may be out of date, or stand among other summaries.
    is_below = rows > np.flatnonzero(is_plain)[-1]
    # Rows that are sorted by a value called `total` stand there too, but they share their caption.
    captions = cells.distinct_cells(sheet, key).codes[rows[is_below]]
    if len(set(captions)) == len(captions) > 0 and (is_below.all() or is_total.any()):
        is_unlike = (adds_up | (sums + beyond > 0))[is_below].any() or _lacks_a_cell(sheet, int(rows[-1]), is_plain)
        is_total[rows[is_below]] |= is_unlike
    return is_total


def _block_sums(values: Floats, rows: NDArray[np.int64]) -> list[list[Floats]]:
    """The sum, the count, and the count of those that are not zero: of all values, and of those above each row."""
    is_present = ~np.isnan(values)
    running = [np.cumsum(part, dtype=float) for part in (np.nan_to_num(values), is_present, is_present & (values != 0))]
    return [[part[-1:] for part in running], [np.diff(part[rows], prepend=0) for part in running]]


def _is_near(shown: Floats, exact: Floats) -> Mask:
    """To the digits that are shown, and the rounding of the rows behind it."""
    half_digit = np.select([shown % 1 == 0, shown.round(1) == shown], [0.5, 0.05], 0.005)
    return np.asarray(np.abs(shown - exact) <= np.minimum(half_digit, np.abs(shown) / 50) + np.abs(exact) / 1000)


def _lacks_a_cell(sheet: Sheet, row: int, is_plain: Mask) -> bool:
    """Whether a row leaves a cell empty that every ordinary row fills."""
    filled = (cells.as_mask(column.is_valid()) for column in sheet.cells.values())
    return int(is_plain.sum()) >= 20 and any(not own[row] and own[is_plain].all() for own in filled)


def _last_row_adds_up(sheet: Sheet, decimal: str | None) -> bool:
    """A spreadsheet's sums, with no caption."""
    is_plain, is_sampled = np.ones(sheet.rows, bool), np.zeros(sheet.rows, bool)
    is_plain[-1], is_sampled[:_FIRST_ROWS], is_sampled[-1] = False, True, True
    sample, sums = sheet.take(is_sampled), 0
    for key, column in sheet.cells.items():
        if cells.is_text(column) and not _AMOUNT.fullmatch(column[-1].as_py() or ""):
            continue
        few = numbers_if_any(sample, key, decimal)
        if (
            few is None
            or not few[-1] > np.fmax.reduce(few[:-1])
            or (values := numbers_if_any(sheet, key, decimal)) is None
        ):
            continue
        above = values[:-1][np.isfinite(values[:-1])]
        if np.count_nonzero(above) >= 4 and values[-1] > above.max() and _is_near(values[-1:], above.sum())[0]:
            sums += 1
    return sums >= 2 or (sums == 1 and _lacks_a_cell(sheet, sheet.rows - 1, is_plain))
