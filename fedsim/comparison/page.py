"""The report of a comparison."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from matplotlib.axes import Axes
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from fedsim.common.exhibits import Table
from fedsim.comparison import tables
from fedsim.comparison.analysis import Analysis, Group, Trial, traffic
from fedsim.comparison.design import describe_values
from fedsim.comparison.intervals import NOT_NEGATIVE, Estimate, mean_and_margin, range_of_differences, reaches
from fedsim.report import charts, sections, wording
from fedsim.report.charts import Curve
from fedsim.report.page import ROWS_AT_MOST, Figure, Page, Section, write_page
from fedsim.store.result import Run

_GROUPS_DRAWN = 4
_SITES_DRAWN = 12


def write_comparison_report(analysis: Analysis, path: Path) -> None:
    parts = [Section("The table", tables=[tables.readable_table(analysis)]), *against_epsilon(analysis)]
    drawn = list(zip(analysis.groups, analysis.sites, strict=True))[:_GROUPS_DRAWN]
    for index, (group, sites) in enumerate(drawn, start=1):
        suffix, where = (f"-{index}", f", with {group.condition}") if group.condition else ("", "")
        parts += _folds(analysis, group, suffix, where)
        if figures := list(_learning(analysis, group, suffix)):
            times = list(_simulated_times(analysis, group))
            parts.append(Section(f"Learning curves and traffic{where}", figures=figures, tables=times))
        parts += _sites(analysis, group, sites, suffix, where)
    labelled = {
        cell.label: analysis.runs[cell.folder] for cell in analysis.design.cells if cell.folder in analysis.runs
    }
    parts += [*_grid(analysis), *_search(analysis), sections.dropped_clients(labelled)]
    if errors := {label: run.summary["error"] for label, run in labelled.items() if "error" in run.summary}:
        parts.append(Section("Failed runs", tables=[Table("", {"run": errors.keys(), "error": errors.values()})]))
    for index, line in enumerate(analysis.groups[0].lines, start=1):
        for cell in [cell for cell in line.chosen.cells if cell.folder in analysis.finished][:1]:
            title = f"From {line.chosen.arm}, at {cell.repeat}"
            parts += sections.method_exhibits(analysis.finished[cell.folder], title, f"arm-{index}")
    versions: dict[str, str] = next((run.summary.get("versions", {}) for run in labelled.values()), {})
    parts.append(sections.repeating("compare", path, versions, "Each run has its own folder under cells/."))
    notes = tables.notes(analysis)
    if len(analysis.groups) > _GROUPS_DRAWN:
        notes.append(f"The charts show the first {_GROUPS_DRAWN} of {len(analysis.groups)} conditions.")
    write_page(Page(f"fedsim compare: {path.name}", tables.verdict(analysis), parts, notes), path)


def _folds(analysis: Analysis, group: Group, suffix: str, where: str) -> Iterator[Section]:
    repeats, name = analysis.repeats, analysis.measure.name
    if not repeats.folds:
        return
    folds, series, columns = list(dict.fromkeys(str(cell.fold) for cell in analysis.design.cells)), {}, {}
    for line in group.lines:
        values = [(fold, analysis.measure.value(run)) for (_, fold), run in line.chosen.runs.items()]
        series[line.chosen.arm] = [Estimate.of([v for own, v in values if own == fold]).mean for fold in folds]
        estimates = tables.fold_estimates(analysis, line)
        columns[line.chosen.arm] = {metric: estimate.text() for metric, (estimate, _) in estimates.items()}
    if not (metrics := list(dict.fromkeys(metric for own in columns.values() for metric in own))):
        return
    if len(folds) <= charts.NAMED_AT_MOST:
        draw = partial(charts.dots, rows=folds, series={arm: (own, None) for arm, own in series.items()}, x=name)
    else:
        draw = partial(charts.ranked, series={arm: np.array(own, float) for arm, own in series.items()}, y=name)
    what = "site, by the model of the other sites" if repeats.are_sites else "fold, by the model of the other folds"
    figure = Figure(f"folds{suffix}", f"{name} by {what.partition(',')[0]}", f"On the rows of each {what}.", draw)
    shown = {f"{arm} ": [own.get(metric, "") for metric in metrics] for arm, own in columns.items()}
    table = Table("", {"metric": metrics} | shown, f"Mean ± 95% interval over {repeats.over}, as in folds.csv.")
    yield Section(f"Cross-validation{where}", figures=[figure], tables=[table])


def _learning(analysis: Analysis, group: Group, suffix: str) -> Iterator[Figure]:
    measure, repeats = analysis.measure, analysis.repeats
    by_round = {line.chosen.arm: _mean_curve(analysis, line.chosen) for line in group.lines}
    if not measure.is_ranked or not any(len(curve) for curve in by_round.values()):
        return
    draw = partial(charts.lines, y=measure.plain_name, target=group.target)

    def curve(x: Any, mean: pandas.DataFrame) -> Curve:
        return Curve(x, mean["y"], reaches(mean["y"], mean["margin"], measure.range))

    curves = {arm: curve(mean.index, mean) for arm, mean in by_round.items()}
    caption = f"Means over {repeats.over}, with 95% bands. The grey line is the target."
    if measure.is_within_sites:
        caption += f" The {measure.plain_name} here is {measure.curve_scope}."
    yield Figure(f"learning{suffix}", "By round", caption, partial(draw, curves=curves, x="round"))
    # An arm that sends nothing stays as an empty curve, so that every arm keeps its colour.
    sending = {arm: mean[mean["bytes"] > 0] for arm, mean in by_round.items()}
    if any(len(mean) for mean in sending.values()):
        curves = {arm: curve(mean["bytes"], mean) for arm, mean in sending.items()}
        caption = "The same curves against the bytes sent both ways, for the arms that send any."
        yield Figure(f"traffic{suffix}", "By traffic", caption, partial(draw, curves=curves, x="bytes so far"))
    timed = {arm: mean[mean["clock"] > 0] for arm, mean in by_round.items()}
    if any(len(mean) for mean in timed.values()):
        curves = {arm: curve(mean["clock"], mean) for arm, mean in timed.items()}
        caption = "The same curves against each round's mean simulated time, for the arms with devices."
        yield Figure(f"clock{suffix}", "By the clock", caption, partial(draw, curves=curves, x="simulated seconds"))
    first = group.lines[0].chosen.arm
    if paired := {line.chosen.arm: line.difference for line in group.lines if line.difference}:
        means, margins = [each.mean for each in paired.values()], [each.margin for each in paired.values()]
        series = {"": (means, reaches(means, margins, range_of_differences(measure.range)))}
        draw = partial(charts.dots, rows=list(paired), series=series, x=f"difference in {measure.name}", zero=True)
        caption = f"Paired by {'fold' if repeats.folds else 'seed'}, with 95% intervals."
        yield Figure(f"differences{suffix}", f"Against {first}", caption, draw)


def _mean_curve(analysis: Analysis, trial: Trial) -> pandas.DataFrame:
    """At the rounds that every seed has, so that a seed that stops early does not bend the mean."""
    runs = trial.runs.values()
    if not runs:
        return pandas.DataFrame(columns=["y", "margin", "bytes", "clock"], dtype=float)
    values = pandas.concat(map(analysis.measure.curve, runs), axis=1, join="inner")
    mean, margin = mean_and_margin(values, analysis.repeats)
    sent = pandas.concat(map(traffic, runs), axis=1).mean(axis=1).reindex(values.index)
    clock = pandas.concat(map(_clock, runs), axis=1).mean(axis=1).reindex(values.index)
    return pandas.DataFrame({"y": mean, "margin": margin, "bytes": sent, "clock": clock}, index=values.index)


def _clock(run: Run) -> "pandas.Series[float]":
    return run.history.set_index("round")["clock"]


def _simulated_times(analysis: Analysis, group: Group) -> Iterator[Table]:
    measure, rows = analysis.measure, []
    for line in group.lines:
        runs = line.chosen.runs.values()
        if group.target is None or line.reached is None or not any(_clock(run).any() for run in runs):
            continue
        curves = [measure.sign * (measure.curve(run) - group.target) for run in runs]
        times = [_clock(run)[gap.index[gap >= 0][0]] for run, gap in zip(runs, curves, strict=True) if (gap >= 0).any()]
        reached, ended = (
            analysis.estimate(own, NOT_NEGATIVE) for own in (times, [_clock(run).iloc[-1] for run in runs])
        )
        to_target = (
            reached.text() if len(times) == len(runs) else f"{len(times)} of {len(runs)} {analysis.repeats.noun}"
        )
        rows.append((line.chosen.arm, to_target, ended.text()))
    if rows:
        names = "arm", f"to {group.target:g}", "to the end"
        columns = dict(zip(names, zip(*rows, strict=True), strict=True))
        yield Table("Simulated seconds", columns, "To the first evaluated round at the target. Mean ± 95% interval.")


def _sites(
    analysis: Analysis, group: Group, sites: dict[str, pandas.DataFrame], suffix: str, where: str
) -> Iterator[Section]:
    name, reference = analysis.measure.plain_name, group.reference
    if not reference.runs or analysis.repeats.are_sites:
        return
    first, over = (
        next(cell for cell in reference.cells if cell.folder in analysis.finished),
        analysis.repeats.over,
    )
    figures = list(sections.label_mix(analysis.finished[first.folder], f", for {first.repeat}", suffix))
    if reference.arm not in sites:
        yield from [Section(f"Site by site{where}", figures=figures)] * bool(figures)
        return
    clients = sites[reference.arm].index
    # Every arm is listed, with or without metrics, so that it keeps its colour.
    every = {
        line.chosen.arm: sites.get(line.chosen.arm, sites[reference.arm][:0]).reindex(clients) for line in group.lines
    }
    others = {arm: table for arm, table in every.items() if arm != reference.arm and table["gain"].notna().any()}
    views = [("mean", "clients", f"{name} by client", name, every)]
    if others:
        gains = {arm: others.get(arm, table[:0]) for arm, table in every.items()}
        views.append(("gain", "gains", f"Gain over {reference.arm}", f"gain in {name}", gains))
    for column, stem, title, axis, shown in views:
        if len(clients) <= _SITES_DRAWN:
            series = {arm: (table[column], None) for arm, table in shown.items()}
            draw = partial(charts.dots, rows=list(clients), series=series, x=axis, zero=column == "gain")
        else:
            values = {arm: table[column] for arm, table in shown.items()}
            draw = partial(charts.ranked, series=values, y=axis, zero=column == "gain")
        figures.append(Figure(f"{stem}{suffix}", title, f"Means over {over}, on each client's own test rows.", draw))
    text = [" ".join(tables.tally_of_sites(arm, table["gain"]) for arm, table in others.items())] if others else []
    if others:
        question = "What does a site gain by joining? " if reference.is_alone else ""
        text[0] = f"{question}Against {reference.arm}: {text[0]}"
    yield Section(f"Site by site{where}", text, figures, [_site_table(analysis, reference, every, others)])


def _site_table(
    analysis: Analysis, reference: Trial, every: dict[str, pandas.DataFrame], others: dict[str, pandas.DataFrame]
) -> Table:
    def estimates(table: pandas.DataFrame) -> list[tuple[Estimate, Estimate]]:
        return [tables.site_estimates(analysis, row) for row in table.values[:ROWS_AT_MOST]]

    own = every[reference.arm]
    columns = {"client": list(own.index[:ROWS_AT_MOST])}
    columns[f"{analysis.measure.plain_name}: {reference.arm}"] = [mean.text() for mean, _ in estimates(own)]
    columns |= {f"gain: {arm}": [gain.text("+") for _, gain in estimates(table)] for arm, table in others.items()}
    shown = f"The first {ROWS_AT_MOST} of {len(own):,} clients; sites.csv has them all. " * (len(own) > ROWS_AT_MOST)
    caption = "Mean ± 95% interval."
    if not reference.has_natural_sites:
        caption = "Means with no intervals, because a client of a random partition has other rows in each run."
    return Table("", columns, shown + caption)


def _grid(analysis: Analysis) -> Iterator[Section]:
    rows = [
        {
            "arm": trial.arm,
            "grid point": describe_values(trial.cells[0].grid),
            "on validation rows": analysis.validation(trial)[1].text(),
            "finished": f"{len(trial.runs)} of {len(trial.cells)}",
            "chosen": "yes" if trial is line.chosen and trial.runs else "",
        }
        for group in analysis.groups
        for line in group.lines
        for trial in line.tried
        if len(line.tried) > 1
    ]
    if rows:
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        yield Section("The grid", tables=[Table("", columns, "compare.csv has every metric of every point.")])


def _search(analysis: Analysis) -> Iterator[Section]:
    if attempts := analysis.design.attempts[:ROWS_AT_MOST]:
        columns: dict[str, list[Any]] = {
            "arm": [attempt.cell.arm for attempt in attempts],
            "point": [describe_values(attempt.cell.grid) for attempt in attempts],
            "status": [attempt.status for attempt in attempts],
            "rounds": [attempt.rounds for attempt in attempts],
            "on validation rows": [wording.number(attempt.value) for attempt in attempts],
        }
        caption = f"search.csv has all {len(analysis.design.attempts):,} trials."
        yield Section("The search", tables=[Table("", columns, caption)])


def against_epsilon(analysis: Analysis) -> Iterator[Section]:
    """A curve joins one arm over a grid of budgets or noises, or else the arms of one strategy and one level."""
    measure, name = analysis.measure, analysis.measure.name
    points: dict[tuple[str, ...], list[tuple[float, float, float | None, str]]] = {}
    plain: dict[str, float] = {}
    for group in analysis.groups:
        for line in group.lines:
            runs, arm = list(line.chosen.runs.values()), line.chosen.arm
            if line.value.mean is None:
                continue
            spent = [run.metrics.get("epsilon") for run in runs]
            if not all(spent) or not (runs[0].settings.get("privacy") or {}).get("level"):
                plain[f"{arm} {group.condition}".strip()] = line.value.mean
                continue
            settings, condition = runs[0].settings, line.chosen.cells[0].condition
            others = [
                f"{key}={value}" for key, value in condition.items() if key not in ("privacy.epsilon", "privacy.noise")
            ]
            has_grid = len(others) < len(condition)
            key = (
                arm if has_grid else str(settings["strategy"]["name"]),
                f"{settings['privacy']['level']} level",
                *others,
            )
            points.setdefault(key, []).append((max(filter(None, spent)), line.value.mean, line.value.margin, arm))
    if sum(map(len, points.values())) < 2 or not measure.is_ranked:
        return
    curves, rows = {}, []
    for key, found in points.items():
        epsilons, means, margins, arms = zip(*sorted(found, key=lambda point: point[0]), strict=True)
        curves[", ".join(key)] = Curve(epsilons, means, reaches(means, margins, measure.range))
        rows += list(zip(arms, [", ".join(key[1:])] * len(arms), epsilons, means, strict=True))
    ends = [min(row[2] for row in rows), max(row[2] for row in rows)]
    curves |= {f"{arm}, without noise": Curve(ends, [mean] * 2) for arm, mean in plain.items()}
    caption = "Means with 95% bands. Epsilon is that of one run: choosing among runs spends more."
    figure = Figure("epsilon", f"{name} against epsilon", caption, partial(_draw, curves=curves, y=name))
    columns = dict(zip(("arm", "protects at", "epsilon", name), zip(*rows, strict=True), strict=True))
    yield Section("The price of privacy", figures=[figure], tables=[Table("", columns)])


def _draw(axes: Axes, curves: dict[str, Curve], y: str) -> None:
    charts.lines(axes, curves, "epsilon", y)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
