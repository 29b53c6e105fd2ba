"""Bins that all the sites share, found from counts alone.

The server asks for counts on a decimal grid, and then on a finer one inside each cell that holds many rows. The grid
depends on nothing but those totals, so the bins are the same however the rows are partitioned.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_FLOOR, Decimal
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from fedsim.clients.statistics.base import EDGES, Floats, quantiles
from fedsim.strategies.statistics.base import Asking, PooledStatistic, Totals

_EXPONENTS = range(-20, 21)
_MANY_CELLS = 300
"""Up to so many are each cut in a hundred, and more in ten, which bounds the size of a reply."""


@dataclass(frozen=True)
class Bins:
    """A value is in bin `searchsorted(cuts, value, side="right")`. A column with too few values has no bins."""

    cuts: Floats
    """The roundest number between each bin and the next, so that no cut is a row's own value."""
    counts: Floats
    lows: Floats
    """Each bin's values lie from its low to its high. These may be single rows' values, and are not to publish."""
    highs: Floats
    cell_ends: Floats
    """The finest cells that were counted: the rows up to the end of each, and its middle."""
    cell_middles: Floats

    def quantiles(self, shares: Sequence[float], window: int) -> Floats:
        """The pooled quantiles. They are exact if each cell is one value and `window` is 1."""

        def value_at(ranks: Floats) -> Floats:
            return self.cell_middles[self.cell_ends.searchsorted(ranks, "right")]

        return quantiles(value_at, int(self.counts.sum()), shares, window)


class _Cell(NamedTuple):
    """One value if `low` equals `high`, and else all that lie strictly between them."""

    low: float
    high: float
    rows: int
    span: tuple[int, int] | None = None
    """Where it can be cut further, (m, e): it runs from m x 10^e to (m + 1) x 10^e."""


_Grid = dict[float, tuple[int, int] | None]
"""Each edge, with the span of the cell that it begins."""


def shared_bins(
    strategy: PooledStatistic, columns: Iterable[str], most: int, min_count: int
) -> Asking[dict[str, Bins]]:
    """For each of the client's `columns_to_bin`, up to `most` bins with about equal rows, and `min_count` or more."""
    settled: dict[str, list[_Cell]] = {name: [] for name in columns}
    grids, rows = {name: [_FIRST_GRID] for name in settled}, dict[str, int]()
    while grids:
        edges = {name: [edge for grid in own for edge in grid] for name, own in grids.items()}
        totals = yield from count_between(strategy, edges)
        for name, counts in totals.items():
            cells = _cells(grids.pop(name), counts.round().astype(np.int64))
            rows.setdefault(name, sum(cell.rows for cell in cells))
            enough = max(rows[name] / most, 2 * min_count if min_count > 1 else 1)
            full = [cell.span for cell in cells if cell.span and cell.rows >= enough]
            settled[name] += [cell for cell in cells if not cell.span or cell.rows < enough]
            if full:
                grids[name] = [_finer(*span, digits=2 if len(full) <= _MANY_CELLS else 1) for span in full]
    return {name: _merged(sorted(cells), most, min_count) for name, cells in settled.items()}


def count_between(strategy: PooledStatistic, edges: Mapping[str, Sequence[float]]) -> Asking[Totals]:
    """For each edge of each column, the rows that lie on it and those that lie between it and the next."""
    if not edges:
        return {}
    instruction = {EDGES: {name: torch.tensor(own, dtype=torch.float64) for name, own in edges.items()}}
    return (yield from strategy.total(EDGES, instruction, {name: (len(own), 2) for name, own in edges.items()}))


def _number(mantissa: int, exponent: int) -> float:
    """Rounded once, so that it equals the same decimal in a file."""
    return float(mantissa * 10**exponent) if exponent >= 0 else mantissa / 10**-exponent


def _first_grid() -> _Grid:
    spans = [(mantissa, exponent) for exponent in _EXPONENTS for mantissa in (*range(-10, -1), *range(1, 10))]
    grid: _Grid = {_number(*span): span for span in spans}
    ends = -math.inf, _number(-1, _EXPONENTS[0]), 0.0, _number(10, _EXPONENTS[-1]), math.inf
    return dict(sorted((grid | dict.fromkeys(ends)).items()))


_FIRST_GRID = _first_grid()


def _finer(mantissa: int, exponent: int, digits: int) -> _Grid:
    first, exponent = mantissa * 10**digits, exponent - digits
    return {_number(each, exponent): (each, exponent) for each in range(first, first + 10**digits + 1)}


def _cells(grids: list[_Grid], counts: np.ndarray) -> list[_Cell]:
    """The cells that hold rows. A grid's two ends belong to cells that are already counted."""
    cells, start = [], 0
    for grid in grids:
        edges, own = list(grid), counts[start : start + len(grid) - 1]
        start += len(grid)
        for index, is_between in np.argwhere(own).tolist():
            low, rows = edges[index], int(own[index, is_between])
            if is_between:
                cells.append(_Cell(low, edges[index + 1], rows, grid[low]))
            elif index:
                cells.append(_Cell(low, low, rows))
    return cells


def _merged(cells: list[_Cell], most: int, min_count: int) -> Bins:
    groups: list[list[_Cell]] = []
    left, start, held = sum(cell.rows for cell in cells), 0, 0
    for end, cell in enumerate(cells, start=1):
        held, left, spare = held + cell.rows, left - cell.rows, most - len(groups) - 1
        share = (held + left) / (spare + 1)
        # A value that fills a bin by itself, such as a column's zeros, is not mixed with the values before it.
        is_full = held >= share or len(cells) - end <= spare or cells[end].rows >= share
        if held >= min_count and (not left or (spare and is_full and left >= min_count)):
            groups.append(cells[start:end])
            start, held = end, 0
    cuts = [_roundest(below[-1], above[0]) for below, above in pairwise(groups)]
    counts = [sum(cell.rows for cell in group) for group in groups]
    lows, highs = [group[0].low for group in groups], [group[-1].high for group in groups]
    ends = np.cumsum([cell.rows for cell in cells])
    middles = [min(max(cell.low / 2 + cell.high / 2, -1e300), 1e300) for cell in cells]
    return Bins(*(np.array(values, np.float64) for values in (cuts, counts, lows, highs, ends, middles)))


def _roundest(below: _Cell, above: _Cell) -> float:
    """The number with the fewest digits that is over every value of one cell, and over none of the next."""
    least = math.nextafter(below.high, math.inf) if below.low == below.high else below.high
    most = max(above.low, least)
    if least <= 0 <= most:
        return 0.0
    exact = Decimal(repr(most))
    for exponent in range(exact.adjusted() + 1, exact.adjusted() - 17, -1):
        if (cut := float(exact.quantize(Decimal(1).scaleb(exponent), ROUND_FLOOR))) >= least:
            return cut
    return most
