"""The disclosure floor: how many rows must be behind anything that a site sends beside its model updates."""

import logging
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

logger = logging.getLogger("fedsim")

DEFAULT_MIN_COUNT = 5
MAX_SITES = 200
"""The most sites that a deployment can have. A larger simulation does not imitate a deployment."""
_SAMPLE = 500
_DOMINANCE = 100
"""A value stands out if its squared distance from the median is this many times that of all the others together."""


@dataclass(frozen=True)
class Floor:
    """The disclosure floor: the fewest rows that must be behind a number before a site may send it.

    A client finds it in `data.floor`, and asks it before sending a number about a group of rows, such as those of one
    label. In a simulation `min_count` is 1, so it admits everything.

    Attributes:
        min_count: The fewest rows.
        site: The real site whose output says what was withheld.
        withheld: What has been withheld so far.

    Examples:
        >>> import fedsim
        >>> floor = fedsim.Floor(5)
        >>> floor.admits(12, "the mean of class a"), floor.admits(3, "the mean of class b")
        (True, False)
    """

    min_count: int = 1
    site: str = ""
    withheld: list[str] = field(default_factory=list)

    def admits(self, rows: int, what: str) -> bool:
        """Whether a number about this many rows may leave. If not, the site's output says that `what` is withheld."""
        if is_too_few := 0 < rows < self.min_count:
            self.withhold(what)
        return not is_too_few

    def withhold(self, what: str) -> None:
        """Say once that something stays at the site. `what` should quote no value from the rows."""
        if what not in self.withheld:
            self.withheld.append(what)
            if self.site:
                logger.warning("Site %s withholds %s: it rests on under %d rows.", self.site, what, self.min_count)

    def are_rare(self, counts: NDArray[Any]) -> NDArray[np.bool_]:
        """For each count, whether it is above 0 and below the floor."""
        return np.asarray((counts > 0) & (counts < self.min_count))

    def told_counts(self, counts: NDArray[np.int64], rows: int) -> NDArray[np.int64]:
        """Counts of groups among a known number of `rows`, with 0 for each rare group.

        If subtracting them from `rows` would leave a few over, the largest group's count takes those in as well.
        """
        told = np.where(counts >= self.min_count, counts, 0)
        if told.any() and (left_over := rows - told.sum()) < self.min_count:
            told[told.argmax()] += left_over
        return told

    def standing_out(self, values: NDArray[np.float64]) -> NDArray[np.int64]:
        """The indices of the few values that a sum and a sum of squares would give away.

        They are the exceptions in a column that is otherwise constant, such as two ones among zeros, or values so
        extreme that the rest hardly count.
        """
        most = min(self.min_count - 1, len(values) // 2)
        if not most:
            return np.empty(0, np.int64)
        if len(values) > 4 * _SAMPLE > 16 * most:
            # A sample with its ends cut off mostly varies enough to show that none does, which saves sorting them all.
            middle = np.sort(values[:: len(values) // _SAMPLE])[most:-most]
            if np.square(np.ptp(values)) < _DOMINANCE * middle.var() * len(middle):
                return np.empty(0, np.int64)
        squares = np.square(values - np.partition(values, half := (len(values) - 1) // 2)[half])
        order = np.argpartition(squares, -most)
        farthest, rest = order[-most:][np.argsort(squares[order[-most:]])], squares[order[:-most]].sum()
        for nearer, index in enumerate(farthest.tolist()):
            others = len(values) - most + nearer  # among very few, some lie far from the rest by chance
            if squares[index] > _DOMINANCE * rest and (not rest or others >= self.min_count):
                return farthest[nearer:]
            rest += squares[index]
        return np.empty(0, np.int64)

    def merged_bins(self, histogram: NDArray[np.float64]) -> NDArray[np.float64]:
        """Adjacent bins merge until each holds enough rows, which are then spread evenly over it.

        A merged bin's edges follow from the mean and the variance of its rows, so no edge is one row's position.
        """
        filled, merged = np.flatnonzero(histogram), np.zeros_like(histogram)
        start, held, left = 0, 0.0, histogram.sum()
        for end, rows in enumerate(histogram[filled].tolist(), start=1):
            held, left = held + rows, left - rows
            if held >= self.min_count and not 0 < left < self.min_count:
                bins, shares = filled[start:end], histogram[filled[start:end]] / held
                mean = bins @ shares
                reach = np.sqrt(3 * np.square(bins - mean) @ shares)  # half the width that has this variance
                first, last = max(round(mean - reach), 0), min(round(mean + reach), len(merged) - 1)
                merged[first : last + 1] += held / (last + 1 - first)
                start, held = end, 0.0
        return merged


def separable_groups(groups: list[NDArray[np.bool_]], sets: list[tuple[NDArray[Any], int]]) -> list[int]:
    """The indices of those groups, taken in turn, whose sums may be told beside the total and beside each other.

    A group is a mask over some cells. A set, such as the rows of one label, is its number of rows in each cell, and
    the fewest of them that a sum may rest on. If adding and subtracting sums could single out k rows, one of those
    would have a leverage of 1/k or more in a regression on the groups. So it is enough to keep every leverage low.
    """
    sets = [(sizes, fewest) for sizes, fewest in sets if sizes.any() and fewest > 1]
    bases, told = [np.full((1, len(sizes)), sizes.sum() ** -0.5) for sizes, _ in sets], []
    for index, group in enumerate(groups):
        wider = []
        for basis, (sizes, fewest) in zip(bases, sets, strict=True):
            rest = group - (basis @ (sizes * group)) @ basis
            length = np.sqrt(sizes @ np.square(rest))
            wider.append(np.vstack([basis, rest / length]) if length > 1e-6 else basis)
            if np.square(wider[-1][:, sizes > 0]).sum(axis=0).max() * (fewest - 1) > 1 - 1e-9:
                break
        else:
            bases = wider
            told.append(index)
    return told
