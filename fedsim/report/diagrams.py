"""Graphs, trees and images."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from fedsim.common.exhibits import Graph, Images, Tracks, Tree
from fedsim.report.charts import NAMED_AT_MOST, colour, name_rows
from fedsim.report.wording import one_line

_EDGES_AT_MOST = 2000
_IMAGES_AT_MOST = 20


def graph(axes: Axes, exhibit: Graph) -> None:
    """Nodes with no stated place stand on a circle. A heavier edge is thicker."""
    count = len(exhibit.nodes)
    angles = np.pi / 2 - 2 * np.pi * np.arange(count) / count
    places = np.array(exhibit.places) if exhibit.places else np.column_stack([np.cos(angles), np.sin(angles)])
    at = dict(zip(exhibit.nodes, places, strict=True))
    edges = sorted(exhibit.edges, key=lambda edge: -abs(edge[2]))[:_EDGES_AT_MOST]
    heaviest = max((abs(weight) for *_, weight in edges), default=0) or 1
    widths = [0.4 + (1.4 if len(edges) <= 100 else 0.2) * abs(weight) / heaviest for *_, weight in edges]
    axes.add_collection(LineCollection([[at[a], at[b]] for a, b, _ in edges], linewidths=widths, colors="#8c959f"))
    axes.scatter(places[:, 0], places[:, 1], s=36 if count <= 50 else 6, color=colour(0), zorder=2)
    for name, (x, y) in at.items() if count <= 2 * NAMED_AT_MOST else ():
        away = np.array([x, y]) - places.mean(axis=0)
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
    for place, (name, points) in enumerate(exhibit.paths.items()):
        axes.plot(*zip(*points, strict=True), color=colour(place), lw=1, marker="o", markevery=[0], ms=3)
        if len(exhibit.paths) <= NAMED_AT_MOST:
            axes.annotate(one_line(name, 12), points[0], xytext=(3, 3), textcoords="offset points", fontsize=7)
    if exhibit.marks:
        axes.plot(*zip(*exhibit.marks, strict=True), "kx", ms=6)
    axes.set_aspect("equal", adjustable="datalim")
    axes.set(xlabel=one_line(exhibit.unit, 40), ylabel=one_line(exhibit.unit, 36))


def tree(axes: Axes, exhibit: Tree) -> None:
    """Leaves down the side, and each merge at its height across."""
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
