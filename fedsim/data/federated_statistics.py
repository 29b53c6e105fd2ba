"""Fitting one preparation to rows that lie at several sites.

A site runs the ordinary loading code several times. Each pass stops where it needs totals that it lacks, and yields
the site's shares of them. The server only adds shares up, and knows nothing of what they are for.
"""

import json
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from fedsim.common.errors import InputError, brief
from fedsim.common.floor import Floor
from fedsim.data.indices import Indices
from fedsim.data.labels import renumber
from fedsim.data.spelling import name_key
from fedsim.data.summaries import UNNAMED_CLASS, Disagreement, Kinds, Pool
from fedsim.data.table import ABSENT, Table

logger = logging.getLogger("fedsim")

_UNSEEN_CLASS = "\N{HORIZONTAL ELLIPSIS}"


class Summaries(BaseModel):
    """One site's shares, or everybody's totals, by topic."""

    model_config = ConfigDict(extra="forbid")

    sums: dict[str, FiniteFloat] = {}
    counts: dict[str, dict[str, Annotated[int, Field(ge=0, lt=2**53)]]] = {}

    def plus(self, shares: Sequence["Summaries"]) -> "Summaries":
        """Add the totals of further topics. With the shares in the clients' order, they round as a simulation's do."""
        sums = {
            topic: float(np.array([share.sums.get(topic, 0.0) for share in shares]).sum())
            for topic in dict.fromkeys(topic for share in shares for topic in share.sums)
        }
        counts: dict[str, Counter[str]] = {}
        for share in shares:
            for topic, own in share.counts.items():
                counts.setdefault(topic, Counter()).update(own)
        return Summaries(sums=sums | self.sums, counts=counts | self.counts)

    def vector(self, layout: "Summaries") -> list[float]:
        """A number for each of the layout's, and zero for those that are not here."""
        counts = (self.counts.get(topic, {}).get(value, 0) for topic, own in layout.counts.items() for value in own)
        return [*(self.sums.get(topic, 0.0) for topic in layout.sums), *counts]

    def filled(self, numbers: Iterable[float]) -> "Summaries":
        """The same topics and values with other numbers, in the order of `vector`."""
        given = iter(numbers)
        sums = {topic: float(next(given)) for topic in self.sums}
        counts = {topic: {value: round(next(given)) for value in own} for topic, own in self.counts.items()}
        return Summaries(sums=sums, counts=counts)


class Unsettled(Exception):
    """A pass has gone as far as it can without the other sites."""


class Unlisted(InputError):
    """A site stops, because it may not send or read something unless the scenario lists it."""

    def __init__(self, origin: str, key: str, problem: str) -> None:
        super().__init__(f"{origin}: {problem} Only the coordinator can change the scenario.")
        self.key = key


class FederatedStatistics(Pool):
    """The pool of one site in one pass over its rows."""

    is_partial = True

    def __init__(self, origin: str, totals: Summaries, floor: Floor | None, is_alone: bool = False) -> None:
        """Without a `floor` it only repeats a stored preprocessing from its totals, and no share may be sent."""
        super().__init__(floor)
        self.shares = Summaries()
        self._origin = origin
        self._totals = totals
        self.is_alone = is_alone

    def require(self, key: str, problem: str) -> None:
        if self.floor:
            raise Unlisted(self._origin, key, problem)

    def sum(self, topic: str, shares: NDArray[Any]) -> float:
        if topic in self._totals.sums:
            return self._totals.sums[topic]
        return self.shares.sums.setdefault(topic, float(shares.sum()))

    def categories(self, topic: str, counts: Mapping[str, int]) -> Mapping[str, int]:
        return self._count(topic, dict(counts))

    def classes(
        self, table: Table, key: str, codes: Indices, classes: list[Any], fold: Callable[[str], str]
    ) -> tuple[Indices, list[Any]]:
        """A site sends no count here: less that of its training rows, it would give that of its test rows."""
        sizes = np.bincount(codes[codes != ABSENT], minlength=len(classes)).tolist()
        admits = (self.floor or Floor()).admits
        named = [label for label, size in zip(classes, sizes, strict=True) if admits(size, "the name of a rare label")]
        counts = self._count("labels", dict.fromkeys(map(json.dumps, named), 1))
        self.settle()
        spellings = [json.loads(text) for text in _commonest_first(counts)]
        shown = {fold(str(label)): label for label in reversed(spellings)}
        if unnamed := {fold(str(label)): label for label in classes if fold(str(label)) not in shown}:
            if self.is_outside and not self.is_alone:
                raise Disagreement(
                    f"{self._origin}: its label {table.header(key)!r} has {brief(list(unnamed.values()))}, and the "
                    f"other sites know only {brief(list(shown.values()))}. Recode them in the site's mapping, "
                    "where null leaves a row out, or have the scenario list every label in data.classes."
                    + table.advise_on_codes(key, list(map(str, shown.values())))
                )
            if not self.is_alone:
                raise Unlisted(self._origin, "data.classes", UNNAMED_CLASS)
            shown |= unnamed
        if self.is_alone and len(shown) == 1:
            shown[_UNSEEN_CLASS] = _UNSEEN_CLASS
        return renumber(codes, classes, shown, fold)

    def kinds(self, table: Table, found: Kinds, rows: int, told: Collection[str]) -> Kinds:
        headers = self._count("columns", {header: 1 for header, _ in found.values()})
        sites = self._count("sites", {"all": 1})["all"]
        shown = {name_key(header): header for header in reversed(_commonest_first(headers))}
        if not self.is_open("columns"):  # before the votes, since no total is there for an outside site's own column
            self._require_usual_columns(table, found, headers, sites)
        votes = {
            key: self._count(f"column {key!r}: kind", {kind: rows} if key in told else {})
            for key, (_, kind) in found.items()
        }
        self.settle()
        if self.is_alone:
            return found
        return {key: (shown[key], _chosen_kind(shown[key], votes[key])) for key in found}

    def _require_usual_columns(self, table: Table, found: Kinds, headers: Mapping[str, int], sites: int) -> None:
        holders = Counter[str]()
        for header, count in headers.items():
            holders[name_key(header)] += count
        usual = [header for header in _commonest_first(headers) if 2 * holders[name_key(header)] >= sites]
        for header in usual:
            table.key(header, f"{holders[name_key(header)]} of the {sites} sites have", usual)
        for key, (header, _) in found.items():
            if 2 * holders[key] < sites:
                raise InputError(
                    f"{self._origin}: only {holders[key]} of the {sites} sites have its column {header!r}. Remove "
                    "it, or leave it out of `columns` in limits.yaml."
                )

    def same(self, topic: str, value: str, fix: str) -> None:
        votes = self._count(topic, {value: 1})
        self.settle()
        if 2 * votes.get(value, 0) <= sum(votes.values()):
            other = next(vote for vote in _commonest_first(votes) if vote != value)
            raise InputError(f"{self._origin}: its {topic} is {value}, but that of other sites is {other}. {fix}")

    def nowhere(self, topic: str, names: Iterable[str], is_here: Callable[[str], bool]) -> list[str]:
        if not (own := {name: int(is_here(name)) for name in names}):
            return []
        votes = self._count(topic, own)
        self.settle()
        return [name for name in own if not votes.get(name) and not self.is_alone]

    def missing_labels(self, names: Iterable[str], rows_of: Callable[[str], int]) -> list[str]:
        """None is known to be missing, because a site says nothing of a rare label."""
        topic = "labels that data.labels names"
        for name in self.nowhere(topic, names, lambda name: rows_of(name) >= self._min_count):
            if not rows_of(name):
                logger.warning("data.labels names %r, which is rare or at no site. Check its spelling.", name)
        return []

    def count_rows(self, topic: str, rows: int) -> int:
        return round(self.sum(topic, np.array([rows if rows >= self._min_count else 0])))

    def largest(self, topic: str, values: Indices) -> int:
        """A site gives the largest number that enough of its rows reach."""
        reached = np.sort(values)[-self._min_count] if len(values) >= self._min_count else 1
        return max(map(int, self._count(topic, {str(reached): 1})))

    def is_open(self, topic: str) -> bool:
        return (topic in self.shares.sums or topic in self.shares.counts) and not self.is_alone

    def settle(self) -> None:
        if (self.shares.sums or self.shares.counts) and not self.is_alone:
            raise Unsettled

    @property
    def _min_count(self) -> int:
        return self.floor.min_count if self.floor else 1

    def _count(self, topic: str, own: dict[str, int]) -> Mapping[str, int]:
        if topic in self._totals.counts:
            return self._totals.counts[topic]
        return self.shares.counts.setdefault(topic, own)


def _commonest_first(counts: Mapping[str, int]) -> list[str]:
    return sorted(counts, key=lambda value: (-counts[value], value))


def _chosen_kind(header: str, votes: Mapping[str, int]) -> str | None:
    if len(votes) < 2:
        return next(iter(votes), None)
    # Text before categories, because the values of a text column stay at the sites.
    kind = next((kind for kind in ("date", "text") if kind in votes), _commonest_first(votes)[0])
    logger.warning("The sites read column %s as %s. All now read it as %s.", brief(header), " or ".join(votes), kind)
    return kind
