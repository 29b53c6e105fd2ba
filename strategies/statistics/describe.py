"""Table 1: a description of the cohort, overall, by outcome and by site."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedsim import Exhibit, Floor, Parts, Round, SettingError, Steps
from fedsim.clients.statistics import suppression
from fedsim.clients.statistics.base import CODES, Floats
from fedsim.clients.statistics.describing import (
    ENOUGH,
    GROUPS_FOR_QUARTILES,
    OWN,
    QUARTILES,
    RARE,
    STATUS,
    TOTALS,
    outcomes_of,
    values_of,
    variables_of,
)
from fedsim.strategies.statistics.base import Analysis, Asking, Totals, is_nearly_constant, runs_of
from fedsim.strategies.statistics.bins import Bins, count_between, shared_bins
from fedsim.strategies.statistics.table_one import MOMENTS, Summary, TableOne
from fedsim.toolkit.options import Depending

TABLE, HISTOGRAMS = "table1.csv", "histograms.csv"
_BINS, _BARS = 1000, 16
_MOST_CATEGORIES = 500
_MOST_SITES = 200
"""With more clients, the table has no column for each."""


class Describe(Analysis):
    """Table 1: each column's counts, missing values, mean and quartiles, overall, by outcome and by site.

    A value that the disclosure floor withholds is left empty.
    """

    client = "describing"
    has_global_model = False
    outputs = TABLE, HISTOGRAMS

    def __init__(self) -> None:
        self.result: dict[str, Any] = {}

    def defaults(self) -> dict[str, Any]:
        def task(stated: Mapping[str, Any]) -> str | None:
            return None if stated.get("data.label") or stated.get("data.time") else "none"

        return super().defaults() | {"data.task": Depending(task), "model": "none"}

    def setup(self, round: Round) -> None:
        super().setup(round)
        if self._preparation.task not in ("none", "classification", "regression", "survival") or (
            self._preparation.targets and self._preparation.task != "survival"
        ):
            raise SettingError("data.label", "Table 1 takes one outcome. Name one column, or none.")
        for feature in self._features:
            if len(feature.categories) > _MOST_CATEGORIES:
                problem = f"{len(feature.categories):,} different values, and Table 1 lists up to {_MOST_CATEGORIES}"
                raise SettingError("data.drop", f"column {feature.name!r} has {problem}. List it here.")
        self._variables, self._outcomes = variables_of(self._preparation), outcomes_of(self._preparation)
        self._numbers = [index for index, variable in enumerate(self._variables) if variable.is_number]
        self._groups = range(1 + len(self._outcomes))

    def analyse(self, round: Round) -> Steps:
        assert round.rows is not None
        floor, names = round.floor, [values_of(index, group) for index in self._numbers for group in self._groups]
        bins = yield from shared_bins(self, names, _BINS, floor.min_count)
        scaling = {str(index): _centre_and_scale(bins[values_of(index, 0)]) for index in self._numbers}
        totals = yield from self.total(TOTALS, {"scaling": scaling}, self._shapes_of_totals())
        summaries = [self._pooled(index, totals, bins, scaling, floor) for index in range(len(self._variables))]
        # The label's own counts are the outcomes' sizes.
        sizes = [round.rows.sum(), *summaries[-1].counts[0, : len(self._outcomes)]]
        sites = list(round.clients) if 1 < len(round.clients) <= _MOST_SITES else []
        if sites:
            by_site = yield from self._by_site(summaries, scaling, round.rows)
            summaries = list(map(Summary.followed_by, summaries, by_site))
            sizes += round.rows.tolist()
        histograms = yield from self._histograms(summaries, bins, int(round.rows.sum()), floor)
        self.result = {"sizes": np.array(sizes, np.float64), "sites": sites, "histograms": histograms}
        self.result |= {"summaries": [list(own) for own in summaries], "min_count": floor.min_count}
        round.record(rows=round.rows.sum(), columns=len(self._variables))
        return None

    def report(self, round: Round) -> Sequence[Exhibit]:
        return self._table_one().exhibits() if self.result else ()

    def export(self, round: Round, folder: Path) -> None:
        table_one = self._table_one()
        table_one.table().write_csv(folder / TABLE)
        table_one.histogram_table().write_csv(folder / HISTOGRAMS)

    def _table_one(self) -> TableOne:
        stored: dict[str, Any] = self.result | {"summaries": [Summary(*own) for own in self.result["summaries"]]}
        return TableOne(self._variables, self._outcomes, **stored)

    def _shapes_of_totals(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for index, variable in enumerate(self._variables):
            own = dict.fromkeys(("counts", "hidden counts"), (len(variable.cells),))
            if variable.is_number:
                own |= {"moments": (3,), "hidden moments": (), "codes": (len(CODES),)}  # type: ignore[dict-item]
            shapes |= {f"{index}/{name}": (len(self._groups), *shape) for name, shape in own.items()}
        return shapes

    def _pooled(self, index: int, totals: Totals, bins: dict[str, Bins], scaling: Parts, floor: Floor) -> Summary:
        """Summarise one variable over all the rows and over each outcome."""
        counts = totals[f"{index}/counts"].round()
        is_hidden = suppression.with_totals(counts, floor, totals[f"{index}/hidden counts"] > 0)
        moments, is_withheld = np.full((len(counts), len(MOMENTS)), np.nan), np.zeros((len(counts), 1), bool)
        if self._variables[index].is_number:
            (rows, total, squares), (centre, scale) = totals[f"{index}/moments"].T, scaling[str(index)]
            is_telling = floor.are_rare(rows) | (totals[f"{index}/hidden moments"] > 0)
            is_telling |= is_nearly_constant(totals[f"{index}/codes"].T, rows, floor)
            is_withheld[0], is_withheld[1:, 0] = (
                is_telling[0],
                suppression.in_line(is_telling[1:] | is_telling[0], np.where(is_telling, 0, rows)[1:]),
            )
            for group in np.flatnonzero(~is_withheld[:, 0] & (rows > 0)).tolist():
                mean, own = total[group] / rows[group], bins[values_of(index, group)]
                variance = (
                    max(squares[group] - mean * total[group], 0) / (rows[group] - 1) if rows[group] > 1 else np.nan
                )
                moments[group, :2] = centre + scale * mean, scale * math.sqrt(variance)
                if floor.min_count == 1 or own.counts.sum() >= GROUPS_FOR_QUARTILES * floor.min_count:
                    moments[group, 2:] = own.quantiles(QUARTILES, floor.min_count)
        return Summary(np.where(is_hidden, np.nan, counts), moments, is_withheld)

    def _by_site(self, pooled: list[Summary], scaling: Parts, rows: np.ndarray) -> Asking[list[Summary]]:
        """The server knows the totals, so it asks for no cell from which subtraction would give a site's rare one."""
        widths = {str(index): len(variable.cells) for index, variable in enumerate(self._variables)}
        statuses = yield from self.total(STATUS, {}, {name: (len(rows), own + 1) for name, own in widths.items()})
        shown = {}
        for name, summary in zip(widths, pooled, strict=True):
            is_hidden = (statuses[name] == RARE) | np.append(np.isnan(summary.counts[0]), summary.is_withheld[0])
            sizes = (statuses[name] == ENOUGH) * rows[:, None].astype(np.float64)
            cells = suppression.in_table(is_hidden[:, :-1], sizes[:, :-1])
            shown[name] = ~np.column_stack([cells, suppression.in_line(is_hidden[:, -1], sizes[:, -1])])
        instruction = {"scaling": scaling, "shown": {name: torch.from_numpy(own) for name, own in shown.items()}}
        shapes = {name: (len(rows), own + 1 + len(MOMENTS)) for name, own in widths.items()}
        answers, summaries = (yield from self.total(OWN, instruction, shapes)), []
        for name, width in widths.items():
            counts, (mean, spread, has_quartiles, *quartiles) = answers[name][:, :width], answers[name][:, width:].T
            centre, scale = scaling.get(name, (0, 1))
            moments = scale * np.column_stack([mean, np.where(spread < 0, np.nan, spread), *quartiles])
            moments[:, [0, 2, 3, 4]] += centre
            moments[has_quartiles == 0, 2:] = moments[~shown[name][:, -1] | (statuses[name][:, -1] != ENOUGH)] = np.nan
            summaries.append(
                Summary(np.where(shown[name][:, :-1], counts.round(), np.nan), moments, ~shown[name][:, -1:])
            )
        return summaries

    def _histograms(
        self, summaries: list[Summary], bins: dict[str, Bins], rows: int, floor: Floor
    ) -> Asking[dict[str, list[Any]]]:
        """By a variable's index, its edges and its counts. The outer bars take in the tails."""
        shown = [index for index in self._numbers if not np.isnan(summaries[index].moments[0, 2])]
        ticks = {index: _ticks(bins[values_of(index, 0)], floor) for index in shown}
        edges = {values_of(index, 0): (-math.inf, *own[1:-1], math.inf) for index, own in ticks.items()}
        totals, histograms = (yield from count_between(self, edges)), {}
        for index, own in ticks.items():
            counts = totals[values_of(index, 0)].sum(axis=1)[:-1]
            ends = _ends_of_bars(counts, floor.min_count)
            merged = np.diff(counts.cumsum()[ends], prepend=0).astype(np.int64)
            histograms[str(index)] = [own[np.append(0, ends + 1)], floor.told_counts(merged, rows)]
        return histograms


def _centre_and_scale(bins: Bins) -> list[float]:
    """Choose a centre and a scale at which sums of squares neither cancel nor overflow. A power of two is exact."""
    if not len(bins.counts):
        return [0.0, 1.0]
    middle = float(bins.cuts[len(bins.cuts) // 2]) if len(bins.cuts) else float(bins.quantiles([0.5], 1)[0])
    reach = min(max(middle - bins.lows[0], bins.highs[-1] - middle), 1e150)
    return [middle, 16.0 ** math.ceil(math.log(reach, 16)) if reach else 1.0]


def _ends_of_bars(counts: Floats, least: int) -> np.ndarray:
    """Adjacent bars merge until they hold enough rows. One that does so alone keeps its width."""
    ends = {len(counts) - 1, *(range(len(counts)) if least == 1 else ())}
    runs = runs_of(counts, least)
    for before, end in pairwise([-1, *runs]):
        is_alone = not counts[before + 1 : end].any()
        ends |= {end - 1, end} if is_alone else {end}
    return np.array(sorted(ends - {-1}))


def _ticks(bins: Bins, floor: Floor) -> Floats:
    """Round edges for about `_BARS` bars, over all but the outer hundredths of the rows."""
    low, high = bins.quantiles([0.01, 0.99], floor.min_count)
    least = (high - low) / _BARS or abs(high) / _BARS or 1.0
    if (bins.lows == bins.highs).any() and not (bins.lows[bins.lows == bins.highs] % 1).any():
        least = max(least, 1.0)  # whole numbers would leave narrower bars empty
    exponent = math.floor(math.log10(least))
    step = next(size for size in (1, 2, 5, 10) if size * 10.0**exponent >= least)
    first, last = (math.floor(value / (step * 10.0**exponent)) for value in (low, high))
    return np.unique([float(f"{each * step}e{exponent}") for each in range(first, last + 2)])
