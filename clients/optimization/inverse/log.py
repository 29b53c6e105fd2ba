"""The user's log: on each row, what was offered and what was chosen."""

import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from fedsim import Written
from fedsim.clients.optimization.inverse.learner import MAX_ITEMS
from fedsim.clients.optimization.inverse.sets import Action, Allocations, FeasibleSet, Groups, SpanningTrees, Subsets
from fedsim.toolkit.options import brief

OFFERED, CHOSEN, TAKE, WORTH = "offered", "chosen", "take", "worth"
_Read = TypeVar("_Read")


@dataclass(frozen=True)
class Entry:
    offer: FeasibleSet
    chosen: Action | None
    """None on a row that only asks for a recommendation."""
    worth: dict[str, float] | None
    """The true worth of the items on offer. The learner never sees it."""

    def regret(self, action: Action) -> float | None:
        """Against the truly best action, whatever was chosen."""
        if (worth := self.worth) is None:
            return None
        best = self.offer.best(sorted(worth, key=lambda item: -worth[item]))
        return sum(worth[item] * (best.get(item, 0) - action.get(item, 0)) for item in self.offer.items)


def entries(cells: Written) -> Iterator[Entry]:
    """Parse each row of a log. Raises InputError at the first row that cannot be read."""
    columns = {
        name: cells.values(name) if name in cells else [None] * len(cells) for name in (OFFERED, CHOSEN, TAKE, WORTH)
    }

    def read(index: int, column: str, interpret: Callable[..., _Read], *more: Any) -> _Read:
        try:
            return interpret(columns[column][index], *more)
        except ValueError as error:
            raise cells.fault(index, column, f"cannot be used: {error}.") from None

    for index in range(len(cells)):
        chosen = read(index, CHOSEN, _action)
        offer = read(index, OFFERED, _offer, chosen, read(index, TAKE, _sizes))
        if chosen is not None and chosen not in offer:
            strange = [item for item in chosen if item not in offer.items]
            cause = f"{brief(strange[0])} is not among its items" if strange else "its amounts or edges do not fit"
            raise cells.fault(index, CHOSEN, f"is not an action that this row offers: {cause}. Correct one of them.")
        yield Entry(offer, chosen, read(index, WORTH, _worth, offer))


def _name(value: Any) -> str:
    if isinstance(value, list | dict | None) or not str(value).strip():
        raise ValueError(f"{brief(value)} is not a name. Write an item as text or a number")
    return unicodedata.normalize(
        "NFC", str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    )


def _listed(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        raise ValueError('it is not valid JSON. Write it as ["a", "b"], or as a; b')
    return (
        cell
        if isinstance(cell, list)
        else list(filter(str.strip, re.split("[;|]", cell)))
        if isinstance(cell, str)
        else [cell]
    )


def _by_name(cell: dict[Any, Any]) -> dict[str, Any]:
    """Parquet gives every row the keys of all the others, with no value."""
    return {_name(item): value for item, value in cell.items() if value is not None}


def _count(value: Any) -> int:
    if isinstance(value, bool) or not re.fullmatch(r"\s*\d{1,15}(\.0*)?\s*", str(value)):
        raise ValueError(f"{brief(value)} is not an amount. Write a whole number from 0")
    return int(float(value))


def _sizes(cell: Any) -> list[int] | None:
    return None if cell is None else list(map(_count, _listed(cell)))


def _action(cell: Any) -> Action | None:
    if isinstance(cell, dict):
        return {item: count for item, value in _by_name(cell).items() if (count := _count(value))}
    return None if cell is None else dict(Counter(map(_name, _listed(cell))))


def _offer(cell: Any, chosen: Action | None, sizes: list[int] | None) -> FeasibleSet:
    """Parse an offer, whose form gives the kind of set. Amounts come from `take`, or else the choice, or are 1."""
    listed: Any = _by_name(cell) if isinstance(cell, dict) else [] if cell is None else _listed(cell)
    if not 0 < len(listed) <= MAX_ITEMS:
        raise ValueError(f"it has {len(listed):,} items. List from 1 to {MAX_ITEMS}")
    if isinstance(listed, list) and all(isinstance(group, list) for group in listed):
        groups = [list(map(_name, group)) for group in listed]
        if sizes and len(sizes) != len(groups):
            raise ValueError(f"it has {len(groups)} groups, and `take` {len(sizes)} numbers. Give one for each")
        return Groups(groups, sizes or [1 if chosen is None else len(chosen.keys() & group) for group in groups])
    if sizes and len(sizes) > 1:
        raise ValueError("it has no groups, and `take` has several numbers. Give one")
    total = sizes[0] if sizes else 1 if chosen is None else sum(chosen.values())
    if isinstance(listed, list):
        return Subsets(map(_name, listed), total)
    if all(isinstance(ends, list) and len(ends) == 2 for ends in listed.values()):
        return SpanningTrees({item: list(map(_name, ends)) for item, ends in listed.items()})
    return Allocations({item: _count(value) for item, value in listed.items()}, total)


def _worth(cell: Any, offer: FeasibleSet) -> dict[str, float] | None:
    if cell is None:
        return None
    given = _by_name(cell) if isinstance(cell, dict) else {}
    for item in offer.items:
        if not isinstance(given.get(item), int | float) or not abs(given[item]) <= sys.float_info.max**0.5:
            raise ValueError(f'it has no number for {brief(item)}. Write one for each item on offer, as {{"a": 0.5}}')
    worth = {item: float(given[item]) for item in offer.items}
    if len(set(worth.values())) < len(worth):
        raise ValueError("two items tie, so that honest choices could contradict each other. Make them differ")
    return worth
