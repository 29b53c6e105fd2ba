"""Several sheets as one run of rows."""

import logging
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedsim.data import cells
from fedsim.data.rows import Indices
from fedsim.data.sheet import Sheet
from fedsim.data.spelling import in_order, is_number, name_key, value_key
from fedsim.errors import InputError, suggest

logger = logging.getLogger("fedsim")

ABSENT = -1


@dataclass(frozen=True)
class Categories:
    codes: Indices
    """Each row's place in `keys`, or ABSENT."""
    keys: list[str]
    spellings: list[tuple[str, ...]]
    """How each key is written, the commonest first."""

    def name(self, code: int) -> str:
        """What to call a value."""
        key = self.keys[code]
        return key if is_number(key) else unicodedata.normalize("NFC", self.spellings[code][0])


class Table:
    def __init__(self, sheets: Sequence[Sheet], decimal: str | None = None, dates: str | None = None) -> None:
        self.sheets = list(sheets)
        self.origin = sheets[0].origin
        self.has_arrays = sheets[0].x is not None
        sizes = [sheet.rows for sheet in sheets]
        # Zeros take no memory until they are written to.
        self.sheet_of_row = np.repeat(np.arange(len(sizes)), sizes) if sizes[1:] else np.zeros(sizes[0], np.int64)
        self._decimal, self._dates = decimal, dates
        self._parsed: dict[tuple[str, str], cells.Parsed] = {}
        self._categories: dict[object, Categories] = {}
        self._sound: set[str] = set()
        for sheet in sheets:
            if _row_form(sheet) != _row_form(sheets[0]):
                raise InputError(
                    f"{sheet.origin}: it holds {_row_form(sheet)}, but {self.origin} holds {_row_form(sheets[0])}. "
                    f"Save both alike{', or set data.image_size' if sheet.depth else ''}."
                )

    def __len__(self) -> int:
        return len(self.sheet_of_row)

    @property
    def form(self) -> str:
        """What the sheets of all sites must have in common."""
        x = self.sheets[0].x
        return _row_form(self.sheets[0]) + " in whole numbers" * (
            x is not None and x.ndim == 4 and x.dtype.kind in "iu"
        )

    def take(self, keep: NDArray[np.bool_]) -> "Table":
        if keep.all():
            return self
        kept = [sheet.take(keep[self.sheet_of_row == number]) for number, sheet in enumerate(self.sheets)]
        return Table(kept, self._decimal, self._dates)

    def key(self, name: str, purpose: str) -> str:
        """The key of a column that every sheet must have."""
        key = name_key(name)
        for sheet in self.sheets:
            if key not in sheet.cells:
                hint = suggest(name, list(sheet.headers.values())[:40]) if sheet.headers else "Add it."
                if sheet.x is None and any(map(is_number, sheet.cells)):
                    hint = "If the file has no header, name its columns in data.columns."
                raise InputError(f"{sheet.origin}: there is no column {name!r}, which {purpose}. {hint}")
        return key

    def header(self, key: str) -> str:
        return self.sheets[0].headers[key]

    def locate(self, row: int) -> tuple[Sheet, int]:
        number = self.sheet_of_row[row]
        return self.sheets[number], row - int(np.searchsorted(self.sheet_of_row, number))

    def where(self, row: int) -> str:
        sheet, own = self.locate(row)
        return f"{sheet.origin}, {sheet.place(own)}"

    def fault_at(self, key: str, row: int, problem: str) -> InputError:
        sheet, own = self.locate(row)
        return cells.fault_at(sheet, key, own, problem)

    def parse_numbers(self, key: str) -> cells.Parsed:
        return self._parse("number", key, lambda sheet: cells.read_numbers(sheet, key, self._decimal))

    def numbers(self, key: str, alternative: str = "") -> NDArray[np.float64]:
        """A numeric column, with NaN for its missing cells."""
        values, is_other = self.parse_numbers(key)
        if key not in self._sound and (is_bad := is_other | (np.abs(values) > 1e150)).any():
            problem = (
                f"is not a finite number, as the column's other values are. Correct it or leave it empty{alternative}."
            )
            raise self.fault_at(key, int(is_bad.argmax()), problem)
        self._sound.add(key)
        return values

    def dates(self, key: str) -> NDArray[np.float64]:
        values, is_other = self._parse("date", key, lambda sheet: cells.read_dates(sheet, key, self._dates))
        if is_other.any():
            problem = "is not a date like the column's others. Write it as 2024-01-31, or leave it empty."
            raise self.fault_at(key, int(is_other.argmax()), problem)
        return values

    def texts(self, key: str) -> list[str]:
        columns = (cells.usable_cells(sheet, key).cast(pa.large_string()) for sheet in self.sheets)
        return [text or "" for column in columns for text in column.to_pylist()]

    def categories(
        self, key: str, missing: Collection[str] = cells.MISSING, fold: Callable[[str], str] = value_key
    ) -> Categories:
        if (asked := (key, tuple(missing), fold)) not in self._categories:
            self._categories[asked] = self._categorise(key, missing, fold)
        return self._categories[asked]

    def forget(self) -> None:
        """Free the columns that have been interpreted so far. With millions of rows they take much of the memory."""
        self._parsed.clear()
        self._categories.clear()
        for sheet in self.sheets:
            sheet.memo.clear()
        pa.default_memory_pool().release_unused()

    def _categorise(self, key: str, missing: Collection[str], fold: Callable[[str], str]) -> Categories:
        encoded = pa.chunked_array([cells.distinct_cells(sheet, key) for sheet in self.sheets]).combine_chunks()
        written, codes = encoded.dictionary.to_pylist(), encoded.indices.fill_null(ABSENT).to_numpy()
        commonest_first = np.argsort(-np.bincount(codes + 1, minlength=len(written) + 1)[1:], kind="stable")
        folded = [text if (value := fold(text)) == text else value for text in written]  # so that one copy is held
        spellings: dict[str, tuple[str, ...]] = {}
        for place in commonest_first.tolist():
            spellings[folded[place]] = (*spellings.get(folded[place], ()), written[place])
        keys = in_order(value for value in spellings if value not in missing)
        places = {value: place for place, value in enumerate(keys)}
        recode = np.array([*(places.get(value, ABSENT) for value in folded), ABSENT], np.int64)
        return Categories(recode[codes], keys, [spellings[value] for value in keys])

    def note_merged_cases(self, key: str, found: Categories) -> None:
        """For labels and sites, where `a` and `A` might have been meant as two."""
        pairs = [
            (first, other) for first, *others in found.spellings for other in others if other.lower() == first.lower()
        ]
        if pairs:
            message = "%s, column %r: values that differ only in letter case count as one, such as %r and %r."
            logger.info(message, self.origin, self.header(key), *pairs[0])

    def _parse(self, kind: str, key: str, read: Callable[[Sheet], cells.Parsed]) -> cells.Parsed:
        if (kind, key) not in self._parsed:
            values, others = zip(*map(read, self.sheets), strict=True)
            self._parsed[kind, key] = _joined(values), _joined(others)
        return self._parsed[kind, key]


def _joined(blocks: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def _row_form(sheet: Sheet) -> str:
    return "a table" if sheet.x is None else f"rows of shape {sheet.x.shape[1:]}"
