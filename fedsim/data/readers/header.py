"""Finding a table's header among the first rows of a file."""

import logging
from collections import Counter
from collections.abc import Sequence

from fedsim.common.errors import InputError
from fedsim.data.sheet import Reading
from fedsim.data.spelling import is_number, name_key

logger = logging.getLogger("fedsim")

ROWS_EXAMINED = 100
_MOST_FULL_ROWS_ABOVE = 5
Grid = Sequence[Sequence[str]]


def filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def usual_width(grid: Grid) -> tuple[int, float]:
    """The commonest number of cells in a row that is not blank, and the share of such rows that have it."""
    widths = Counter(len(row) for row in grid if filled(row))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return width, widths[width] / max(widths.total(), 1)


def row_naming(grid: Grid, keys: Sequence[str]) -> int | None:
    """The row that holds most of these names. Among equals the fullest, so that a title cannot pass for it."""
    wanted = set(keys)
    scores = [(len(wanted.intersection(map(name_key, row))), filled(row)) for row in grid]
    best = max(scores, default=(0, 0))
    if not best[0]:
        return None
    number = scores.index(best)
    # Below many rows as full as itself, it is a row of data that happens to hold the name.
    return number if sum(cells >= best[1] for _, cells in scores[:number]) <= _MOST_FULL_ROWS_ABOVE else None


def find_header(grid: Grid, reading: Reading, origin: str) -> tuple[list[str], int]:
    """The columns' names, and the number of rows before the data."""
    if not any(map(filled, grid)):
        raise InputError(f"{origin}: there is no table in its first {ROWS_EXAMINED} rows. Move the table to the top.")
    if reading.columns:
        return _given_header(grid, reading, origin)
    number = row_naming(grid, reading.wanted)
    if number is None:
        most = max(map(filled, grid))
        number = next(number for number, row in enumerate(grid) if filled(row) >= max(most - 1, min(most, 2)))
        if sum(is_number(cell.strip()) for cell in grid[number]) > max(filled(grid[number]) / 2, 1):
            raise InputError(
                f"{origin}: its first row holds numbers, not names. If it has no header, name its columns in "
                "data.columns; otherwise check data.label."
            )
    if any(map(filled, grid[:number])):
        logger.info("%s: the header is row %d, and the text above it is skipped.", origin, number + 1)
    return list(grid[number]), number + 1


def _given_header(grid: Grid, reading: Reading, origin: str) -> tuple[list[str], int]:
    needed = {name_key(name) for name in reading.columns} - {reading.optional}
    for number, row in enumerate(grid):
        if needed <= set(map(name_key, row)):  # this file has the header after all
            return list(row), number + 1
    width = usual_width(grid)[0]
    for names in (list(reading.columns), [name for name in reading.columns if name_key(name) in needed]):
        if len(names) == width:
            return names, 0
    raise InputError(
        f"{origin}: its rows have {width} cells, but data.columns names {len(reading.columns)}. Name every column."
    )
