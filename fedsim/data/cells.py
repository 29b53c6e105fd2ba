"""What the readers of numbers, dates and categories have in common."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.common.errors import InputError, brief
from fedsim.data.conventions import NO_NUMBER
from fedsim.data.notation import Signs
from fedsim.data.sheet import Sheet
from fedsim.data.spelling import name_key

_GAPS = pa.array(
    {form for word in NO_NUMBER for form in (word, word.upper(), word.title(), word.capitalize())} | {"NaN", "NaT"},
    pa.large_string(),
)
_LONGEST = 60
"""No number or date takes more characters."""
_PLAIN_MARKS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})


@dataclass(frozen=True)
class Parsed:
    """A column read as numbers, or as days since 1970."""

    values: NDArray[np.float64]
    """The numbers, with NaN where a cell holds none."""
    is_other: NDArray[np.bool_]
    """Which cells hold something else."""
    bounds: NDArray[np.int8] | None = None
    """-1 for a cell such as <5, and 1 for one such as 90+."""
    signs: Signs = field(default_factory=dict)

    def holds_numbers(self, rows: NDArray[np.int64] | None = None) -> bool:
        """Whether most filled cells do. Bounds with no plain number beside them, such as <=50K and >50K, are words."""
        is_number = ~np.isnan(self.values)
        if not is_number.any() or (self.bounds is not None and not (is_number & (self.bounds == 0)).any()):
            return False
        if is_number.all():
            return True
        own = slice(None) if rows is None else rows
        return bool(np.count_nonzero(is_number[own]) > np.count_nonzero(self.is_other[own]))

    @cached_property
    def first_bad_row(self) -> int | None:
        """The first row that holds something else, or a number too large to square."""
        largest = max(np.fmax.reduce(self.values, initial=0), -np.fmin.reduce(self.values, initial=0))
        if largest <= 1e150 and not self.is_other.any():
            return None
        return int((self.is_other | (np.abs(self.values) > 1e150)).argmax())


@dataclass(frozen=True)
class Distinct:
    """A column's different texts, so that each is interpreted once."""

    sheet: Sheet
    key: str
    texts: pa.Array
    codes: NDArray[np.int32]
    """Each cell's index in `texts`, or -1 where it is empty."""
    counts: NDArray[np.int64]
    """How many cells hold each text."""

    def spread(self, distinct: NDArray[Any], blank: Any) -> NDArray[Any]:
        """One value for each cell, from one for each text."""
        values = np.append(distinct, np.array(blank, distinct.dtype))
        used = values if self.counts.sum() < len(self.codes) else distinct
        if len(used) and np.array_equal(used[1:], used[:-1], equal_nan=True):  # as for words that are read as numbers
            return np.full(len(self.codes), used[0])
        return np.asarray(values.take(self.codes))

    def parsed(self, values: NDArray[np.float64], signs: Signs, bounds: NDArray[np.int8] | None = None) -> Parsed:
        is_other = np.isnan(values) & is_present(self.texts)
        marks = self.spread(bounds, 0) if bounds is not None and bounds.any() else None
        return Parsed(self.spread(values, np.nan), self.spread(is_other, False), marks, signs)

    def rows(self, is_so: NDArray[np.bool_]) -> int:
        return int(self.counts[is_so].sum())

    def error(self, is_so: NDArray[np.bool_], problem: str) -> InputError:
        """Make an error about the first cell that holds one of the texts that `is_so` marks."""
        return error_at(self.sheet, self.key, int(self.spread(is_so, False).argmax()), problem)


def usable_cells(sheet: Sheet, key: str) -> pa.Array:
    if not is_usable(cells := sheet.cells[key]):
        raise InputError(
            f"{sheet.origin}: column {sheet.headers[key]!r} holds lists or objects. "
            "Give each value a column of its own, or list it under data.drop."
        )
    return cells


def is_usable(cells: pa.Array) -> bool:
    return not (pa.types.is_nested(cells.type) or "binary" in str(cells.type))


def is_text(cells: pa.Array) -> bool:
    return bool(pa.types.is_large_string(cells.type))


def distinct_cells(sheet: Sheet, key: str) -> Distinct:
    if ("distinct", key) not in sheet.memo:
        encoded = usable_cells(sheet, key).dictionary_encode()
        texts, codes = encoded.dictionary.cast(pa.large_string()), encoded.indices.fill_null(-1).to_numpy()
        sheet.memo["distinct", key] = texts, codes, np.bincount(codes + 1, minlength=len(texts) + 1)[1:]
    return Distinct(sheet, key, *sheet.memo["distinct", key])


def error_at(sheet: Sheet, key: str, row: int, problem: str) -> InputError:
    cell = sheet.cells[key][row].as_py()
    value = brief(int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15 else cell)
    column = repr(sheet.header_in_file(key))
    if key in sheet.file_headers and name_key(sheet.file_headers[key]) != key:
        column += f" (mapped to {sheet.headers[key]!r})"
    return InputError(f"{sheet.origin}, {sheet.place(row)}, column {column}: {value} {problem}")


def without_gaps(texts: pa.Array) -> pa.Array:
    """Replace each word that stands for a missing number with null."""
    return pc.if_else(pc.is_in(texts, _GAPS), None, texts)


def is_present(texts: pa.Array) -> NDArray[np.bool_]:
    return as_mask(without_gaps(texts).is_valid())


def plain_spelling(texts: pa.Array) -> pa.Array:
    """Convert texts to lower case without Unicode variants. One that is too long for a number or date becomes null."""
    texts = pc.if_else(pc.greater(pc.binary_length(texts), _LONGEST), None, texts)
    if pc.all(pc.string_is_ascii(texts)).as_py() is False:
        plain = [text and unicodedata.normalize("NFKC", text).translate(_PLAIN_MARKS) for text in texts.to_pylist()]
        texts = pa.array(plain, texts.type)
    return pc.utf8_lower(texts)


def matching(texts: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return as_mask(pc.match_substring_regex(texts, pattern))


def as_mask(flags: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(flags.fill_null(False).to_numpy(zero_copy_only=False))


def as_texts(texts: list[str]) -> pa.Array:
    return pa.array(texts, pa.large_string())


def as_floats(cells: pa.Array) -> NDArray[np.float64]:
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def look_up(texts: pa.Array, meaning: Callable[[str], Any], blank: Any) -> NDArray[Any]:
    """`meaning(text)` for each of many texts, of which few differ."""
    encoded = texts.dictionary_encode()
    found = [*map(meaning, encoded.dictionary.to_pylist()), blank]
    return np.asarray(np.array(found)[encoded.indices.fill_null(-1).to_numpy()])
