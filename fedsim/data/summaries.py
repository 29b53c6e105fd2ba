"""Statistics of the training rows, made only by adding up what each client says of its own.

A real site can compute its share of each with no other site's rows. `federated_statistics.py` is that half.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim.common.errors import InputError
from fedsim.common.floor import Floor
from fedsim.data import mapping_advice
from fedsim.data.indices import Indices
from fedsim.data.notation import Notation, Signs
from fedsim.data.quantities import other_unit
from fedsim.data.table import Table

Kinds = dict[str, tuple[str, Any]]
"""By key, a column's header and its kind, which is None where it has no values."""
Blocks = Callable[[], Iterable[tuple[slice, NDArray[Any]]]]
"""Each call reads some arrays' rows anew, a span at a time."""
UNNAMED_CLASS = (
    "a label is too rare at every site to be named (privacy.min_count). List every label in data.classes, "
    "or merge the rare one with another in data.labels. If the labels are amounts, set data.task to regression."
)


class Disagreement(InputError):
    """A site writes a column in other units or codes than the rest. The text quotes the site's own summaries."""


class Pool:
    """Where the clients' summaries meet. In a simulation every row is at hand, so what goes in is already the total."""

    is_partial = False
    """Whether other sites hold rows that this process never sees."""
    is_alone = False
    """Whether one site's shares stand in for the totals, as in a trial with no server."""
    is_outside = False
    """Whether the totals are finished ones, which the rows here are not in."""
    site_count = 0
    """How many sites the totals are over, where only one of them is here."""

    def __init__(self, floor: Floor | None = None) -> None:
        self.floor = floor
        """What each client's summaries must pass, if they are a site's or simulate one's."""
        self.needs: list[tuple[str, str]] = []
        """What real sites would ask of the scenario: a key, and the problem with it."""
        self.columns: list[str] = []
        """The input columns that have values, withheld or not."""

    def require(self, key: str, problem: str) -> None:
        """A real site stops here. A simulation goes on as if the scenario had been corrected."""
        if self.floor and (key, problem) not in self.needs:
            self.needs.append((key, problem))

    def sum(self, topic: str, shares: NDArray[Any]) -> float:
        """`shares` has a number for each client here, in the clients' order."""
        return float(shares.sum())

    def categories(self, topic: str, counts: Mapping[str, int]) -> Mapping[str, int]:
        """How many rows have each value."""
        return counts

    def classes(
        self, table: Table, key: str, codes: Indices, classes: list[Any], fold: Callable[[str], str]
    ) -> tuple[Indices, list[Any]]:
        """Everybody's classes, and these rows' indices among them. `key` is the label's."""
        return codes, classes

    def kinds(self, table: Table, found: Kinds, rows: int, told: Collection[str]) -> Kinds:
        """A column has a kind only if some client has enough values to say so. Those here are `told`."""
        return {key: (header, kind if key in told else None) for key, (header, kind) in found.items()}

    def notations(self, table: Table, topic: str, own: Mapping[str, Signs]) -> dict[str, Signs]:
        """By key, what all sites' cells show of a column's notation. The table then reads its own by that."""
        least = self.floor.min_count if self.floor else 1
        told = {f"{key}: {sign}": 1 for key, signs in own.items() for sign, rows in signs.items() if rows >= least}
        shown: dict[str, dict[str, int]] = {key: {} for key in own}
        for text, sites in self.categories(f"notation of the {topic}", told).items():
            key, _, sign = text.rpartition(": ")
            shown.setdefault(key, {})[sign] = sites
        for key, signs in shown.items():
            units = {sign: sites for sign, sites in signs.items() if sign.startswith("units ")}
            for unit in [sign for sign in own.get(key, ()) if sign.startswith("units ")]:
                others = {sign: sites for sign, sites in units.items() if sign != unit}
                if others and units.get(unit, 0) <= max(others.values()):
                    ours, theirs = (sign.removeprefix("units ") for sign in (unit, max(others, key=others.__getitem__)))
                    problem = other_unit(table.header(key), ours, theirs, "at other sites its values")
                    advice = mapping_advice.for_units(table.header(key), ours, theirs)
                    problem += mapping_advice.worded([(table.sheets[0].mapping, advice)])
                    raise Disagreement(f"{table.origin}: column {table.header(key)!r} {problem}")
            table.adopt(key, Notation.from_signs(signs))
        return dict(shown)

    def same(self, topic: str, value: str, fix: str) -> None:
        """Refuse a site that has another value than the rest."""

    def nowhere(self, topic: str, names: Iterable[str], is_here: Callable[[str], bool]) -> list[str]:
        """Select the scenario's names that no site has."""
        return [name for name in names if not is_here(name)]

    def missing_labels(self, names: Iterable[str], rows_of: Callable[[str], int]) -> list[str]:
        """Select the scenario's labels that are known to be at no site."""
        return [name for name in names if not rows_of(name)]

    def count_rows(self, topic: str, rows: int) -> int:
        """How many rows of all sites have some property."""
        return rows

    def largest(self, topic: str, values: Indices) -> int:
        """`values` has a number for each row."""
        return int(values.max())

    def is_open(self, topic: str) -> bool:
        """Whether the total that was just given is only this site's share."""
        return False

    def settle(self) -> None:
        """Go on only once every total so far is everybody's."""


class Scaling(NamedTuple):
    mean: float
    spread: float
    rows: int
    """The number of values behind the mean and the standard deviation."""

    @property
    def reach(self) -> float:
        """No value in a sample of n lies more than the root of n standard deviations from its mean."""
        return math.sqrt(self.rows)


@dataclass(frozen=True)
class Holdings:
    """The training rows of a table, and the client that holds each. `withholding.py` adds the disclosure floor."""

    rows: Indices
    owners: Indices
    pool: Pool

    def count(self, topic: str, here: int | np.integer[Any]) -> int:
        """Whole numbers add up alike in any order, so the clients here need no shares of their own."""
        return round(self.pool.sum(topic, np.array([here])))

    def any_has(self, topic: str, is_so: NDArray[np.bool_]) -> bool:
        """Whether some client has rows of which this is true. `is_so` covers the whole table."""
        return self.count(topic, self.count_clients_with(is_so)) > 0

    def count_clients_with(self, is_so: NDArray[np.bool_], what: str = "") -> int:
        """Count the clients with such rows, or at most 1 with no floor. `what` names what a small site withholds."""
        return int(is_so.any() and is_so[self.rows].any())

    def scaling(self, name: str, column: NDArray[np.float64]) -> Scaling:
        """Compute a column's training mean and standard deviation. Squares are about the mean, so nothing cancels."""
        values = column[self.rows]
        here, factors = self._summable(name, values)
        is_missing, count = np.isnan(values), self.count(f"{name}: values", here)

        def mean_of(topic: str) -> float:
            values[is_missing] = 0
            return self.pool.sum(topic, np.bincount(self.owners, weights=values) * factors) / max(count, 1)

        mean = mean_of(f"{name}: sum")
        if self.pool.is_open(f"{name}: sum"):
            return Scaling(mean, 1.0, count)
        values -= mean
        np.square(values, out=values)
        return Scaling(mean, usable_spread(mean_of(f"{name}: squares"), mean), count)

    def counts(self, name: str, codes: Indices, categories: int) -> Indices:
        """How many of the training rows here have each code."""
        own = codes[self.rows]
        return np.bincount(own[own >= 0], minlength=categories)

    def withheld_cells(self, column: NDArray[np.float64], scaling: Scaling) -> Indices:
        """The table's rows whose value in a numeric column is to be treated as missing."""
        return np.empty(0, np.int64)

    def scaled_targets(self, scaled: NDArray[Any], scaling: Scaling) -> NDArray[Any]:
        """A regression's standardised targets, as training is to use them."""
        return scaled

    def characters(self, texts: list[str], window: int) -> Counter[str]:
        """How often each occurs in the training rows' texts."""
        own = Counter[str]()
        for text in texts:
            own.update(text)
        return own

    def summable_channels(self, blocks: Blocks) -> Blocks:
        """The training rows of arrays, with channels on the second axis, as they may be summed."""
        return blocks

    def _summable(self, name: str, values: NDArray[np.float64]) -> tuple[int, NDArray[np.float64] | float]:
        """How many values the sums stand for, and a factor on each client's. It may blank some of `values`."""
        return len(values) - int(np.isnan(values).sum()), 1.0


def usable_spread(variance: float, mean: float) -> float:
    """The standard deviation, or 0 for a constant, whose rounding errors must not be magnified."""
    return float(variance**0.5) if variance**0.5 > 1e-12 * abs(mean) else 0.0
