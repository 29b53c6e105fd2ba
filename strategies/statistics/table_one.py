"""Table 1 as a file of numbers, and as a paper prints it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim import Chart, Exhibit, Histogram, Note, Table
from fedsim.clients.statistics.base import Floats
from fedsim.clients.statistics.describing import MISSING, PRESENT, UNNAMED, Variable
from fedsim.strategies.statistics.base import in_digits, quoted

MOMENTS = "mean", "sd", "q1", "median", "q3"
_WITHHELD = "withheld"
_HISTOGRAMS_DRAWN = 12
_SITES_PRINTED = 20
_ROWS_AT_ONCE = 50
"""A table of a report shows no more."""
_LARGE_DIFFERENCE = 0.5


class Summary(NamedTuple):
    """One variable, with a row for each column of Table 1. NaN is withheld or undefined."""

    counts: Floats
    moments: Floats
    is_withheld: NDArray[np.bool_]
    """Whether the floor withholds the moments."""

    def followed_by(self, other: "Summary") -> "Summary":
        return Summary._make(np.vstack(pair) for pair in zip(self, other, strict=True))


class _Row(NamedTuple):
    variable: str
    level: str
    statistic: str
    cells: list[Any]
    differences: tuple[float, float] = np.nan, np.nan
    """Between the outcomes, and between the sites."""


@dataclass(frozen=True)
class TableOne:
    """Its columns are all the rows, each outcome, and each site."""

    variables: list[Variable]
    outcomes: list[str]
    sites: list[str]
    sizes: Floats
    summaries: list[Summary]
    histograms: dict[str, list[Any]]
    min_count: int

    def table(self) -> Table:
        rows = [_Row("", "", "rows", _as_counts(self.sizes))]
        for variable, (counts, moments, _) in zip(self.variables, self.summaries, strict=True):
            for cell, own in self._cells(variable, counts):
                rows.append(_Row(variable.name, *_labels(cell), _as_counts(own), self._share_differences(own)))
                if cell not in (PRESENT, MISSING):
                    rows.append(_Row(variable.name, _labels(cell)[0], "percent", list(100 * self._shares(own))))
            for name, values in zip(MOMENTS, moments.T, strict=True) if variable.is_number else ():
                differences = self._differences(moments[:, 0], moments[:, 1] ** 2) if name == "mean" else (np.nan,) * 2
                cells = [_as_date(value) if variable.kind == "date" and name != "sd" else value for value in values]
                rows.append(_Row(variable.name, "", name, cells, differences))
        columns = {name: [getattr(row, name) for row in rows] for name in ("variable", "level", "statistic")}
        columns |= {name: [row.cells[index] for row in rows] for index, name in enumerate(self._headers)}
        for index, (name, groups) in enumerate({"smd_outcome": self.outcomes, "smd_sites": self.sites}.items()):
            columns |= {name: [row.differences[index] for row in rows]} if groups else {}
        return Table("", columns)

    def histogram_table(self) -> Table:
        bars = [
            (self.variables[int(index)].name, *_ends(self.variables[int(index)], edges[bar : bar + 2]), int(count))
            for index, (edges, counts) in self.histograms.items()
            for bar, count in enumerate(counts)
        ]
        return Table(
            "", {name: [bar[at] for bar in bars] for at, name in enumerate(("variable", "low", "high", "rows"))}
        )

    def exhibits(self) -> list[Exhibit]:
        rows, found = list(self._printed()), list[Exhibit]()
        summary = f"Table 1 describes {self.sizes[0]:,.0f} rows" + f" at {len(self.sites):,} sites" * bool(self.sites)
        differing = list(dict.fromkeys(row.variable for row in rows if row.differences[1] > _LARGE_DIFFERENCE))
        sentences = [f"{summary}."]
        if differing:
            sentences.append(f"Sites are over {_LARGE_DIFFERENCE} standard deviations apart in {quoted(differing)}.")
        if any(np.isnan(own.counts).any() or own.is_withheld.any() for own in self.summaries):
            sentences.append(
                f"A cell is withheld if it rests on under {self.min_count} rows (privacy.min_count), or would give "
                "such a cell away by subtraction."
            )
        found.append(Note(" ".join(sentences), conclusion=True))
        first_site = 1 + len(self.outcomes)
        found += self._tables("Table 1", rows, list(range(first_site)), 0 if self.outcomes else None)
        if self.sites:
            shown = range(first_site, first_site + min(len(self.sites), _SITES_PRINTED))
            found += self._tables("Table 1 by site", rows, list(shown), 1)
        gaps = 100 * np.array([self._shares(own.counts[:, -1]) for own in self.summaries])
        if (has_gaps := np.flatnonzero((gaps > 0).any(axis=1))).size:
            names = [self.variables[index].name for index in has_gaps]
            by_site = dict(zip(self.sites, gaps[has_gaps, first_site:].T, strict=True)) or {
                "overall": gaps[has_gaps, 0]
            }
            caption = "The percentage of rows with a missing value. A white cell is withheld."
            found.append(Chart("Missing values", {"the column": names} | by_site, caption, "heatmap"))
        drawn = [(self.variables[int(index)], own) for index, own in self.histograms.items()]
        for variable, (edges, counts) in drawn[:_HISTOGRAMS_DRAWN]:
            edges = 1970 + edges / 365.2425 if variable.kind == "date" else edges
            found.append(Histogram(variable.name, edges, counts, "All sites. The outer bars take in the tails."))
        return found

    @property
    def _headers(self) -> list[str]:
        outcomes = [f"{self.variables[-1].name}={outcome}" for outcome in self.outcomes]
        return ["overall", *outcomes, *(f"site {site}" for site in self.sites)]

    def _cells(self, variable: Variable, counts: Floats) -> Iterator[tuple[str, Floats]]:
        for cell, own in zip(variable.cells, counts.T, strict=True):
            if cell != UNNAMED or own[0] != 0:
                yield cell, own

    def _shares(self, counts: Floats) -> Floats:
        return counts / np.where(self.sizes > 0, self.sizes, np.nan)

    def _share_differences(self, counts: Floats) -> tuple[float, float]:
        shares = self._shares(counts)
        return self._differences(shares, shares * (1 - shares))

    def _differences(self, means: Floats, variances: Floats) -> tuple[float, float]:
        """The largest standardised difference between two outcomes, and between two sites."""

        def largest(groups: slice) -> float:
            mean, variance = means[groups], variances[groups]
            with np.errstate(divide="ignore", invalid="ignore"):
                pairs = np.abs(mean[:, None] - mean) / np.sqrt((variance[:, None] + variance) / 2)
            pairs = pairs[np.triu_indices(len(mean), 1)]
            return float(np.fmax.reduce(pairs[np.isfinite(pairs)], initial=np.nan))

        return largest(slice(1, 1 + len(self.outcomes))), largest(slice(1 + len(self.outcomes), None))

    def _printed(self) -> Iterator[_Row]:
        yield _Row("", "", "Rows", [_WITHHELD if np.isnan(size) else f"{size:,.0f}" for size in self.sizes])
        for variable, (counts, moments, is_withheld) in zip(self.variables, self.summaries, strict=True):
            name, written = variable.name, _as_date if variable.kind == "date" else in_digits
            if variable.is_number:
                blanks = [_WITHHELD if is_so else "" for is_so in is_withheld[:, 0]]
                means = [
                    blank if np.isnan(mean) else f"{written(mean)} ({in_digits(sd)})"
                    for blank, (mean, sd, *_) in zip(blanks, moments, strict=True)
                ]
                yield _Row(name, "", f"{name}, mean (SD)", means, self._differences(moments[:, 0], moments[:, 1] ** 2))
                medians = [
                    blank if np.isnan(median) else f"{written(median)} [{written(low)}, {written(high)}]"
                    for blank, (*_, low, median, high) in zip(blanks, moments, strict=True)
                ]
                yield _Row(name, "", f"{name}, median [Q1, Q3]", medians)
            for cell, own in self._cells(variable, counts):
                if cell != PRESENT and (cell != MISSING or own[0] != 0):
                    texts = [
                        _WITHHELD if np.isnan(count) else f"{count:,.0f} ({np.nan_to_num(share):.1%})"
                        for count, share in zip(own, self._shares(own), strict=True)
                    ]
                    yield _Row(name, "", f"{name}: {cell}", texts, self._share_differences(own))

    def _tables(self, title: str, rows: list[_Row], columns: list[int], difference: int | None) -> Iterator[Table]:
        caption = "Percentages are of all the column's rows. table1.csv has every number."
        caption += " SMD is the largest standardised difference between two columns." * (difference is not None)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            own = rows[start : start + _ROWS_AT_ONCE]
            cells = {"": [row.statistic for row in own]} | {
                self._headers[at]: [row.cells[at] for row in own] for at in columns
            }
            if difference is not None:
                cells["SMD"] = ["" if np.isnan(size := row.differences[difference]) else f"{size:.2f}" for row in own]
            yield Table(f"{title}, continued" if start else title, cells, caption)


def _labels(cell: str) -> tuple[str, str]:
    """The level and the statistic of a row of counts."""
    return ("", "count") if cell == PRESENT else ("", "missing") if cell == MISSING else (cell, "count")


def _as_counts(values: Floats) -> list[int | None]:
    return [None if np.isnan(value) else int(value) for value in values]


def _as_date(day: float) -> str | None:
    """A column of times of day lies within the first day."""
    if np.isnan(day):
        return None
    date, time = str(np.datetime64(round(day * 24 * 60), "m")).split("T")
    return time if 0 <= day < 1 else date


def _ends(variable: Variable, edges: Floats) -> list[Any]:
    return list(map(_as_date, edges)) if variable.kind == "date" else list(edges)
