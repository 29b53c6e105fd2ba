"""Several sheets as one run of rows."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedsim.common.errors import InputError, suggest
from fedsim.data import cells, mapping_advice, missing, quantities
from fedsim.data.cells import Parsed
from fedsim.data.codes import spelling_signs
from fedsim.data.conventions import MISSING
from fedsim.data.dates import read_dates
from fedsim.data.indices import Indices
from fedsim.data.notation import Notation, Signs
from fedsim.data.sheet import Sheet
from fedsim.data.spelling import first_few, in_order, is_number, name_key
from fedsim.scenario.data import DataSettings

logger = logging.getLogger("fedsim")

ABSENT = -1


@dataclass(frozen=True)
class Categories:
    codes: Indices
    """Each row's index in `keys`, or ABSENT."""
    keys: list[str]
    spellings: list[tuple[str, ...]]
    """How each key is written, the commonest first."""

    def name(self, code: int) -> str:
        """What to call a value."""
        key = self.keys[code]
        return key if is_number(key) else unicodedata.normalize("NFC", self.spellings[code][0])


class Table:
    """The rows of one or more files as one table, whose columns are interpreted on demand.

    The methods take a column's key, which `key` gives for its name. `len(table)` is the number of rows.

    Args:
        sheets: The files' rows, as `read_source` gives them.
        settings: The scenario's `data` block, which may say how cells are written.
        trained: By key, the notations that a model's training rows were read with. If given, no other is inferred.

    Attributes:
        sheets: The files' rows.
        origin: The name of the first file, for messages.
        has_arrays: Whether the inputs are arrays or images, and not columns.
        decisions: By header, what has been decided about each column.
    """

    def __init__(
        self,
        sheets: Sequence[Sheet],
        settings: DataSettings | None = None,
        trained: Mapping[str, Notation] | None = None,
    ) -> None:
        self.sheets = list(sheets)
        self.origin = sheets[0].origin
        self.has_arrays = sheets[0].x is not None
        sizes = [sheet.rows for sheet in sheets]
        # Zeros take no memory until they are written to.
        self.sheet_of_row = np.repeat(np.arange(len(sizes)), sizes) if sizes[1:] else np.zeros(sizes[0], np.int64)
        self.trained = trained
        self.decisions: dict[str, list[str]] = {}
        self._settings = settings or DataSettings(source="")
        self._notations = dict(trained or {})
        self._parsed: dict[tuple[str, str], Parsed] = {}
        self._measured: dict[tuple[str, str], Parsed] = {}
        self._categories: dict[object, Categories] = {}
        for sheet in sheets:
            if sheet.x_column and name_key(sheet.x_column) not in sheet.cells:
                raise InputError(
                    f"{sheet.origin}: column {sheet.x_column!r} would be the input, but may not be read here. "
                    "Allow it, or list it under data.drop."
                )
            if _row_form(sheet) != _row_form(sheets[0]):
                raise InputError(
                    f"{sheet.origin}: it holds {_row_form(sheet)}, but {self.origin} holds {_row_form(sheets[0])}. "
                    f"Save both alike{', or set data.image_size' if sheet.depth else ''}."
                )

    def __len__(self) -> int:
        return len(self.sheet_of_row)

    @property
    def form(self) -> str:
        """The form of a row in words, which must be the same at all sites."""
        x = self.sheets[0].x
        return _row_form(self.sheets[0]) + " in whole numbers" * (
            x is not None and x.ndim == 4 and x.dtype.kind in "iu"
        )

    @property
    def headers(self) -> dict[str, str]:
        """The header of each column that any file has, by key."""
        return {key: header for sheet in self.sheets for key, header in sheet.headers.items()}

    def take(self, keep: NDArray[np.bool_]) -> "Table":
        """Give a table of the rows at which a boolean mask is true."""
        if keep.all():
            return self
        ends = np.cumsum([sheet.rows for sheet in self.sheets])[:-1]
        return self._of([sheet.take(own) for sheet, own in zip(self.sheets, np.split(keep, ends), strict=True)])

    def first(self, sheets: int) -> "Table":
        """Give a table of the first so many sheets."""
        return self if sheets == len(self.sheets) else self._of(self.sheets[:sheets])

    def _of(self, sheets: Sequence[Sheet]) -> "Table":
        table = Table(sheets, self._settings, self.trained)
        table.decisions, table._notations = self.decisions, self._notations
        return table

    def key(self, name: str, purpose: str, usual: Sequence[str] = ()) -> str:
        """Give the key of a column that every file must have.

        Args:
            name: The column's name.
            purpose: Why it is needed. It ends the sentence "there is no column 'x', which ...".
            usual: The columns that most other sites have, from which the error suggests a mapping.

        Raises:
            InputError: If a file lacks the column.
        """
        key = name_key(name)
        for sheet in self.sheets:
            if key not in sheet.cells:
                hint = suggest(name, list(sheet.headers.values())[:40]) if sheet.headers else "Add it."
                if sheet.x is None and any(map(is_number, sheet.cells)):
                    hint = "If the file has no header, name its columns in data.columns."
                hint += self._advise_on_names(sheet, name, usual)
                raise InputError(f"{sheet.origin}: there is no column {name!r}, which {purpose}. {hint}")
        return key

    def _advise_on_names(self, sheet: Sheet, name: str, usual: Sequence[str]) -> str:
        """Suggest a mapping for all the columns that a site's file lacks, so that one correction is enough."""
        if sheet.mapping is None or sheet.x is not None or self.trained is not None:
            return ""
        data, others = self._settings, [other for other in self.sheets if other.mapping != sheet.mapping]
        if others and not any(name_key(name) in other.cells for other in others):
            return ""  # the scenario has misspelt it
        holders = Counter(key for other in others for key in other.cells)
        shared = [self.header(key) for key, count in holders.items() if 2 * count >= len(others)]
        named = [data.label, data.time, data.group, *data.targets]
        wanted = {name_key(own): own for own in (*(usual or sheet.mapping.usual), *shared, *named, name) if own}
        unused = {*map(name_key, data.drop), *sheet.file_headers}
        if data.keep:
            kept = {name_key(own) for own in (*data.keep, *named, name) if own}
            unused |= wanted.keys() - kept
        lacking = [own for key, own in wanted.items() if key not in sheet.cells and key not in unused]
        spare = [own for key, own in sheet.headers.items() if key not in wanted and key not in unused]
        return mapping_advice.worded(
            (sheet.mapping, own) for own in mapping_advice.for_names(lacking[:200], spare[:200])
        )

    def advise_on_codes(self, key: str, usual: Collection[str]) -> str:
        """Suggest mappings for the sites whose values in a column are not the `usual` ones."""
        found, advice, odd = self.categories(key), [], []
        theirs = {self.notation(key).fold(value): value for value in usual}
        for number, sheet in enumerate(self.sheets):
            codes = np.setdiff1d(found.codes[self.sheet_of_row == number], [ABSENT]).tolist()
            own = {found.keys[code]: found.name(code) for code in codes}
            if self.trained is None and own.keys() - theirs.keys():
                advice.append((sheet.mapping, mapping_advice.for_values(self.header(key), own, theirs)))
                odd.append(sheet.origin)
        where = f" The less usual values are in {first_few(odd, 3)}." if odd and len(self.sheets) > 1 else ""
        return where + mapping_advice.worded(advice)

    def first_with(self, key: str) -> Sheet:
        """Give the first sheet that has a column."""
        return next(sheet for sheet in self.sheets if key in sheet.cells)

    def header(self, key: str) -> str:
        """Give a column's header as it is written."""
        return self.first_with(key).headers[key]

    def locate(self, row: int) -> tuple[Sheet, int]:
        """Give the sheet that holds a row, and the row's index in that sheet."""
        number = self.sheet_of_row[row]
        return self.sheets[number], row - int(np.searchsorted(self.sheet_of_row, number))

    def where(self, row: int) -> str:
        """Give the file and line of a row, for a message."""
        sheet, own = self.locate(row)
        return f"{sheet.origin}, {sheet.place(own)}"

    def fault_at(self, key: str, row: int, problem: str) -> InputError:
        """Make an error that names a cell's file, line, column and value, followed by `problem`."""
        sheet, own = self.locate(row)
        return cells.error_at(sheet, key, own, problem)

    def note(self, key: str, *decisions: str) -> None:
        """Record decisions about a column, which `fedsim check` shows."""
        if decisions:
            self.decisions.setdefault(self.header(key), []).extend(decisions)

    def note_notation(self, key: str, kind: str) -> None:
        """Record how a column of this kind was read, and log its missing-value codes."""
        notation = self.notation(key).model_copy(update={"units": self.stated(key).units or self.notation(key).units})
        if kind in ("numeric", "date"):  # a code may be too rare for the sites to have agreed on it
            notation.missing = Notation.from_signs(self.measurements(key, kind).signs).missing
        self.note(key, *notation.describe(kind == "date"))
        if listed := missing.listed_for(self._settings.missing, key):
            self.note(key, f"{' and '.join(listed)} listed as missing")
        for decision in Notation(missing=notation.missing).describe(kind == "date"):
            logger.info("%s, column %r: %s.", self.origin, self.header(key), decision)

    def stated(self, key: str) -> Notation:
        """Give what the scenario says about how a column is written."""
        return stated_notation(self._settings, key)

    def notation(self, key: str) -> Notation:
        """Give a column's notation: as trained, as the sites agreed, or else as the cells here show it."""
        if key not in self._notations:
            self._notations[key] = Notation.from_signs(self.spelling_signs(key))
        return self._notations[key]

    def adopt(self, key: str, notation: Notation) -> None:
        """Read a column with the notation that all sites agreed on."""
        if notation != self._notations.get(key, Notation()):
            self._measured = {asked: found for asked, found in self._measured.items() if asked[0] != key}
        self._notations[key] = notation

    def spelling_signs(self, key: str) -> Signs:
        """Count the evidence that a column holds codes. Each file is judged alone, since one may be in capitals."""
        if key in map(name_key, self._settings.codes):
            return dict.fromkeys(("keeps_case", "keeps_zeros", "keeps_na"), len(self))
        return _added(spelling_signs(sheet, key) for sheet in self.sheets)

    def parse(self, key: str, kind: str = "numeric") -> Parsed:
        """Read a column as numbers or, for the kind `date`, as days since 1970. Cells that are neither are marked."""
        if (key, kind) not in self._parsed:
            read = read_dates if kind == "date" else quantities.read_numbers
            stated, trained = self.stated(key), (self.trained or {}).get(key)
            parts = [read(sheet, key, stated, trained) for sheet in self.sheets]
            if parts[1:] and kind != "date" and not (stated.units or trained):
                quantities.require_one_unit(self.sheets, key, parts)
            self._parsed[key, kind] = _joined(parts)
        return self._parsed[key, kind]

    def numbers(self, key: str, alternative: str = "") -> NDArray[np.float64]:
        """Read a column of exact numbers, with NaN for its empty cells.

        Args:
            key: The column's key.
            alternative: A further fix for the error message to suggest.

        Raises:
            InputError: If a cell is not a number, or is a bound such as `<5`.
        """
        parsed = self._sound(key, "numeric", alternative)
        if parsed.bounds is not None:
            problem = f"is a bound, where an exact number is needed. Correct it or leave it empty{alternative}."
            raise self.fault_at(key, int(np.abs(parsed.bounds).argmax()), problem)
        return parsed.values

    def measurements(self, key: str, kind: str = "numeric") -> Parsed:
        """Read a column of numbers or dates, with NaN for empty cells and for missing-value codes such as -999."""
        if (key, kind) not in self._measured:
            parsed = self._sound(key, kind, ", or list the column under data.categorical")
            self._measured[key, kind] = self.without_codes(key, parsed, kind)
        return self._measured[key, kind]

    def without_codes(self, key: str, parsed: Parsed, kind: str = "numeric") -> Parsed:
        """Replace the missing-value codes in a parsed column with NaN."""
        codes = list(self._notations[key].missing) if key in self._notations else []
        is_stated = isinstance(self._settings.missing, dict) and key in map(name_key, self._settings.missing)
        if self.trained is None and not is_stated:
            if kind == "date":
                codes += missing.placeholder_dates(parsed.values)
            else:
                codes += missing.customary_codes(parsed.values, self.header(key), partial(self.fault_at, key))
        if not codes:
            return parsed
        signs = {f"missing {code:.10g}": int(np.count_nonzero(parsed.values == code)) for code in codes}
        values = np.where(np.isin(parsed.values, codes), np.nan, parsed.values)
        return replace(parsed, values=values, signs={**parsed.signs, **signs})

    def _sound(self, key: str, kind: str, alternative: str) -> Parsed:
        parsed = self.parse(key, kind)
        if (row := parsed.first_bad_row) is None:
            return parsed
        if kind == "date":
            raise self.fault_at(
                key, row, "is not a date like the column's others. Write it as 2024-01-31, or leave it empty."
            )
        problem = (
            f"is not a finite number, as the column's other values are. Correct it or leave it empty{alternative}. "
            "If it means that the value is missing, list it under data.missing."
        )
        raise self.fault_at(key, row, problem)

    def texts(self, key: str) -> list[str]:
        """Read a column as text. An empty cell gives empty text."""
        columns = (cells.usable_cells(sheet, key).cast(pa.large_string()) for sheet in self.sheets)
        return [text or "" for column in columns for text in column.to_pylist()]

    def categories(
        self, key: str, missing: Collection[str] = MISSING, fold: Callable[[str], str] | None = None
    ) -> Categories:
        """Read a column as categories.

        Args:
            key: The column's key.
            missing: The words that stand for an empty cell.
            fold: Normalises a spelling, in place of the column's own rule for which spellings are one value.

        Returns:
            An object with the distinct values as `keys`, and each row's index among them as `codes`. An empty cell has
            -1.
        """
        notation = Notation() if fold else self.notation(key)
        gaps = tuple(word for word in missing if not (notation.keeps_na and word == "na"))
        if (asked := (key, gaps, fold, notation.keeps_case, notation.keeps_zeros)) not in self._categories:
            self._categories[asked] = self._categorise(key, gaps, fold or notation.fold)
        return self._categories[asked]

    def forget(self) -> None:
        """Free the columns that have been interpreted so far. With millions of rows they take much of the memory."""
        self._parsed.clear()
        self._measured.clear()
        self._categories.clear()
        for sheet in self.sheets:
            sheet.memo.clear()
        pa.default_memory_pool().release_unused()

    def _categorise(self, key: str, missing: Collection[str], fold: Callable[[str], str]) -> Categories:
        columns = [cells.distinct_cells(sheet, key) for sheet in self.sheets]
        encoded = pa.concat_arrays([column.texts for column in columns]).dictionary_encode()
        written, indices = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        counts = np.bincount(indices, np.concatenate([column.counts for column in columns]))
        commonest_first = np.argsort(-counts, kind="stable")
        folded = [text if (value := fold(text)) == text else value for text in written]  # so that one copy is held
        spellings: dict[str, tuple[str, ...]] = {}
        for index in commonest_first.tolist():
            spellings[folded[index]] = (*spellings.get(folded[index], ()), written[index])
        keys = in_order(value for value in spellings if value.lower() not in missing)
        index_of = {value: index for index, value in enumerate(keys)}
        recode = np.array([index_of.get(value, ABSENT) for value in folded], np.int64)[indices]
        ends = np.cumsum([len(column.texts) for column in columns])[:-1]
        codes = [column.spread(own, ABSENT) for column, own in zip(columns, np.split(recode, ends), strict=True)]
        return Categories(_end_to_end(codes), keys, [spellings[value] for value in keys])

    def note_merged_cases(self, key: str, found: Categories) -> None:
        """Log that labels or sites such as `a` and `A` count as one, since they might have been meant as two."""
        pairs = [
            (first, other) for first, *others in found.spellings for other in others if other.lower() == first.lower()
        ]
        if pairs:
            message = "%s, column %r: values that differ only in letter case count as one, such as %r and %r."
            logger.info(message, self.origin, self.header(key), *pairs[0])


def stated_notation(settings: DataSettings, key: str) -> Notation:
    """What the scenario says of how a column is written."""
    units = next((units for name, units in settings.units.items() if name_key(name) == key), {})
    return Notation(
        decimal=settings.decimal,
        dates=settings.dates,
        units={quantities.unit_key(unit): factor for unit, factor in units.items()},
        first_year=next((year for name, year in settings.first_year.items() if name_key(name) == key), None),
    )


def _joined(parts: Sequence[Parsed]) -> Parsed:
    bounds = None
    if any(part.bounds is not None for part in parts):
        bounds = _end_to_end(
            [np.zeros(len(own.values), np.int8) if own.bounds is None else own.bounds for own in parts]
        )
    values, is_other = _end_to_end([part.values for part in parts]), _end_to_end([part.is_other for part in parts])
    return Parsed(values, is_other, bounds, _added(part.signs for part in parts))


def _added(signs: Iterable[Signs]) -> Signs:
    return sum(map(Counter, signs), Counter[str]())


def _end_to_end(blocks: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def _row_form(sheet: Sheet) -> str:
    return "a table" if sheet.x is None else f"rows of shape {sheet.x.shape[1:]}"
