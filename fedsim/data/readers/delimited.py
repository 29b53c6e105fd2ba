"""CSV and TSV as people save them. Arrow reads a regular file; Python's csv reads the rest, and finds errors."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedsim.common.errors import InputError
from fedsim.data.conventions import CODE, PLACE_CODE, is_named
from fedsim.data.quantities import DOTTED_THOUSANDS
from fedsim.data.readers import header
from fedsim.data.readers.content import read_utf8, stem_of, utf8_blocks
from fedsim.data.sheet import MAX_COLUMNS, Reading, Sheet, make_sheet, too_wide
from fedsim.data.spelling import name_key

logger = logging.getLogger("fedsim")

_SEPARATORS = "\t;,|"
_SAMPLE = 2 * 1024**2
_LONGEST_CELL = 16 * 1024**2
_GAPS = ["", "?", "NA", "NaN", "nan"]
_PLAIN_NUMBER = re.compile(r" *-?(0|[1-9]\d{0,13})(\.\d+)?([eE][-+]?\d+)? *|" + "|".join(map(re.escape, _GAPS)))
_COMMA_NUMBER = re.compile(r"\W*[\d. ]*,[\d., ]+\W*")


def read_delimited(path: Path, reading: Reading) -> Sheet:
    return _below_header(path, read_utf8(path, reading.encoding), reading).sheet()


def delimited_blocks(path: Path, reading: Reading) -> Iterator[Sheet]:
    """The first block shows the separator and the header, and Python's csv tells where a quoted cell ends."""
    with closing(utf8_blocks(path, reading.encoding)) as blocks:
        body = _below_header(path, next(blocks, (b"", 0))[0], reading)

    def records(lines: Iterator[str]) -> Iterator[object]:
        with suppress(csv.Error):  # a cell that never ends, whose line the block's own reading names
            yield from csv.reader(lines, delimiter=body.separator, skipinitialspace=True)
        yield from lines

    for content, above in utf8_blocks(path, reading.encoding, records):
        block = replace(body, content=content)
        yield (replace(block, start=0, lines_above=above) if above else block).sheet(is_block=True)


def _below_header(path: Path, content: bytes, reading: Reading) -> "_Body":
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    sample = content[:_SAMPLE].decode(errors="ignore")  # the cut may fall inside a character
    if not sample:
        raise InputError(f"{path}: the file is empty. Save it again with its rows.")
    separator, grid, ends = _survey(path, sample, reading)
    names, skipped = header.find_header(grid, reading, str(path))
    first_line = ends[skipped - 1] if skipped else 0
    start = len("".join(itertools.islice(io.StringIO(sample, newline=""), first_line)).encode())
    if sum(map(bool, names)) > MAX_COLUMNS:
        raise too_wide(path)
    numeric = _plain_numbers(names, grid[skipped:], reading)
    return _Body(path, content, start, first_line, separator, names, numeric, reading.is_for_predicting)


def _survey(path: Path, sample: str, reading: Reading) -> tuple[str, list[list[str]], list[int]]:
    """The separator, the first rows, and the line on which each of them ends."""
    surveys = []
    stated = re.match(r"sep=(.)\s*$", sample[:8].splitlines()[0], re.IGNORECASE)
    if stated and (stated[1] == '"' or not stated[1].isascii()):
        raise InputError(f"{path}, line 1: {stated[1]!r} cannot be the separator. Save it with commas or tabs.")
    for separator in stated[1] if stated else _SEPARATORS:
        reader = _reader(sample, separator, is_quoted=True, strict=False)
        rows = [(row, reader.line_num) for row in itertools.islice(reader, header.ROWS_EXAMINED)]
        grid: list[list[str]] = [[] if stated and end == 1 else row for row, end in rows]
        width, regularity = header.usual_width(grid)
        named = header.row_naming(grid, reading.wanted)
        has_header = named is not None and (len(grid[named]) > 1 or separator == ",")
        score = (has_header, len(grid[named or 0]) * has_header, width > 1, regularity)
        surveys.append((score, separator, grid, [end for _, end in rows]))
    return max(surveys, key=lambda survey: survey[0])[1:]


def _plain_numbers(names: list[str], grid: list[list[str]], reading: Reading) -> dict[int, Any]:
    """Columns that Arrow may try to read as numbers, which is several times as fast as going through text."""
    rows = [row for row in grid if len(row) == len(names)]
    if (
        reading.as_written
        or reading.decimal == ","
        or any(_COMMA_NUMBER.fullmatch(cell) for row in rows for cell in row)
    ):
        return {}
    types = {}
    for number, (name, *cells) in enumerate(zip(names, *rows, strict=True)):
        is_verbatim = name_key(name) in reading.verbatim or is_named(name, PLACE_CODE, CODE)
        is_verbatim |= reading.is_for_predicting and name_key(name) not in reading.wanted
        if is_verbatim or not any(cells) or not all(map(_PLAIN_NUMBER.fullmatch, cells)):
            continue
        # As a float, a 2.668 that means thousands could no longer be told from a fraction.
        fractions = [cell.strip() for cell in cells if "." in cell or "e" in cell.lower()]
        if not fractions:
            types[number] = pa.int64()
        elif not all(re.match(DOTTED_THOUSANDS, cell) for cell in fractions):
            types[number] = pa.float64()
    return types


def _reader(text: str, separator: str, is_quoted: bool, strict: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)


@dataclass
class _Body:
    """The text below the header."""

    path: Path
    content: bytes
    start: int
    lines_above: int
    separator: str
    names: list[str]
    numeric: dict[int, Any]
    keeps_blank_rows: bool
    """Whether separators alone make a row, however many there are. In a table of one column, so does a blank line."""
    is_quoted: bool = True

    @property
    def width(self) -> int:
        return len(self.names)

    def sheet(self, is_block: bool = False) -> Sheet:
        columns, may_be_cut = self.columns(self.numeric), not self.content.endswith((b"\n", b"\r"))
        origin, site, named = str(self.path), stem_of(self.path), zip(self.names, columns, strict=True)
        return make_sheet(origin, site, named, len(columns[0]), is_block, place=self.place, may_be_cut=may_be_cut)

    def columns(self, numeric: dict[int, Any]) -> list[Any]:
        self.is_quoted = has_quotes = self.content.find(b'"', self.start) >= 0
        if has_quotes and self.separator == "\t" and not self._is_regular(quoted=r'[^"\t\r\n]'):
            # Many TSV files use no quoting, and a bare quotation mark would swallow the rows after it.
            self.is_quoted = False
            if columns := self._read_with_arrow(numeric):
                if self._is_regular(quoted='[^"]'):
                    logger.warning(
                        "%s: its quotation marks could enclose tabs or line ends, but are read as text. "
                        "If they do, save it with commas.",
                        self.path,
                    )
                return columns
            self.is_quoted = True
        if (not has_quotes or self._is_regular(quoted='[^"]')) and (columns := self._read_with_arrow(numeric)):
            return columns
        rows = [row for _, row in self._records()]
        return [pa.array([row[number] for row in rows], pa.large_string()) for number in range(self.width)]

    def place(self, row: int) -> str:
        line, _ = next(itertools.islice(self._records(), row, None))
        return f"line {line}"

    def _is_regular(self, quoted: str) -> bool:
        """Whether every quoted cell is closed and has nothing around it. Arrow would accept the others in silence."""
        end = rf"\x{ord(self.separator):02x}\r\n"
        cell = rf'("({quoted}|"")*"| *([^" {end}][^{end}]*)?)'
        matches = pc.match_substring_regex(
            pa.array([self.content[self.start :]], pa.large_string()), rf"^({cell}[{end}])*{cell}$"
        )
        return bool(matches[0].as_py())

    def _read_with_arrow(self, numeric: dict[int, Any]) -> list[Any] | None:
        types = {str(number): numeric.get(number, pa.large_string()) for number in range(self.width)}
        parsing = pa.csv.ParseOptions(
            delimiter=self.separator,
            quote_char=self.is_quoted and '"',
            newlines_in_values=self.is_quoted,
            ignore_empty_lines=not (self.keeps_blank_rows and self.width == 1),
        )
        try:
            table = pa.csv.read_csv(
                pa.py_buffer(self.content)[self.start :],
                pa.csv.ReadOptions(column_names=list(types), block_size=4 * 1024**2),
                parsing,
                pa.csv.ConvertOptions(column_types=types, null_values=_GAPS),
            )
        except pa.ArrowInvalid:
            # Most often, a column that began with whole numbers goes on with fractions.
            floats = {number: kind for number, kind in numeric.items() if kind != pa.int64()}
            return self._read_with_arrow(floats if floats != numeric else {}) if numeric else None
        return list(table.columns)

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each row of the table's width, with the line on which it starts."""
        text = self.content[self.start :].decode()
        reader, line = _reader(text, self.separator, self.is_quoted, strict=True), self.lines_above + 1
        try:
            for row in reader:
                if len(row) == self.width:
                    yield line, row
                elif header.filled(row):
                    raise self._wrong_width(line, len(row))
                elif self.keeps_blank_rows and (len(row) > 1 or self.width == 1):
                    yield line, [""] * self.width
                line = self.lines_above + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {line}: a quoted cell that starts here does not end properly ({error}). "
                'If the file is cut off, save it again; a quotation mark inside quotes is written "".'
            ) from None

    def _wrong_width(self, line: int, cells: int) -> InputError:
        fix = (
            f"Remove the extra cells, or put quotes around a value that holds {self.separator!r}."
            if cells > self.width
            else "If the file is cut off, save it again; otherwise complete or remove the row."
        )
        return InputError(
            f"{self.path}, line {line}: the table has {self.width} columns, but this row has {cells}. {fix}"
        )
