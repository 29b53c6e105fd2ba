"""A site's rows for one test: which of them count, and whether the site can take part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from fedsim import Floor
from fedsim.toolkit.randomness import stream

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

FEWEST_ROWS = 20
FEWEST_FOR_A_TREND = 2
"""A trend adds up over sites however small they are."""
MOST_CATEGORIES = 50
FEW_VALUES = 12
"""Sums over a column of numbers with no more values than this can be solved for each value's own sum."""
_NO_FLOOR = Floor()


def site_key(seed: int, site: str) -> int:
    """The key that seeds a site's shuffles."""
    return int(stream(seed, "independence", site, 1).integers(2**63))


class Standing(IntEnum):
    """A site's part in one test. `CONSTANT + j` blames the j-th of the columns of x and y."""

    WITHHELD = -1
    SILENT = 0
    USED = 1
    TOO_SMALL = 2
    TOO_SMALL_TO_SPLIT = 3
    THIN_STRATA = 4
    CONSTANT_ONCE_SPLIT = 5
    CONSTANT = 6


def reason(standing: int, columns: Sequence[str], fewest: int) -> str:
    if standing >= Standing.CONSTANT:
        return f"{columns[standing - Standing.CONSTANT]} is constant"
    return {
        Standing.WITHHELD: "too few of its rows can be tested under privacy.min_count",
        Standing.SILENT: "it was not asked, or its reply did not count",
        Standing.TOO_SMALL: f"it has under {fewest} complete rows",
        Standing.TOO_SMALL_TO_SPLIT: f"it has under {fewest} rows to select on, or under {fewest} to test",
        Standing.THIN_STRATA: f"it has under {fewest} rows in strata where both x and y vary",
        Standing.CONSTANT_ONCE_SPLIT: "x or y is constant in the rows to select on, or in those to test",
    }[Standing(standing)]


@dataclass(frozen=True)
class Variable:
    """x or y, with a row for each case and NaN for a missing value."""

    values: Floats
    categories: Sequence[int]
    """For each column, how many categories its values number, or 0 if they are quantities."""

    def take(self, rows: Indices) -> "Variable":
        return Variable(self.values[rows], self.categories)


@dataclass(frozen=True)
class Sample:
    """Complete rows."""

    x: Variable
    y: Variable
    strata: Indices
    """Each row's combination of the given columns, numbered from 0 with none left out."""

    def __len__(self) -> int:
        return len(self.strata)

    def take(self, rows: Indices) -> "Sample":
        return Sample(self.x.take(rows), self.y.take(rows), np.unique(self.strata[rows], return_inverse=True)[1])

    def columns(self) -> Iterator[tuple[Floats, int]]:
        """Those of x and then of y, each with its number of categories."""
        for side in (self.x, self.y):
            yield from zip(side.values.T, side.categories, strict=True)

    def informative(self) -> "Sample":
        return self if len(rows := self.informative_rows()) == len(self) else self.take(rows)

    def informative_rows(self) -> Indices:
        """All but the strata in which x or y has one value, such as those of one row: no shuffle changes them."""
        first = np.unique(self.strata, return_index=True)[1][self.strata]
        in_x, in_y = (
            np.bincount(self.strata, (side.values != side.values[first]).any(axis=1)) > 0 for side in (self.x, self.y)
        )
        return np.flatnonzero((in_x & in_y)[self.strata])


@dataclass(frozen=True)
class Prepared:
    standing: int
    missing: int
    """How many rows lack a value, rounded up to a multiple of the disclosure floor."""
    tested: Sample | None = None
    """None unless the site is used."""
    selecting: Sample | None = None


def is_complete(x: Variable, y: Variable, given: Floats) -> NDArray[np.bool_]:
    return np.asarray(~np.isnan(np.hstack([x.values, y.values, given])).any(axis=1))


def complete_rows(x: Variable, y: Variable, given: Floats) -> Sample:
    rows = np.flatnonzero(is_complete(x, y, given))
    strata = np.zeros(len(rows), np.int64)
    for column in given[rows].T:
        strata = np.unique(strata * len(rows) + order_of_appearance(column), return_inverse=True)[1]
    return Sample(x.take(rows), y.take(rows), strata)


def prepare(
    x: Variable,
    y: Variable,
    given: Floats,
    selection: float,
    site: str,
    floor: Floor = _NO_FLOOR,
    few_values: int = FEW_VALUES,
    fewest: int = FEWEST_ROWS,
) -> Prepared:
    """`selection` is the share of the rows to set aside for choosing weights.

    Which rows and sites are used never depends on how x and y are paired, so leaving them out cannot bias the test.
    Nor does it depend on the seed: the draws follow the site's name alone.
    """
    key = site_key(0, site)
    rng = stream(key, "rows left out")
    sample = _rounded_down(complete_rows(x, y, given), len(given), floor, rng)
    missing, parts, has_floor = len(given) - len(sample), [sample], floor.min_count > 1
    if len(sample) < fewest:
        return Prepared(Standing.WITHHELD if has_floor else Standing.TOO_SMALL, missing)
    # A column with a few exceptions passes for constant, as it does in the site's summary of it.
    usual = (column[~_are_exceptions(column, categories, floor, few_values)] for column, categories in sample.columns())
    if any(is_constant := [len(column) > 0 and (column == column[0]).all() for column in usual]):
        return Prepared(Standing.CONSTANT + is_constant.index(True), missing)
    if selection:
        shuffled, count = stream(key, "split").permutation(len(sample)), round(selection * len(sample))
        parts = [sample.take(shuffled[count:]), sample.take(shuffled[:count])]
    if min(map(len, parts)) < fewest:
        return Prepared(Standing.TOO_SMALL_TO_SPLIT, missing)
    parts = [_disclosable(part, floor, few_values, rng) if has_floor else part.informative() for part in parts]
    if has_floor and min(map(len, parts)) < max(fewest, floor.min_count):
        floor.withhold("a test for which too few rows remain")
        return Prepared(Standing.WITHHELD, missing)
    if min(map(len, parts)) < fewest:
        return Prepared(Standing.THIN_STRATA if given.size else Standing.CONSTANT_ONCE_SPLIT, missing)
    return Prepared(Standing.USED, missing, *parts)


def _disclosable(sample: Sample, floor: Floor, few_values: int, rng: np.random.Generator) -> Sample:
    """The informative rows that a real site may sum. Leaving out some rows can make others rare, so it repeats."""
    kept, before = sample, len(sample) + 1
    while 0 < len(kept) < before:
        before, kept = len(kept), kept.informative()
        is_rare = floor.are_rare(np.bincount(kept.strata))[kept.strata]
        is_rare &= is_rare.sum() < floor.min_count  # small strata hide each other, as matched pairs do
        for column, categories in kept.columns():
            is_rare |= _are_exceptions(column, categories, floor, few_values)
        if is_rare.any():
            floor.withhold("from its tests a rare value or stratum")
        kept = kept.take(np.flatnonzero(~is_rare))
        if len(kept) == before:
            kept = _rounded_down(kept, len(sample), floor, rng)
    return kept


def _are_exceptions(column: Floats, categories: int, floor: Floor, few_values: int) -> NDArray[np.bool_]:
    """The rows that the sums could single out by this column, and so show their values in the other."""
    is_exception = np.zeros(len(column), bool)
    if floor.min_count > 1:
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        if categories or len(counts) <= few_values:
            return floor.are_rare(counts)[codes]
        is_exception[floor.standing_out(column)] = True
    return is_exception


def _rounded_down(sample: Sample, rows: int, floor: Floor, rng: np.random.Generator) -> Sample:
    """Leaves out random rows until those missing from `rows` number a multiple of the floor.

    The sums show how many rows they are over. So this hides a few missing rows, also between two tests.
    """
    count = len(sample) - (len(sample) - rows) % floor.min_count
    count = count if count >= floor.min_count else 0
    if count == len(sample):
        return sample
    floor.withhold("the remainder in its count of rows that a test leaves out")
    return sample.take(np.sort(rng.permutation(len(sample))[:count]))


def order_of_appearance(column: Floats) -> Indices:
    """Categories numbered as they first occur, so that no result depends on what they are called."""
    _, first, codes = np.unique(column, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[codes]


def indicators(column: Floats) -> Floats:
    """A column of zeros and ones for each of the most common categories. The rarer ones count as one."""
    codes = np.unique(column, return_inverse=True)[1]
    commonest = np.argsort(-np.bincount(codes), kind="stable")[:MOST_CATEGORIES]
    return np.asarray(codes[:, None] == commonest, np.float64)


def mid_ranks(column: Floats, strata: Indices) -> Floats:
    """rank / n within each stratum. Equal values share the mean of their ranks."""
    codes = np.unique(column, return_inverse=True)[1]
    _, indices, counts = np.unique(strata * len(column) + codes, return_inverse=True, return_counts=True)
    sizes = np.bincount(strata)
    ranks = (counts.cumsum() - (counts - 1) / 2)[indices] - (sizes.cumsum() - sizes)[strata]
    return np.asarray(ranks / sizes[strata])


def centre(values: Floats, strata: Indices) -> Floats:
    """Subtract each stratum's mean from its rows, in place."""
    sizes = np.bincount(strata)
    if len(sizes) == 1:
        values -= values.mean(axis=0)
        return values
    for column in values.T:
        column -= (np.bincount(strata, column) / sizes)[strata]
    return values
