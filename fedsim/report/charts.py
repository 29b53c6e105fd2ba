"""Charts, graphs, trees and images. However much data they are given, they draw a bounded number of marks.

matplotlib is imported where it is used, because a process that only plans the figures should not wait for it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.common.exhibits import Chart, Graph, Images, Tracks, Tree
from fedsim.report.wording import one_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which colour-blind readers can tell apart, then three of Tol's.
_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #333333 #e69f00 #56b4e9 #882255 #999933 #bbbbbb".split()  # noqa: SIM905
_DASHES = "-", "--", "-.", ":"
_MARKERS = "osD^v"
_POINTS_AT_MOST = 400
NAMED_AT_MOST = 20


@dataclass(frozen=True)
class Curve:
    x: ArrayLike
    y: ArrayLike
    margin: ArrayLike | None = None
    """Half the width of the band or, as two rows, how far it reaches below and above."""


def lines(axes: Axes, curves: Mapping[str, Curve], x: str, y: str, target: float | None = None) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    handles: list[Any] = []
    for index, curve in enumerate(curves.values()):
        if not np.size(curve.x):
            handles.append(None)
            continue
        kept = _evenly(np.size(curve.x), _POINTS_AT_MOST)
        xs, ys, shade = _floats(curve.x)[kept], _floats(curve.y)[kept], colour(index)
        marker = "o" if len(kept) < 8 else ""
        handles += axes.plot(xs, ys, color=shade, linestyle=_DASHES[index % len(_DASHES)], marker=marker, ms=3)
        if curve.margin is not None:
            below, above = np.broadcast_to(_floats(curve.margin), (2, np.size(curve.x)))[:, kept]
            axes.fill_between(xs, ys - below, ys + above, color=shade, alpha=0.13, linewidth=0)
    if target is not None:
        axes.axhline(target, color="#8c959f", linewidth=0.7, zorder=1)
    if x == "round":
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    for axis, name in ((axes.xaxis, x), (axes.yaxis, y)):
        if name.startswith("bytes"):
            axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(EngFormatter("B"))
    _finish(axes, x, y, handles, list(curves))


def label_mix(axes: Axes, clients: Sequence[str], labels: Sequence[str], rows: ArrayLike) -> None:
    from matplotlib.ticker import PercentFormatter

    counts = _floats(rows)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    ends = shares.cumsum(axis=1)
    edges = np.arange(len(clients) + 1) - 0.5
    handles = [
        axes.stairs(end, edges, baseline=end - share, orientation="horizontal", fill=True, color=colour(index), lw=0)
        for index, (share, end) in enumerate(zip(shares.T, ends.T, strict=True))
    ]
    axes.hlines(edges, 0, 1, color="white", linewidth=1.5 if len(clients) <= NAMED_AT_MOST else 0.3)
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    name_rows(axes, clients)
    _finish(axes, "share of training rows", "client", handles, labels, grid=None)


def dots(axes: Axes, rows: Sequence[str], series: Mapping[str, tuple[Any, Any]], x: str, zero: bool = False) -> None:
    """A row for each name. A series is its values and the margins of their intervals, as in a `Curve`."""
    from matplotlib.ticker import MaxNLocator

    handles: list[Any] = []
    for index, (values, margins) in enumerate(series.values()):
        if np.isnan(_floats(values)).all():
            handles.append(None)
            continue
        heights = np.arange(len(rows)) + 0.6 * ((index + 0.5) / len(series) - 0.5)
        errors = None if margins is None else _floats(margins)
        marker = _MARKERS[index % len(_MARKERS)]
        handles.append(
            axes.errorbar(_floats(values), heights, xerr=errors, fmt=marker, color=colour(index), ms=3.5, lw=1)[0]
        )
    if zero:
        axes.axvline(0, color="#57606a", linewidth=0.8)
    for row in range(0, len(rows), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f3f5f7", linewidth=0, zorder=0)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    name_rows(axes, rows, most=3 * NAMED_AT_MOST)
    _finish(axes, x, "", handles, list(series), grid="x")


def ranked(axes: Axes, series: Mapping[str, ArrayLike], y: str, zero: bool = False) -> None:
    """Any number of clients' values, from the lowest to the highest."""
    from matplotlib.ticker import PercentFormatter

    curves = {}
    for name, values in series.items():
        ordered = np.sort(_floats(values)[np.isfinite(_floats(values))])
        curves[name] = Curve(np.linspace(0, 1, len(ordered)), ordered)
    lines(axes, curves, "clients, from lowest to highest", y, 0 if zero else None)
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def chart(axes: Axes, exhibit: Chart) -> None:
    """A method's own chart."""
    from matplotlib.ticker import LogFormatter

    if exhibit.kind == "histogram":
        _histogram(axes, {name: _floats(values) for name, values in list(exhibit.columns.items())[: len(_COLOURS)]})
    else:
        _series(axes, exhibit)
    if exhibit.mark is not None:
        axes.axvline(exhibit.mark, color=colour(1), linewidth=1.3)
    if exhibit.log:
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_formatter(LogFormatter())  # the default writes mathematics, which is shown as text here
        axes.yaxis.set_minor_formatter(LogFormatter())
        axes.autoscale(axis="y")


def _histogram(axes: Axes, series: Mapping[str, NDArray[np.float64]]) -> None:
    known = [values[np.isfinite(values)] for values in series.values()]
    edges = np.histogram_bin_edges(np.concatenate(known), bins=30)
    handles = [
        axes.stairs(np.histogram(values, edges)[0], edges, fill=True, color=colour(2 * index), alpha=0.75)
        for index, values in enumerate(known)
    ]
    _finish(axes, next(iter(series)) if len(series) == 1 else "", "count", handles, list(series))


def _series(axes: Axes, chart: Chart) -> None:
    (x, first), *others = chart.columns.items()
    series = {name: _floats(values) for name, values in others}
    y = next(iter(series)) if len(series) == 1 else ""
    if chart.kind in ("heatmap", "groups"):
        _heatmap(axes, first, series, is_categorical=chart.kind == "groups")
        axes.set_ylabel(one_line(x, 40))
        return
    series = dict(list(series.items())[: len(_COLOURS)])
    handles: list[Any] = []
    if chart.kind == "line":
        lines(axes, {name: Curve(_floats(first), values) for name, values in series.items()}, x, y)
    elif chart.kind == "scatter":
        kept = _evenly(len(first), _POINTS_AT_MOST)
        for index, values in enumerate(series.values()):
            handles.append(axes.scatter(_floats(first)[kept], values[kept], s=9, color=colour(index)))
        _finish(axes, x, y, handles, list(series))
    else:
        kept, height = _evenly(len(first), 3 * NAMED_AT_MOST), 0.8 / len(series)
        for index, values in enumerate(series.values()):
            starts = np.arange(len(kept)) - 0.4 + index * height
            handles.append(axes.barh(starts, values[kept], height, align="edge", color=colour(index)))
        name_rows(axes, [first[row] for row in kept], length=26)
        _finish(axes, y, x, handles, list(series), grid="x")


def _heatmap(
    axes: Axes, rows: Sequence[object], series: Mapping[str, NDArray[np.float64]], is_categorical: bool
) -> None:
    from matplotlib.colors import ListedColormap

    names = list(series)
    down, across = _evenly(len(rows), _POINTS_AT_MOST), _evenly(len(names), _POINTS_AT_MOST)
    values = np.column_stack([series[names[column]][down] for column in across])
    if is_categorical:
        shades = ListedColormap(_COLOURS)
        axes.imshow(values % shades.N, cmap=shades, vmin=-0.5, vmax=shades.N - 0.5, aspect="auto", interpolation="none")
        axes.vlines(np.arange(1, len(across)) - 0.5, -0.5, len(down) - 0.5, color="white", linewidth=1)
        for (row, column), value in np.ndenumerate(values) if max(values.shape) <= NAMED_AT_MOST else ():
            axes.text(column, row, f"{value:g}", color="white", fontsize=7, ha="center", va="center")
    else:
        axes.figure.colorbar(axes.imshow(values, aspect="auto", interpolation="none"), ax=axes)
    ticks = _evenly(len(across), 10)
    axes.set_xticks(
        ticks, [one_line(names[across[tick]], 16) for tick in ticks], rotation=90 * (max(map(len, names)) > 3)
    )
    name_rows(axes, [rows[row] for row in down])


def name_rows(axes: Axes, names: Sequence[object], length: int = 16, most: int = NAMED_AT_MOST) -> None:
    ticks = _evenly(len(names), most if len(names) <= most else 8)
    axes.set_yticks(ticks, [one_line(names[tick], length) for tick in ticks])
    axes.set_ylim(len(names) - 0.5, -0.5)
    grow(axes, 0.14 * max(len(ticks) - 12, 0))


def _finish(axes: Axes, x: str, y: str, handles: Sequence[Any], names: Sequence[str], grid: Any = "y") -> None:
    axes.set(xlabel=one_line(x, 48), ylabel=one_line(y, 36))
    if grid:
        axes.grid(axis=grid)
    if len(names) > 1 and any(handle is not None for handle in handles):
        labels = [one_line(name, 44) for name, handle in zip(names, handles, strict=True) if handle is not None]
        handles = [handle for handle in handles if handle is not None]
        columns = min(max(48 // (max(map(len, labels)) + 5), 1), len(labels), 5)
        axes.figure.legend(
            handles, labels, loc="outside upper center", ncols=columns, columnspacing=1, handlelength=1.7
        )
        grow(axes, 0.17 * max(-(-len(labels) // columns) - 2, 0))


def grow(axes: Axes, inches: float) -> None:
    figure: Any = axes.figure
    figure.set_figheight(figure.get_figheight() + inches)


def _evenly(count: int, limit: int) -> NDArray[np.int64]:
    """Up to `limit` positions, with the first and the last."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(np.int64)


def _floats(values: Any) -> NDArray[np.float64]:
    return np.asarray(values, dtype=np.float64)  # None becomes NaN, which is not drawn


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


_EDGES_AT_MOST = 2000
_IMAGES_AT_MOST = 20


def graph(axes: Axes, exhibit: Graph) -> None:
    """Nodes with no stated place stand on a circle. A heavier edge is thicker."""
    from matplotlib.collections import LineCollection

    count = len(exhibit.nodes)
    angles = np.pi / 2 - 2 * np.pi * np.arange(count) / count
    points = np.array(exhibit.places) if exhibit.places else np.column_stack([np.cos(angles), np.sin(angles)])
    at = dict(zip(exhibit.nodes, points, strict=True))
    edges = sorted(exhibit.edges, key=lambda edge: -abs(edge[2]))[:_EDGES_AT_MOST]
    heaviest = max((abs(weight) for *_, weight in edges), default=0) or 1
    widths = [0.4 + (1.4 if len(edges) <= 100 else 0.2) * abs(weight) / heaviest for *_, weight in edges]
    axes.add_collection(LineCollection([[at[a], at[b]] for a, b, _ in edges], linewidths=widths, colors="#8c959f"))
    axes.scatter(points[:, 0], points[:, 1], s=36 if count <= 50 else 6, color=colour(0), zorder=2)
    for name, (x, y) in at.items() if count <= 2 * NAMED_AT_MOST else ():
        away = np.array([x, y]) - points.mean(axis=0)
        right, up = away / (np.hypot(*away) or 1)
        across = "left" if right > 0.2 else "right" if right < -0.2 else "center"
        offset = {"xytext": (6 * right, 8 * up), "textcoords": "offset points"}
        axes.annotate(one_line(name, 14), (x, y), ha=across, va="center", fontsize=7.5, **offset)  # type: ignore[arg-type]
    axes.set_aspect("equal")
    axes.margins(0.08)
    axes.set_axis_off()


def images(axes: Axes, exhibit: Images) -> None:
    shown = list(exhibit.images.items())[:_IMAGES_AT_MOST]
    across = min(len(shown), 4 if len(shown) <= 12 else 5)
    figure, place = axes.figure, axes.get_subplotspec()
    assert place is not None
    grid = place.subgridspec(-(-len(shown) // across), across)
    axes.remove()
    for number, (name, rows) in enumerate(shown):
        panel = figure.add_subplot(grid[number])
        panel.imshow(rows, cmap="magma", vmin=0, interpolation="none")
        panel.set_title(one_line(name, 48 // across), fontsize=8, pad=2)
        panel.set_axis_off()


def tracks(axes: Axes, exhibit: Tracks) -> None:
    for index, (name, points) in enumerate(exhibit.paths.items()):
        axes.plot(*zip(*points, strict=True), color=colour(index), lw=1, marker="o", markevery=[0], ms=3)
        if len(exhibit.paths) <= NAMED_AT_MOST:
            axes.annotate(one_line(name, 12), points[0], xytext=(3, 3), textcoords="offset points", fontsize=7)
    if exhibit.marks:
        axes.plot(*zip(*exhibit.marks, strict=True), "kx", ms=6)
    axes.set_aspect("equal", adjustable="datalim")
    axes.set(xlabel=one_line(exhibit.unit, 40), ylabel=one_line(exhibit.unit, 36))


def tree(axes: Axes, exhibit: Tree) -> None:
    """Leaves down the side, and each merge at its height across."""
    from matplotlib.collections import LineCollection

    order = exhibit.order()
    at = {leaf: (0.0, float(row)) for row, leaf in enumerate(order)}
    lines = []
    for node, (first, second, height) in enumerate(exhibit.merges, start=len(exhibit.leaves)):
        lines.append([at[first], (height, at[first][1]), (height, at[second][1]), at[second]])
        at[node] = height, (at[first][1] + at[second][1]) / 2
    axes.add_collection(LineCollection(lines, linewidths=1.1, colors=colour(0)))
    axes.set_xlim(0, 1.04 * max((height for *_, height in exhibit.merges), default=0) or 1)
    axes.set_xlabel("distance")
    name_rows(axes, [exhibit.leaves[leaf] for leaf in order])


_OUTCOMES = {
    "replied": 0,
    "partial": 6,
    "late": 1,
    "dropped out": 3,
    "went offline": 5,
    "not needed": 9,
    "rejected": 4,
}
"""The index of each outcome's colour."""


def timeline(axes: Axes, rows: dict[str, int], visits: Sequence[list[Any]]) -> None:
    handles: dict[str, Any] = {}
    for outcome, index in _OUTCOMES.items():
        if own := [(rows[client], end - start, start) for client, start, end, its in visits if its == outcome]:
            heights, widths, starts = zip(*own, strict=True)
            handles[outcome] = axes.barh(heights, widths, 0.8, starts, color=colour(index), ec="white", lw=0.2)
    axes.set(xlabel="simulated seconds", ylabel="client")
    axes.set_xlim(left=0)
    name_rows(axes, list(rows))
    axes.figure.legend(
        list(handles.values()), list(handles), loc="outside upper center", ncols=3, columnspacing=1, handlelength=1
    )
