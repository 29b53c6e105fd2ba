"""From the finished runs to the lines of the table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas

from fedsim.comparison.design import Cell, Design, describe_values
from fedsim.comparison.intervals import Estimate, Range, Repeats, mean_and_margin, range_of, range_of_differences
from fedsim.comparison.measure import Measure, has_natural_sites
from fedsim.core.round import as_metric
from fedsim.store.checkpoint import DIVERGED_ROUND
from fedsim.store.folder import SUMMARY
from fedsim.store.result import Run

_TARGET_SHORTFALL = 0.05


@dataclass
class Trial:
    """One arm at one point of the grid, over the seeds and folds."""

    cells: list[Cell] = field(default_factory=list)
    runs: dict[tuple[int, str | None], Run] = field(default_factory=dict)
    """The finished runs, by seed and fold."""

    @property
    def arm(self) -> str:
        return self.cells[0].arm

    @property
    def diverged(self) -> int:
        return sum(DIVERGED_ROUND in run.metrics for run in self.runs.values())

    @property
    def has_natural_sites(self) -> bool:
        return bool(self.runs) and all(map(has_natural_sites, self.runs.values()))

    @property
    def is_alone(self) -> bool:
        """Whether each client had a model of its own and exchanged nothing."""
        runs = self.runs.values()
        return bool(runs) and all(run.is_personalised and not traffic(run).any() for run in runs)


@dataclass(frozen=True)
class Line:
    chosen: Trial
    tried: list[Trial]
    seeds: int
    """How many runs gave the metric."""
    value: Estimate
    std: float | None
    """The runs' sample standard deviation."""
    difference: Estimate | None
    """The paired difference from the first arm. It is None for the first arm itself."""
    pooled: Estimate | None
    """The metric over all test rows, where `value` is within sites."""
    worst_client: Estimate
    reached: int | None
    """How many runs reached the target. It is None for an arm with no learning curve."""
    rounds_to_target: float | None
    """None unless every seed reached it: a mean over those that did would flatter the arm."""
    bytes_to_target: float | None
    seconds: float | None
    path: str
    """How the runs trained, since their time depends on that as much as on the method."""


@dataclass(frozen=True)
class Group:
    """The arms under one condition."""

    condition: str
    target: float | None
    lines: list[Line]

    @property
    def reference(self) -> Trial:
        """What a site's gain is measured from."""
        return next((line.chosen for line in self.lines if line.chosen.is_alone), self.lines[0].chosen)


def traffic(run: Run) -> "pandas.Series[int]":
    """The bytes sent both ways up to each round."""
    history = run.history.set_index("round")
    return (history["bytes_up"] + history["bytes_down"]).cumsum()


class Analysis:
    def __init__(self, path: Path, design: Design) -> None:
        self.design = design
        self.repeats = Repeats(len({cell.fold for cell in design.cells}) if design.folds else 0, design.folds == "site")
        self.runs = {cell.folder: run for cell in design.cells if (run := _ended_run(path, cell))}
        """The runs that have finished or failed, by folder."""
        self.finished = {folder: run for folder, run in self.runs.items() if run.status == "finished"}
        self.measure = Measure.of(design, list(self.finished.values()))
        trials: dict[str, dict[str, dict[str, Trial]]] = {}
        for cell in design.cells:
            arms = trials.setdefault(describe_values(cell.condition), {})
            trial = arms.setdefault(cell.arm, {}).setdefault(cell.variant, Trial())
            trial.cells.append(cell)
            if cell.folder in self.finished:
                trial.runs[cell.seed, cell.fold] = self.finished[cell.folder]
        self.groups = [
            self._group(condition, [list(points.values()) for points in arms.values()])
            for condition, arms in trials.items()
        ]

    def estimate(self, values: Sequence[float | None], within: Range) -> Estimate:
        """The mean over one trial's runs."""
        return Estimate.of(values, within, self.repeats)

    def validation(self, trial: Trial) -> tuple[str | None, Estimate]:
        """The metric by which a point is chosen, and its name."""
        found = [self.measure.validation(run) for run in trial.runs.values()]
        name = next((name for name, _ in found if name), None)
        values = [value for own, value in found if own == name]
        return name, self.estimate(values, range_of("loss") if name == "validation_loss" else self.measure.range)

    @cached_property
    def sites(self) -> list[dict[str, pandas.DataFrame]]:
        """For each group and arm, each client's `mean` over seeds and its `gain` on the reference.

        Only natural sites have margins. Under a random partition a client holds other rows at each seed.
        """
        return [self._sites(group) for group in self.groups]

    def _group(self, condition: str, arms: list[list[Trial]]) -> Group:
        chosen = [max(tried, key=self._merit) for tried in arms]
        target = self.design.target if self.design.target is not None else self._default_target(chosen)
        lines = [self._line(trial, tried, chosen[0], target) for trial, tried in zip(chosen, arms, strict=True)]
        return Group(condition, target, lines)

    def _merit(self, trial: Trial) -> tuple[int, float]:
        """Test rows play no part. A point that failed or diverged at some seed loses to any that did not."""
        name, estimate = self.validation(trial)
        sign = self.measure.sign_of(name)
        return len(trial.runs) - trial.diverged, -math.inf if estimate.mean is None else sign * estimate.mean

    def _default_target(self, arms: list[Trial]) -> float | None:
        """A little short of where the first arm with a curve ends."""
        if not self.measure.is_ranked:
            return None
        ends = next(filter(None, map(self._ends, arms)), [])
        end = Estimate.of(ends).mean
        return None if end is None else float(f"{end - self.measure.sign * _TARGET_SHORTFALL * abs(end):.3g}")

    def _ends(self, trial: Trial) -> list[float]:
        return [curve.iloc[-1] for curve in map(self.measure.curve, trial.runs.values()) if len(curve)]

    def _line(self, trial: Trial, tried: list[Trial], first: Trial, target: float | None) -> Line:
        measure, runs = self.measure, list(trial.runs.values())
        ours, theirs = (
            {seed: value for seed, run in each.runs.items() if (value := measure.value(run)) is not None}
            for each in (trial, first)
        )
        costs = [cost for run in runs if target is not None and (cost := self._cost_to(target, run))]
        rounds, sent = np.mean(costs, axis=0).tolist() if runs and len(costs) == len(runs) else (None, None)
        differences = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
        return Line(
            chosen=trial,
            tried=tried,
            seeds=len(ours),
            value=self.estimate(list(ours.values()), measure.range),
            std=as_metric(pandas.Series(ours, dtype=float).std()),
            difference=None if trial is first else self.estimate(differences, range_of_differences(measure.range)),
            pooled=self.estimate(list(map(measure.pooled, runs)), measure.range) if measure.is_within_sites else None,
            worst_client=self.estimate([measure.worst_client(run) for run in runs], measure.range),
            reached=len(costs) if self._ends(trial) or not runs else None,
            rounds_to_target=rounds,
            bytes_to_target=sent,
            seconds=Estimate.of([_seconds(run) for run in runs]).mean,
            path=" or ".join(sorted(set(filter(None, map(_path, runs))))),
        )

    def _cost_to(self, target: float, run: Run) -> tuple[int, int] | None:
        curve, sign = self.measure.curve(run), self.measure.sign
        rounds = curve.index[sign * curve >= sign * target]
        return (int(rounds[0]), int(traffic(run)[rounds[0]])) if len(rounds) else None

    def _sites(self, group: Group) -> dict[str, pandas.DataFrame]:
        reference, tables = self._by_client(group.reference), {}
        for line in group.lines:
            if not (values := self._by_client(line.chosen)).empty:
                gains = self.measure.sign * (values - reference.reindex_like(values))
                columns = zip(("mean", "margin", "gain", "gain_margin"), self._both(values, gains), strict=True)
                tables[line.chosen.arm] = pandas.DataFrame(dict(columns), index=values.index)
                if not line.chosen.has_natural_sites:
                    tables[line.chosen.arm][["margin", "gain_margin"]] = math.nan
        return tables

    def _both(self, values: pandas.DataFrame, gains: pandas.DataFrame) -> list[object]:
        return [*mean_and_margin(values, self.repeats), *mean_and_margin(gains, self.repeats)]

    def _by_client(self, trial: Trial) -> pandas.DataFrame:
        """Clients down, runs across. A site that was left out is no client of its run."""
        name = self.measure.plain_name
        columns = {
            str(s): run.clients.set_index("client")[name] for s, run in trial.runs.items() if name in run.clients
        }
        return pandas.concat(columns, axis=1, sort=False) if columns else pandas.DataFrame()


def _seconds(run: Run) -> float:
    """A process's first round also loads code, which would count against the first arm. The median stands in."""
    seconds = run.history["seconds"]
    return float(seconds.iloc[1:].sum() + seconds.median())


def _path(run: Run) -> str:
    """It is empty for a run whose summary does not say."""
    if "batched" not in run.summary:
        return ""
    runtime = run.settings["runtime"]
    places = [place for place in (runtime["name"], run.summary["device"]) if place not in ("local", "cpu")]
    return ", ".join(["batched" if run.summary["batched"] else "one by one", *places])


def _ended_run(path: Path, cell: Cell) -> Run | None:
    """Only summary.json is trusted: the checkpoint may be in another shard's hands."""
    if not (path / cell.folder / SUMMARY).is_file():
        return None
    run = Run(path / cell.folder)
    awaits_more_rounds = run.status == "finished" and run.rounds < cell.rounds and run.rounds == run.settings["rounds"]
    return None if awaits_more_rounds else run
