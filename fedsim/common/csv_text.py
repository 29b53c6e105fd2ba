"""CSV in which a user's text stays text."""

import csv
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

_FORMULA = re.compile(r"[=+\-@\t\r].", re.DOTALL)
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+")
_ROWS_AT_ONCE = 10_000

Columns = dict[str, Any]
"""A table too long to hold as rows: by name, a sequence of cells or a numpy array."""


def csv_text(columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    """Write a table as CSV text, in which a spreadsheet will not run any cell as a formula.

    Args:
        columns: The header.
        rows: The cells, row by row.
    """
    return _lines(map(_as_text, row) for row in itertools.chain([columns], rows))


def _lines(rows: Iterable[Iterable[Any]]) -> str:
    """Python quotes a cell for a carriage return only if its lines end with one, so they lose it afterwards."""
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append)).writerows(rows)
    return "".join(line[:-2] + "\n" for line in lines)


def csv_parts(columns: Columns, with_header: bool = True) -> Iterator[str]:
    """The text of a long table, a part at a time. In an array, a number that is not finite is an empty cell."""
    if with_header:
        yield csv_text(columns, ())
    for start in range(0, len(next(iter(columns.values()))), _ROWS_AT_ONCE):
        cells = (_cells(column[start : start + _ROWS_AT_ONCE]) for column in columns.values())
        yield _lines(zip(*cells, strict=True))


def _cells(column: Any) -> Iterable[Any]:
    kind = column.dtype.kind if hasattr(column, "dtype") else "O"
    if kind == "f":
        return [value if math.isfinite(value) else None for value in column.tolist()]
    return column.tolist() if kind in "iu" else map(_as_text, column)


def as_written(cell: str) -> str:
    """A cell of such a file, without the apostrophe that guards it."""
    return cell[1:] if _as_text(cell[1:]) == cell else cell


def _as_text(cell: object) -> object:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
