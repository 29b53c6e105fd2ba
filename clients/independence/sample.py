"""A site's rows for one test: which of them count, and whether the site can take part."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from fedsim.randomness import stream

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

FEWEST_ROWS = 20
MOST_CATEGORIES = 50


def site_key(seed: int, site: str) -> int:
    """All of a site's draws follow from it. It is the same in every round, so that M and ML split the rows once."""
    return int(stream(seed, "independence", site, 1).integers(2**63))


class Standing(IntEnum):
    """A site's part in one test. `CONSTANT + j` blames the j-th of the columns of x and y."""

    SILENT = 0
    USED = 1
    TOO_SMALL = 2
    TOO_SMALL_TO_SPLIT = 3
    THIN_STRATA = 4
    CONSTANT_ONCE_SPLIT = 5
    CONSTANT = 6


def reason(standing: int, columns: Sequence[str]) -> str:
    if standing >= Standing.CONSTANT:
        return f"{columns[standing - Standing.CONSTANT]} is constant"
    return {
        Standing.SILENT: "it was not asked, or its reply did not count",
        Standing.TOO_SMALL: f"it has under {FEWEST_ROWS} complete rows",
        Standing.TOO_SMALL_TO_SPLIT: f"it has under {FEWEST_ROWS} rows to select on, or under {FEWEST_ROWS} to test",
        Standing.THIN_STRATA: f"it has under {FEWEST_ROWS} rows in strata where both x and y vary",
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
    """How many rows lack a value."""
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


def prepare(x: Variable, y: Variable, given: Floats, selection: float, key: int) -> Prepared:
    """`selection` is the share of the rows to set aside for choosing weights.

    Whether a site is used never depends on how its x and y are paired, so leaving it out cannot bias the test.
    """
    sample = complete_rows(x, y, given)
    missing, parts = len(given) - len(sample), [sample]
    if len(sample) < FEWEST_ROWS:
        return Prepared(Standing.TOO_SMALL, missing)
    if (is_constant := np.hstack([(side.values == side.values[0]).all(axis=0) for side in (sample.x, sample.y)])).any():
        return Prepared(Standing.CONSTANT + int(is_constant.argmax()), missing)
    if selection:
        shuffled, count = stream(key, "split").permutation(len(sample)), round(selection * len(sample))
        parts = [sample.take(shuffled[count:]), sample.take(shuffled[:count])]
    if min(map(len, parts)) < FEWEST_ROWS:
        return Prepared(Standing.TOO_SMALL_TO_SPLIT, missing)
    parts = [part.informative() for part in parts]
    if min(map(len, parts)) < FEWEST_ROWS:
        return Prepared(Standing.THIN_STRATA if given.size else Standing.CONSTANT_ONCE_SPLIT, missing)
    return Prepared(Standing.USED, missing, *parts)


def order_of_appearance(column: Floats) -> Indices:
    """Categories numbered as they first occur, so that no result depends on what they are called."""
    _, first, codes = np.unique(column, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[codes]


def indicators(column: Floats) -> Floats:
    """A column of zeros and ones for each of the commonest categories. The rarer ones count as one."""
    codes = order_of_appearance(column)
    commonest = np.argsort(-np.bincount(codes), kind="stable")[:MOST_CATEGORIES]
    return np.asarray(codes[:, None] == commonest, np.float64)


def mid_ranks(column: Floats, strata: Indices) -> Floats:
    """rank / n within each stratum. Equal values share the mean of their ranks."""
    codes = np.unique(column, return_inverse=True)[1]
    _, places, counts = np.unique(strata * len(column) + codes, return_inverse=True, return_counts=True)
    sizes = np.bincount(strata)
    ranks = (counts.cumsum() - (counts - 1) / 2)[places] - (sizes.cumsum() - sizes)[strata]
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
