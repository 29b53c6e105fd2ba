"""The charts of a clinical paper. Like those of `charts`, they draw a bounded number of marks."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fedsim.common.exhibits import Forest, Histogram, SurvivalCurves
from fedsim.report.charts import colour, grow
from fedsim.report.wording import one_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TERMS_AT_MOST = 50
_CURVES_AT_MOST = 10
_STEPS_AT_MOST = 500


def forest(axes: Axes, exhibit: Forest) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

    terms = exhibit.terms[:_TERMS_AT_MOST]
    values, lows, highs = np.array([exhibit.estimates, exhibit.lows, exhibit.highs], np.float64)[:, : len(terms)]
    if exhibit.are_ratios:
        axes.set_xscale("log", nonpositive="mask")
    axes.axvline(int(exhibit.are_ratios), color="#57606a", linewidth=0.8)
    axes.hlines(rows := np.arange(len(terms)), lows, highs, color=colour(0), linewidth=1.1)
    axes.plot(values, rows, "s", color=colour(0), ms=3.5)
    if exhibit.are_ratios:
        decades = np.ptp(np.log10(axes.get_xlim()))
        marks = (1, 2, 5) if decades < 2.2 else (1,)
        axes.xaxis.set_major_locator(
            MaxNLocator(4) if decades < 0.9 else LogLocator(subs=marks, numticks=7 if decades < 4 else 4)
        )
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    for row in rows[::2]:
        axes.axhspan(row - 0.5, row + 0.5, color="#f3f5f7", linewidth=0, zorder=0)
    axes.set_yticks(rows, [one_line(term, 26) for term in terms])
    axes.set_ylim(len(terms) - 0.5, -0.5)
    more = f", first {len(terms)} of {len(exhibit.terms):,} terms" if len(terms) < len(exhibit.terms) else ""
    axes.set_xlabel(one_line(exhibit.measure, 30) + more)
    grow(axes, 0.15 * (max(len(terms), 5) - 14))


def survival_curves(axes: Axes, exhibit: SurvivalCurves) -> None:
    """The numbers at risk stand under the axis, each as it was at the curve's next step."""
    from matplotlib.ticker import MaxNLocator

    curves = {name: np.array(steps) for name, steps in list(exhibit.curves.items())[:_CURVES_AT_MOST]}
    end = max(steps[-1, 0] for steps in curves.values()) or 1
    ticks = [tick for tick in MaxNLocator(5).tick_values(0, end) if 0 <= tick <= end]

    def write(text: str, time: float, line: int, align: str, shade: str = "black", shift: int = 0) -> None:
        place = {"xycoords": ("data", "axes fraction"), "xytext": (shift, -36 - 10 * line), "annotation_clip": False}
        axes.annotate(text, (time, 0), textcoords="offset points", ha=align, color=shade, fontsize=7.5, **place)  # type: ignore[arg-type]

    write("at risk", 0, 0, "right", shift=-16)
    for index, (name, steps) in enumerate(curves.items()):
        kept = np.unique(np.linspace(0, len(steps) - 1, _STEPS_AT_MOST).round().astype(int))
        time, _, survival, low, high = np.vstack([[0, 0, 1, 1, 1], steps[kept]]).T
        axes.step(time, survival, where="post", color=(shade := colour(index)))
        axes.fill_between(time, low, high, step="post", color=shade, alpha=0.13, linewidth=0)
        write(one_line(name, 14), 0, index + 1, "right", shade, shift=-16)
        for tick, next_step in zip(ticks, steps[:, 0].searchsorted(ticks), strict=True):
            write(f"{steps[next_step, 1]:,.0f}" if next_step < len(steps) else "", tick, index + 1, "center", shade)
    axes.set(xlim=(0, 1.02 * end), ylim=(0, 1.02), xticks=ticks, xlabel=one_line(exhibit.axis, 48), ylabel="survival")
    axes.grid(axis="y")
    grow(axes, 0.14 * (len(curves) + 1))


def histogram(axes: Axes, exhibit: Histogram) -> None:
    edges, widths = np.array(exhibit.edges), np.diff(exhibit.edges)
    heights = np.array(exhibit.counts) * widths.min() / widths
    axes.bar(edges[:-1], heights, widths, align="edge", color=colour(0), edgecolor="white", linewidth=0.5)
    axes.set(xlabel=one_line(exhibit.title, 48), ylabel=f"rows per {widths.min():.6g}")
    axes.locator_params(axis="x", nbins=5)
    axes.grid(axis="y")
    grow(axes, -0.8)
