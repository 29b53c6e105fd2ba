"""Each site's summaries of its rows, held to the disclosure floor.

A real site runs this on its own rows. A simulation runs it on each site's in turn, and so gives the same model.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.common.errors import SettingError
from fedsim.common.floor import Floor
from fedsim.data.indices import Indices
from fedsim.data.partitioners import group_rows
from fedsim.data.summaries import Blocks, Holdings, Scaling


@dataclass(frozen=True)
class SiteHoldings(Holdings):
    floor: Floor
    all_owners: Indices
    """The site of every row of the table, held out or not."""

    @cached_property
    def sites(self) -> list[Indices]:
        """For each site here, the indices of its rows in `rows`."""
        return list(group_rows(self.owners))

    @cached_property
    def site_rows(self) -> list[Indices]:
        """For each site here, its training rows in the table."""
        return [self.rows[site] for site in self.sites]

    def _sizes_with(self, is_so: NDArray[np.bool_]) -> Indices:
        """For each site here, how many of its training rows this is true of."""
        if is_so.all() or not is_so.any():
            return np.array([len(rows) if is_so[0] else 0 for rows in self.site_rows])
        return np.array([np.count_nonzero(is_so[rows]) for rows in self.site_rows])

    def count_clients_with(self, is_so: NDArray[np.bool_], what: str = "") -> int:
        sizes = self._sizes_with(is_so)
        if what and self.floor.are_rare(sizes).any():
            self.floor.withhold(what)
        return int(np.count_nonzero(sizes >= self.floor.min_count))

    def counts(self, name: str, codes: Indices, categories: int) -> Indices:
        total = np.zeros(categories, np.int64)
        for rows in self.site_rows:
            counts = np.bincount(codes[rows] + 1, minlength=categories + 1)[1:]
            if self.floor.are_rare(counts).any():
                self.floor.withhold(f"a rare value of {name}")
            total += self.floor.told_counts(counts, len(rows))
        return total

    def withheld_cells(self, column: NDArray[np.float64], scaling: Scaling) -> Indices:
        if self.floor.min_count == 1:
            return super().withheld_cells(column, scaling)
        is_present = ~np.isnan(column)
        sizes, is_withheld = self._sizes_with(is_present), np.zeros(len(column), bool)
        if small := [self.owners[self.sites[index][0]] for index in np.flatnonzero(sizes < self.floor.min_count)]:
            is_withheld = np.isin(self.all_owners, small)
        # Only a withheld value can lie beyond the reach, where it would make training diverge.
        low, high = (scaling.mean + side * scaling.reach * scaling.spread for side in (-1, 1))
        if scaling.spread and (is_far := (column < low) | (column > high)).any():
            is_withheld[self.rows] |= is_far[self.rows]
        return np.flatnonzero(is_withheld & is_present)

    def scaled_targets(self, scaled: NDArray[Any], scaling: Scaling) -> NDArray[Any]:
        if self.floor.min_count == 1 or self.pool.is_alone:
            return scaled
        self.pool.settle()
        if not scaling.spread:
            raise SettingError(
                "privacy.min_count",
                f"at no site do {self.floor.min_count} training rows show how the label varies, so it cannot be "
                "scaled. Lower privacy.min_count, or give the sites more rows.",
            )
        scaled[self.rows] = scaled[self.rows].clip(-scaling.reach, scaling.reach)
        return scaled

    def characters(self, texts: list[str], window: int) -> Counter[str]:
        """In this task a row is one window of a text."""
        total = Counter[str]()
        for site in self.sites:
            own, rows = [texts[index] for index in site.tolist()], Counter[str]()
            for text in own:
                for start in range(0, len(text), window):
                    rows.update(set(text[start : start + window]))
            counts = super().characters(own, window).items()
            total.update({each: count for each, count in counts if self.floor.admits(rows[each], "a rare character")})
        return total

    def summable_channels(self, blocks: Blocks) -> Blocks:
        """Only a real site has a floor for arrays. A channel in which few rows differ is summed as a constant."""
        if not self.floor.admits(len(self.rows), "the sums of its channels"):
            return lambda: ()
        _, first = next(iter(blocks()))
        usual = np.quantile(first, 0.5, axis=0, method="lower")
        differing = np.zeros(len(usual), np.int64)
        for _, block in blocks():
            differing += (block != usual).any(axis=2).sum(axis=0)
            if differing.min() >= self.floor.min_count:  # the other rows, which may be on disk, change nothing
                break
        is_exception = self.floor.are_rare(differing)
        if not is_exception.any():
            return blocks
        self.floor.withhold("the exceptions in a channel that is otherwise constant")
        return lambda: ((span, np.where(is_exception[:, None], usual, block)) for span, block in blocks())

    def _summable(self, name: str, values: NDArray[np.float64]) -> tuple[int, NDArray[np.float64]]:
        count, factors = 0, np.ones(self.owners.max() + 1)
        for site in self.sites:
            own, present = values[site], site
            if (is_missing := np.isnan(own)).any():
                own, present = own[~is_missing], site[~is_missing]
            if len(exceptions := self.floor.standing_out(own)):
                self.floor.withhold(f"a value that stands out in {name}")
                values[present[exceptions]] = np.nan
            kept = len(present) - len(exceptions)
            if not self.floor.admits(kept, f"the summary of {name}"):
                values[present] = np.nan
            elif kept and len(site) - kept < self.floor.min_count:
                # The site's number of rows is known, so a true count would show how few are left out.
                count, factors[self.owners[site[0]]] = count + len(site), len(site) / kept
            else:
                count += kept
        return count, factors
