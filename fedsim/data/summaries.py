"""Statistics of the training rows, made only by adding up what each client says of its own.

A real site can compute its share of each with no other site's rows. `agreeing.py` is that side of the same code.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.rows import Indices
from fedsim.data.table import Table

Kinds = dict[str, tuple[str, Any]]
"""By key, a column's header and its kind, which is None where it has no values."""


class Pool:
    """Where the clients' summaries meet. In a simulation every row is at hand, so what goes in is already the total."""

    is_partial = False
    """Whether other sites hold rows that this process never sees."""

    def sum(self, topic: str, shares: NDArray[Any]) -> float:
        """`shares` has a number for each client here, in the clients' order."""
        return float(shares.sum())

    def categories(self, topic: str, counts: Mapping[str, int], is_stated: bool = True) -> Mapping[str, int]:
        """How many rows have each value. `is_stated` says that the scenario, and no guess, made them categories."""
        return counts

    def classes(self, codes: Indices, classes: list[Any], fold: Callable[[str], str]) -> tuple[Indices, list[Any]]:
        """Everybody's classes, and these rows' places among them."""
        return codes, classes

    def kinds(self, table: Table, found: Kinds, rows: int) -> Kinds:
        return found

    def same(self, topic: str, value: str, fix: str) -> None:
        """Refuse a site that has another value than the rest."""

    def nowhere(self, topic: str, names: Iterable[str], is_here: Callable[[str], bool]) -> list[str]:
        """Those of the scenario's names that no site has."""
        return [name for name in names if not is_here(name)]

    def largest(self, topic: str, value: int) -> int:
        return value

    def is_open(self, topic: str) -> bool:
        """Whether the total that was just given is only this site's share."""
        return False

    def settle(self) -> None:
        """Go on only once every total so far is everybody's."""


@dataclass(frozen=True)
class Holdings:
    """The training rows of a table, and the client that holds each."""

    rows: Indices
    owners: Indices
    pool: Pool

    def total(self, topic: str, values: NDArray[Any]) -> float:
        """The sum of the clients' own sums of one value for each training row."""
        return self.pool.sum(topic, np.bincount(self.owners, weights=values))

    def count(self, topic: str, here: int | np.integer[Any]) -> int:
        """Whole numbers add up alike in any order, so the clients here need no shares of their own."""
        return round(self.pool.sum(topic, np.array([here])))

    def mean_and_spread(self, name: str, column: NDArray[np.float64]) -> tuple[float, float]:
        """Of a column's training cells that are present. The second sum is about the mean, so that nothing cancels."""
        values = column[self.rows]
        is_missing = np.isnan(values)
        count = max(self.count(f"{name}: values", len(values) - is_missing.sum()), 1)
        values[is_missing] = 0
        mean = self.total(f"{name}: sum", values) / count
        if self.pool.is_open(f"{name}: sum"):
            return mean, 1.0
        values[is_missing] = mean
        values -= mean
        return mean, usable_spread(self.total(f"{name}: squares", np.square(values, out=values)) / count, mean)

    def counts(self, codes: Indices, categories: int) -> Indices:
        """How many of the training rows here have each code."""
        own = codes[self.rows]
        return np.bincount(own[own >= 0], minlength=categories)


def usable_spread(variance: float, mean: float) -> float:
    """The standard deviation, or 0 for a constant, whose rounding errors must not be magnified."""
    return float(variance**0.5) if variance**0.5 > 1e-12 * abs(mean) else 0.0
