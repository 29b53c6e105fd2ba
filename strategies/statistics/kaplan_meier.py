"""Kaplan and Meier's survival curves, with the log-rank test."""

import math
from collections.abc import Mapping, Sequence
from decimal import ROUND_CEILING, Context
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedsim import Client, Exhibit, InputError, Note, Round, SettingError, Steps, SurvivalCurves, Table
from fedsim.clients.statistics.base import Floats
from fedsim.clients.statistics.event_counts import TIME, EventCountsClient, times_of
from fedsim.strategies.statistics import life_table
from fedsim.strategies.statistics.base import Analysis, Asking, column_named, in_digits, quoted
from fedsim.strategies.statistics.bins import count_between, shared_bins
from fedsim.strategies.statistics.life_table import Counts
from fedsim.toolkit.options import Depending, Name

SURVIVAL = "survival.csv"
_MOST_TIMES = 20_000
_MOST_GROUPS = 50
_EVERYONE = "all"


class KaplanMeier(Analysis):
    """Survival curves (Kaplan and Meier 1958) with 95% bands, and the log-rank test between groups.

    The sites count events and censorings on one shared grid of times, which is itself found from their counts.
    """

    client = "event-counts"
    has_global_model = False
    outputs = (SURVIVAL,)

    def __init__(
        self,
        by: Annotated[Name | None, Field(description="A column whose categories each get a curve.")] = None,
        times: Annotated[
            list[Annotated[float, Field(ge=0, allow_inf_nan=False)]],
            Field(
                max_length=_MOST_TIMES,
                description="The grid of times. Default: as fine as the disclosure floor allows.",
            ),
        ] = [],  # noqa: B006
    ) -> None:
        self.by, self.times = by, sorted(set(times))
        self.curves: dict[str, dict[str, Floats]] = {}
        self.medians: dict[str, list[Any]] = {}
        self.notes: list[str] = []

    def defaults(self) -> dict[str, Any]:
        def only_needed(stated: Mapping[str, Any]) -> list[str] | None:
            return [column] if (column := self.by or stated.get("data.time")) else None

        categorical = {"data.categorical": [self.by]} if self.by else {}
        return super().defaults() | {"data.keep": Depending(only_needed), "model": "none"} | categorical

    def setup(self, round: Round) -> None:
        super().setup(round)
        self._by, self._groups, self._time = None, [_EVERYONE], self.require_time()
        if self.by:
            self._by = column_named(self._features, self.by, "strategy.by")
            if (feature := self._features[self._by]).kind != "categorical":
                raise SettingError("strategy.by", f"{self.by!r} holds numbers. List it under data.categorical too.")
            if not 0 < len(feature.categories) <= _MOST_GROUPS:
                problem = f"{self.by!r} has {len(feature.categories):,} categories with privacy.min_count rows"
                raise SettingError("strategy.by", f"{problem}, and 1 to {_MOST_GROUPS} can be drawn. Group its values.")
            self._groups = feature.categories

    def equip(self, client: Client, round: Round) -> None:
        super().equip(client, round)
        assert isinstance(client, EventCountsClient)
        client.by = self._by

    def analyse(self, round: Round) -> Steps:
        yield from self.require_consent(round)
        least, grid = round.floor.min_count, np.array(self.times) if self.times else (yield from self._grid(round))
        names = [times_of(group, had_event) for group in range(len(self._groups)) for had_event in (True, False)]
        totals = yield from count_between(self, dict.fromkeys(names, (-math.inf, *grid, math.inf)))
        groups = {}
        for group, name in enumerate(self._groups):
            both = [totals[times_of(group, had_event)].ravel()[1:] for had_event in (True, False)]
            if rows := both[0].sum() + both[1].sum():
                events, censored = (own[: 2 * len(grid)].reshape(-1, 2) for own in both)
                groups[name] = Counts(events, censored, rows)

        shown = {name: own if least == 1 else life_table.in_lumps(own, least) for name, own in groups.items()}
        curves = {name: life_table.curve(own, grid) for name, own in shown.items() if own}
        self.curves = {name: curve for name, curve in curves.items() if len(curve["time"])}
        if not self.curves:
            raise InputError(
                f"no group has {least} events or censorings on the grid of times (privacy.min_count), so there is no "
                "curve to show. Use fewer groups, or a longer strategy.times."
            )
        self._summarise(round, {name: groups[name] for name in self.curves}, grid)
        self._conclude(round, groups)
        return None

    def _grid(self, round: Round) -> Asking[Floats]:
        """A time that enough rows share, or else a round number after each bin of times."""
        bins = (yield from shared_bins(self, [TIME], _MOST_TIMES, round.floor.min_count))[TIME]
        if not len(bins.counts):
            return np.zeros(1)
        end = float(Context(2, ROUND_CEILING).create_decimal(repr(float(bins.highs[-1]))))
        return np.unique(np.where(bins.lows == bins.highs, bins.highs, np.append(bins.cuts, end)))

    def _summarise(self, round: Round, shown: dict[str, Counts], grid: Floats) -> None:
        """The medians come from the whole grid, and so are nearer the exact ones than the curves' steps are."""
        rows, events = np.array([(own.rows, own.events.sum()) for own in shown.values()], np.int64).T
        beyond = events - [curve["events"].sum() for curve in self.curves.values()]
        is_withheld = round.floor.are_rare(rows - events) | round.floor.are_rare(beyond)
        round.record(rows=rows.sum(), **({} if is_withheld.any() else {"events": events.sum()}))
        medians = [life_table.medians(own, grid) for own in shown.values()]
        if not self.by and medians[0][0] is not None:
            round.record(median=medians[0][0])
        texts = [["not reached" if time is None else in_digits(time) for time in own] for own in medians]
        self.medians = {
            "group": list(shown),
            "rows": rows.tolist(),
            "events": [
                "withheld" if is_so else count for count, is_so in zip(events.tolist(), is_withheld, strict=True)
            ],
            "median survival": [median for median, _, _ in texts],
            "95% interval": [f"{low} to {high}" for _, low, high in texts],
        }

    def _conclude(self, round: Round, groups: dict[str, Counts]) -> None:
        assert round.rows is not None
        least, self.notes = round.floor.min_count, []
        compared = [own for own in groups.values() if own.rows >= least]
        if len(compared) > 1 and (test := life_table.log_rank(compared)):
            round.record(log_rank=test[0], p_value=test[1])
            p = "< 0.001" if test[1] < 0.001 else f"= {test[1]:.3f}"
            self.notes.append(f"The log-rank test between the groups of {self.by!r} gives p {p}.")
        if not self.by:
            self.notes.append(f"The median survival time is {self.medians['median survival'][0]}.")
        if unused := int(round.rows.sum() - sum(own.rows for own in groups.values())):
            count = f"{unused:,}" if unused >= least else f"fewer than {least}"
            self.notes.append(f"Rows with a missing value or an unnamed category in {self.by!r} are left out: {count}.")
        if withheld := [name for name in groups if name not in self.curves]:
            self.notes.append(f"There are too few rows or events to show a curve for {quoted(withheld)}.")
        if self.times:
            self.notes.append(
                "Rows are counted only between the stated times, so these results are those of a life table. Without "
                "strategy.times they are nearer the exact ones."
            )
        if least > 1:
            self.notes.append(
                f"Under privacy.min_count, times are merged until each step counts {least} rows or more, so these "
                "results are approximate."
            )

    def report(self, round: Round) -> Sequence[Exhibit]:
        if not self.curves:
            return ()
        drawn = "time", "at_risk", "survival", "low", "high"
        steps = {name: np.column_stack([curve[column] for column in drawn]) for name, curve in self.curves.items()}
        title = f"Survival by {self.by}" if self.by else "Survival"
        return [
            Note(" ".join([f"Kaplan-Meier curves for {self._preparation.label!r}.", *self.notes]), conclusion=True),
            SurvivalCurves(
                title, steps, "With 95% bands, and the numbers at risk. survival.csv has every step.", self._time
            ),
            Table("Median survival", self.medians),
        ]

    def export(self, round: Round, folder: Path) -> None:
        columns: dict[str, Any] = {"group": [name for name, curve in self.curves.items() for _ in curve["time"]]}
        for name in next(iter(self.curves.values())):
            values = np.concatenate([curve[name] for curve in self.curves.values()])
            columns[name] = values.astype(np.int64) if name in ("at_risk", "events", "censored") else values
        Table("", columns).write_csv(folder / SURVIVAL)
