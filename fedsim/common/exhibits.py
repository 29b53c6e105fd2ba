"""What a method adds to its report. It is plain data, so a report needs none of the method's code."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, get_args

from fedsim.common.csv_text import csv_text

Cell = str | float | None
"""One value in a table: text, a number, or None for an empty cell."""
ChartKind = Literal["line", "scatter", "bar", "heatmap", "groups", "histogram"]


class Exhibit:
    """The base class of the tables, charts and notes that a method's `report` hook adds to `report.html`.

    An exhibit is plain data, so a report can be rebuilt without the method's code. A subclass keeps each constructor
    argument as an attribute of the same name, in JSON's types.
    """

    def __init__(self, title: str, caption: str = "") -> None:
        self.title, self.caption = str(title), str(caption)


class Note(Exhibit):
    """A paragraph in the report.

    Args:
        text: Plain text.
        conclusion: Whether it opens the report and is printed when the run ends.
    """

    def __init__(self, text: str, conclusion: bool = False) -> None:
        self.text, self.conclusion = str(text), bool(conclusion)


class Table(Exhibit):
    """A table in the report.

    Args:
        title: Its heading in the report.
        columns: By name, a list, array or tensor of numbers or text. All have the same length.
        caption: A sentence under it.

    Examples:
        >>> import fedsim
        >>> fedsim.Table("Weights", {"site": ["north", "south"], "weight": [0.25, 0.75]}).rows
        [('north', 0.25), ('south', 0.75)]
    """

    def __init__(self, title: str, columns: Mapping[str, Iterable[Any]], caption: str = "") -> None:
        super().__init__(title, caption)
        self.columns = {str(name): [_as_cell(value) for value in values] for name, values in columns.items()}
        if len({len(values) for values in self.columns.values()}) != 1:
            raise ValueError(f"{title!r} needs at least one column, and columns of equal length")

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        """The cells, row by row."""
        return list(zip(*self.columns.values(), strict=True))

    def write_csv(self, path: Path) -> None:
        """Write the table as CSV. A spreadsheet will not run any of its text as a formula."""
        path.write_bytes(csv_text(self.columns, self.rows).encode())


class Chart(Table):
    """A chart in the report, drawn from a table.

    Args:
        title: Its heading in the report.
        columns: The first is the horizontal axis, or names the rows of a bar chart or heatmap. The others are drawn. A
            histogram draws every column.
        caption: A sentence under it.
        kind: `line`, `scatter`, `bar`, `heatmap`, `groups` or `histogram`.
        mark: A value of the horizontal axis at which to draw a line.
        log: Whether a line chart's vertical axis is logarithmic.

    Examples:
        >>> import fedsim
        >>> chart = fedsim.Chart("Drift", {"round": [1, 2, 3], "drift": [0.9, 0.4, 0.2]}, log=True)
    """

    def __init__(
        self,
        title: str,
        columns: Mapping[str, Iterable[Any]],
        caption: str = "",
        kind: ChartKind = "line",
        mark: float | None = None,
        log: bool = False,
    ) -> None:
        super().__init__(title, columns, caption)
        self.kind, self.mark, self.log = kind, None if mark is None else _finite(mark), bool(log)
        if kind not in get_args(ChartKind):
            raise ValueError(f"a chart's kind is one of {', '.join(get_args(ChartKind))}, not {kind!r}")
        numeric = list(self.columns.values())[kind in ("bar", "heatmap", "groups") :]
        is_enough = self.rows and (len(self.columns) >= 2 or kind == "histogram")
        if not is_enough or any(isinstance(value, str) for values in numeric for value in values):
            raise ValueError(f"{title!r} needs a first column, and at least one column of numbers to draw")


class Forest(Exhibit):
    """A forest plot: an estimate and its interval for each term.

    Args:
        title: Its heading in the report.
        terms: The name of each row.
        estimates: Each term's estimate.
        lows: The lower end of each interval.
        highs: The upper end of each interval.
        caption: A sentence under it.
        measure: The label of the axis, such as "odds ratio".
        are_ratios: Whether the axis is logarithmic, with its reference line at 1.
    """

    def __init__(
        self,
        title: str,
        terms: Iterable[str],
        estimates: Iterable[float | None],
        lows: Iterable[float | None],
        highs: Iterable[float | None],
        caption: str = "",
        measure: str = "",
        are_ratios: bool = False,
    ) -> None:
        super().__init__(title, caption)
        self.terms, self.measure, self.are_ratios = list(map(str, terms)), str(measure), bool(are_ratios)
        self.estimates, self.lows, self.highs = (list(map(_as_cell, values)) for values in (estimates, lows, highs))
        if not self.terms or {len(self.estimates), len(self.lows), len(self.highs)} != {len(self.terms)}:
            raise ValueError(f"{title!r} needs at least one term, each with an estimate and both ends of its interval")


class SurvivalCurves(Exhibit):
    """Survival curves with confidence bands.

    Args:
        title: Its heading in the report.
        curves: By name, the steps of a curve. A step is (time, rows at risk just before it, survival, low, high).
        caption: A sentence under it.
        axis: The label of the time axis.
    """

    def __init__(
        self, title: str, curves: Mapping[str, Iterable[Sequence[float]]], caption: str = "", axis: str = "time"
    ) -> None:
        super().__init__(title, caption)
        self.curves = {str(name): [list(map(_finite, step)) for step in steps] for name, steps in curves.items()}
        self.axis = str(axis)
        if not self.curves or any({len(step) for step in steps} != {5} for steps in self.curves.values()):
            raise ValueError(f"{title!r} needs at least one curve, each with steps of five numbers")


class Histogram(Exhibit):
    """A histogram of rows that are already counted. A bar's area is its share, so bins may differ in width.

    Args:
        title: Its heading in the report.
        edges: The bins' edges, in rising order.
        counts: The number of rows between each edge and the next.
        caption: A sentence under it.
    """

    def __init__(self, title: str, edges: Iterable[float], counts: Iterable[float], caption: str = "") -> None:
        super().__init__(title, caption)
        self.edges, self.counts = list(map(_finite, edges)), list(map(_finite, counts))
        if not self.counts or len(self.edges) != len(self.counts) + 1 or self.edges != sorted(set(self.edges)):
            raise ValueError(f"{title!r} needs rising edges, and a count between each and the next")


class Graph(Exhibit):
    """A weighted graph.

    Args:
        title: Its heading in the report.
        nodes: The nodes' names.
        edges: Each is (node, node, weight).
        caption: A sentence under it.
        places: An (x, y) position for each node. By default the nodes stand on a circle.
    """

    def __init__(
        self,
        title: str,
        nodes: Iterable[str],
        edges: Iterable[Sequence[Any]],
        caption: str = "",
        places: Iterable[Sequence[float]] = (),
    ) -> None:
        super().__init__(title, caption)
        self.nodes = [str(node) for node in nodes]
        self.edges = [(str(first), str(second), _finite(weight)) for first, second, weight in edges]
        self.places = [(_finite(x), _finite(y)) for x, y in places]
        ends = {node for edge in self.edges for node in edge[:2]}
        if not self.nodes or ends - set(self.nodes) or len(self.places) not in (0, len(self.nodes)):
            raise ValueError(f"{title!r} needs nodes, edges between them only, and a place for each or for none")


class Tracks(Exhibit):
    """Paths in a plane, with both axes at one scale. A dot marks the start of each.

    Args:
        title: Its heading in the report.
        paths: By name, a list of (x, y) points.
        caption: A sentence under it.
        marks: Points to draw as crosses.
        unit: The unit of both axes.
    """

    def __init__(
        self,
        title: str,
        paths: Mapping[str, Iterable[Sequence[float]]],
        caption: str = "",
        marks: Iterable[Sequence[float]] = (),
        unit: str = "",
    ) -> None:
        super().__init__(title, caption)
        self.paths = {str(name): [(_finite(x), _finite(y)) for x, y in points] for name, points in paths.items()}
        self.marks, self.unit = [(_finite(x), _finite(y)) for x, y in marks], str(unit)
        if not self.paths or not all(self.paths.values()):
            raise ValueError(f"{title!r} needs at least one path, each with at least one point")


class Tree(Exhibit):
    """A dendrogram.

    Args:
        title: Its heading in the report.
        leaves: The leaves' names.
        merges: Each is two node numbers and a height, as in the rows of scipy's `linkage`.
        caption: A sentence under it.
    """

    def __init__(self, title: str, leaves: Iterable[str], merges: Iterable[Sequence[float]], caption: str = "") -> None:
        super().__init__(title, caption)
        self.leaves = [str(leaf) for leaf in leaves]
        self.merges = [(int(merge[0]), int(merge[1]), _finite(merge[2])) for merge in merges]
        joined = sorted(node for merge in self.merges for node in merge[:2])
        is_in_order = all(max(merge[:2]) < node for node, merge in enumerate(self.merges, start=len(self.leaves)))
        if not self.leaves or joined != list(range(2 * len(self.leaves) - 2)) or not is_in_order:
            raise ValueError(f"{title!r} needs merges that join all its leaves into one tree")

    def order(self) -> list[int]:
        """The leaves' numbers, in an order in which no branches cross."""
        members = [[leaf] for leaf in range(len(self.leaves))]
        for first, second, _ in self.merges:
            members.append(members[first] + members[second])
        return members[-1]


class Images(Exhibit):
    """Small heat maps side by side.

    Args:
        title: Its heading in the report.
        images: By name, a matrix. Each is shaded from zero to its own largest value.
        caption: A sentence under it.
    """

    def __init__(self, title: str, images: Mapping[str, Iterable[Iterable[float]]], caption: str = "") -> None:
        super().__init__(title, caption)
        self.images = {str(name): [list(map(_finite, row)) for row in rows] for name, rows in images.items()}
        widths = [{len(row) for row in rows} for rows in self.images.values()]
        if not widths or any(len(found) != 1 or 0 in found for found in widths):
            raise ValueError(f"{title!r} needs at least one image, each with rows of equal length")


class Words(Exhibit):
    """Lines of text in which each word is highlighted by a weight. A negative weight has another colour.

    Args:
        title: Its heading in the report.
        lines: By name, a list of (word, weight).
        caption: A sentence under it.
    """

    def __init__(self, title: str, lines: Mapping[str, Iterable[Sequence[Any]]], caption: str = "") -> None:
        super().__init__(title, caption)
        self.lines = {str(name): [(str(word), _finite(by)) for word, by in words] for name, words in lines.items()}


_FORMS: dict[str, type[Exhibit]] = {
    form.__name__.lower(): form
    for form in (Note, Table, Chart, Forest, SurvivalCurves, Histogram, Graph, Tracks, Tree, Images, Words)
}


def stored(exhibit: Exhibit) -> dict[str, Any]:
    form = next(base for base in type(exhibit).__mro__ if base in _FORMS.values())
    return {"form": form.__name__.lower()} | vars(exhibit)


def restore(values: dict[str, Any]) -> Exhibit:
    form = values.get("form") or ("chart" if "kind" in values else "table")
    return _FORMS[form](**{name: value for name, value in values.items() if name != "form"})


def _finite(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{number} cannot be drawn")
    return number


def _as_cell(value: Any) -> Cell:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value) if math.isfinite(value) else None
    return None if value is None else str(value)
