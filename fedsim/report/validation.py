"""The sections of a run's report on its final model: intervals, calibration, subgroups, and what a site gains."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas

from fedsim.common.exhibits import Table
from fedsim.common.registry import DEPLOYMENT
from fedsim.report import calibration_plot, charts, wording
from fedsim.report.page import Figure, Section
from fedsim.store.folder import CALIBRATION, INTERVALS, JOINING, SUBGROUPS
from fedsim.store.result import Run
from fedsim.tasks.calibration import INTERCEPT, SLOPE

_BINS_TO_DRAW = 3
_METRICS_SHOWN = 5


def sections(run: Run) -> Iterator[Section]:
    if run.status != "finished":
        return
    yield from _validation(run)
    yield from _subgroups(run)
    yield from _joining(run)


def joining_verdict(run: Run) -> str:
    """What `evaluate.alone` has shown, in a sentence or two."""
    if (table := run.table(JOINING)).empty:
        is_at_sites = run.settings["evaluate"].get("alone")
        return f"Each site has its own {JOINING}, which says whether joining helped it." if is_at_sites else ""
    if (main := _main_gains(run, table)).empty:
        return "The gain from joining is unknown, because there are no test rows or no model could be trained alone."
    rows, name = main.to_dict("records"), main["metric"].iloc[0]
    better, worse, sites = (main["gain_low"] > 0).sum(), (main["gain_high"] < 0).sum(), table["client"].nunique()
    if sites > 1:
        lacking = f" At {sites - len(main)}, there were no test rows or no model could be trained alone."
        return (
            f"By {name}, joining clearly helps {better} of {sites} sites and clearly harms {worse}. "
            "Clearly means that the 95% interval of the gain leaves out zero." + (lacking if len(main) < sites else "")
        )
    (row,), effect = rows, "clearly helps" if better else "clearly harms" if worse else "makes no clear difference to"
    return (
        f"Joining {effect} this site. On its {wording.count(row['test_rows'], 'test row')}, {name} is "
        f"{wording.number(row['federated'])} with the federation and {wording.number(row['alone'])} alone, a gain of "
        f"{wording.number(row['gain'], '+')} (95% interval {_ends(row['gain_low'], row['gain_high'], '+')}). "
        f"{JOINING} has the other metrics."
    )


def _main_gains(run: Run, table: pandas.DataFrame) -> pandas.DataFrame:
    names = table["metric"].dropna().tolist() if "metric" in table else []
    name = next((name for name in (run.preparation.make_task().main_metric, *names) if name in names), None)
    return table[table["metric"] == name] if name else pandas.DataFrame()


def _joining(run: Run) -> Iterator[Section]:
    if not (verdict := joining_verdict(run)):
        return
    figures, tables = [], []
    if not (main := _main_gains(run, table := run.table(JOINING))).empty:
        name, gains = main["metric"].iloc[0], main["gain"].to_numpy()
        reaches = np.array([gains - main["gain_low"], main["gain_high"] - gains], float)
        draw = partial(
            charts.dots, rows=list(main["client"]), series={"": (gains, reaches)}, x=f"gain in {name}", zero=True
        )
        caption = "On each site's own test rows, with 95% intervals. A positive gain favours joining."
        figures.append(Figure("joining", "Gain over training alone", caption, draw))
        rows = main if len(main) > 1 else table.dropna(subset="metric")
        columns: dict[str, Any] = {
            key: rows[key] for key in ("client", "test_rows", "metric", "federated", "alone", "gain")
        }
        columns["95% interval"] = list(map(partial(_ends, sign="+"), rows["gain_low"], rows["gain_high"]))
        tables.append(Table("", columns, f"{JOINING} has every metric."))
    yield Section("Does joining help?", [verdict], figures, tables)


def _validation(run: Run) -> Iterator[Section]:
    if (intervals := run.table(INTERVALS)).empty:
        return
    ends = [_ends(row["low"], row["high"]) for row in intervals.to_dict("records")]
    caption = "An interval shows how a metric would vary with other test rows, and not with another training run."
    if run.details.get("has_groups"):
        caption += " It counts a person's rows as independent, and so is too narrow."
    columns: dict[str, Any] = {"metric": intervals["metric"], "value": intervals["value"], "95% interval": ends}
    text, figures = [], []
    is_regression, positive = not run.preparation.classes, run.preparation.positive_label
    if {SLOPE, INTERCEPT} & set(intervals["metric"]):
        subject = "each row's predicted class" if positive is None else repr(positive)
        text.append(
            "A well calibrated model has a calibration slope of 1 and an intercept of 0. A slope under 1 means that "
            "its predictions are too extreme, and an intercept over 0 that they are too low."
            + ("" if is_regression else f" The prediction here is the probability of {subject}.")
        )
    # With many classes and no label of interest, the plot would say little more than the slope does.
    if len(bins := run.table(CALIBRATION)) >= _BINS_TO_DRAW and (is_regression or positive is not None):
        what = str(run.preparation.label or "value") if is_regression else "probability"
        draw = partial(calibration_plot.draw, bins={str(name): own.to_numpy() for name, own in bins.items()}, what=what)
        told = f"Test rows in {len(bins)} bins by their prediction" + (
            "." if is_regression else ", with 95% intervals."
        )
        figures.append(Figure("calibration", "Calibration", f"{told} Points on the grey line are calibrated.", draw))
    yield Section("Validation on test rows", text, figures, [Table("", columns, caption)])


def _subgroups(run: Run) -> Iterator[Section]:
    if (table := run.table(SUBGROUPS)).empty:
        return
    names = [str(name) for name in table.columns[3:] if not str(name).endswith(("_low", "_high"))]
    shown = [name for name in names if f"{name}_low" in table and name != INTERCEPT] or names
    rows = table.to_dict("records")
    columns: dict[str, list[Any]] = {
        "subgroup": ["all", *(f"{row['column']}: {row['group']}" for row in rows[1:])],
        "rows": [None if pandas.isna(row["rows"]) else int(row["rows"]) for row in rows],
    }
    columns |= {name: [_with_ends(row, name) for row in rows] for name in shown[:_METRICS_SHOWN]}
    caption = "On test rows, with 95% intervals. Among many subgroups, some differ by chance."
    is_short = table.iloc[1:].groupby("column")["rows"].sum().lt(table["rows"].iloc[0]).any()
    if is_short or table[shown].isna().to_numpy().any():
        caption += (
            " A value is left out if it rests on under privacy.min_count rows, or would give such rows away by "
            "subtraction. So the groups of a column may not add up to all the rows."
        )
    if run.settings["runtime"]["name"] == DEPLOYMENT and run.preparation.make_task().metrics_by_label:
        caption += " A site with few rows of a label in a group adds nothing to that group's metrics by label."
    yield Section("Subgroups", tables=[Table("", columns, f"{caption} {SUBGROUPS} has every metric.")])


def _ends(low: float, high: float, sign: str = "") -> str:
    if pandas.isna(low) or pandas.isna(high):
        return wording.MISSING
    return " to ".join(wording.number(end, sign, max(abs(low), abs(high))) for end in (low, high))


def _with_ends(row: Mapping[Any, Any], name: str) -> str:
    """Format a metric and its interval, with one digit less than elsewhere so that several fit in a line."""
    value, low, high = (row.get(name + end, math.nan) for end in ("", "_low", "_high"))
    if pandas.isna(value):
        return wording.MISSING
    first, *ends = (f"{x:z.3f}" if abs(x) < 10 else wording.number(x) for x in (value, low, high) if pandas.notna(x))
    return f"{first} ({' to '.join(ends)})" if ends else first
