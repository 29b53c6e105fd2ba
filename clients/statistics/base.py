"""What the clients of all the statistics share: answering a step with sums, and the floor on them."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim import Client, ClientData, Floor, InputError, Parts, Reply

Floats = NDArray[np.float64]
Sums = dict[str, Any]
"""Arrays or numbers, by name."""
Summing = Callable[[Parts, ClientData], Sums]

STEP, SUMS, EDGES, CONSENT, IN_LIMBS = "step", "sums", "edges", "consent", "in limbs"
LIMBS = 2.0**16, 2.0**-24, 2.0**-64
CODES = 0.0, 1.0, 2.0
"""The numbers that tables use for yes and no. The mean of such a column is a count."""


class Objection(Enum):
    """Why a site does not send its sums in the clear."""

    FEW_ROWS = "the model has more terms than a third of its rows"
    RARE_CELL = "they would count a group of fewer rows than privacy.min_count"
    STANDS_OUT = "they would give away a few values that stand out"


class SummingClient(Client):
    """Answers each step of a `PooledStatistic` with the function that `steps` has under its name."""

    min_count = 1
    """The scenario's floor. The strategy sets it, like `sends_in_the_clear`, from the site's own scenario."""
    sends_in_the_clear = False

    def steps(self) -> Mapping[str, Summing]:
        return {EDGES: self.count_between_edges}

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        floor = self.floor_of_sums(data)
        objection = self.objection(instruction, data, floor) if floor.min_count > 1 else None
        if instruction[STEP] == CONSENT:
            is_here = np.arange(data.population) == data.place
            sums = {"objections": np.outer(is_here, [objection is each for each in Objection])}
        elif objection:
            raise InputError(f"this site does not send its sums without secure aggregation, because {objection.value}")
        else:
            sums = self.steps()[instruction[STEP]](instruction, data)
        sums = {name: _in_limbs(values) for name, values in sums.items()} if IN_LIMBS in instruction else sums
        tensors = {name: torch.from_numpy(np.asarray(values, np.float64)) for name, values in sums.items()}
        return Reply({SUMS: tensors}, data.train_rows)

    def objection(self, instruction: Parts, data: ClientData, floor: Floor) -> Objection | None:
        """Say why this site will not send a step's sums unmasked, for a client that cannot coarsen them."""
        return None

    def own_floor(self, data: ClientData) -> Floor:
        """Return the floor for numbers that are known to come from this site, even under secure aggregation."""
        return data.floor if data.floor.min_count >= self.min_count else Floor(self.min_count)

    def floor_of_sums(self, data: ClientData) -> Floor:
        """Return the floor for numbers that are summed over sites. There is none under secure aggregation."""
        return self.own_floor(data) if self.sends_in_the_clear else Floor()

    def columns_to_bin(self, data: ClientData) -> Mapping[str, Floats]:
        """By name, the values for which the strategy may want `shared_bins`."""
        return {}

    def count_between_edges(self, instruction: Parts, data: ClientData) -> Sums:
        """For each edge, the rows that lie on it and those that lie between it and the next."""
        columns, floor, counts = self.columns_to_bin(data), self.floor_of_sums(data), {}
        for name, edges in instruction[EDGES].items():
            values = in_groups(columns[name], floor, f"the histogram of column {name!r}")
            ends = np.column_stack([values.searchsorted(edges.numpy(), side) for side in ("left", "right")])
            counts[name] = np.diff(ends.ravel(), append=ends[-1, 1]).reshape(-1, 2)
        return counts


def _in_limbs(values: Any) -> Floats:
    """Parts that add up to the values, each a short multiple of one of `LIMBS`. Their sums over sites do not round."""
    rest, limbs = np.asarray(values, np.float64), []
    for unit in LIMBS:
        limbs.append(np.rint(rest / unit) * unit)
        rest = rest - limbs[-1]
    return np.array(limbs)


def count_codes(values: Floats, floor: Floor) -> Floats:
    """How often each column has each of `CODES`. Without masking, the site checks its columns itself."""
    return np.array([(values == code).sum(axis=0) for code in CODES], np.float64) * (floor.min_count == 1)


def quantiles(value_at: Callable[[Floats], Floats], rows: int, shares: Sequence[float], window: int) -> Floats:
    """Quantiles as in numpy, from the values by rank. Each averages `window` adjacent ranks, to hide single rows."""
    first = (np.array(shares) * (rows - 1) - (window - 1) / 2).clip(0, max(rows - window, 0))
    ranks = first[:, None] + np.arange(min(window, rows))
    below, above = value_at(np.floor(ranks)), value_at(np.ceil(ranks))
    return np.asarray((below + (above - below) * (ranks % 1)).mean(axis=1))


def in_groups(values: Floats, floor: Floor, what: str) -> Floats:
    """The sorted values, without missing ones, each replaced by the mean of at least `min_count` neighbours.

    Whatever is then counted from them, and however often, no cell holds fewer rows. Too few values give none.
    """
    values = np.sort(values[~np.isnan(values)]).astype(np.float64, copy=False)
    if floor.min_count == 1 or not floor.admits(len(values), what):
        return values if floor.min_count == 1 else values[:0]
    grouped, start = values.copy(), 0
    while start < len(values):
        end = int(values.searchsorted(values[start + floor.min_count - 1], "right"))  # equal values stay together
        end = len(values) if len(values) - end < floor.min_count else end
        if values[start] != values[end - 1]:
            grouped[start:end] = values[start:end].mean()
        start = end
    return grouped
