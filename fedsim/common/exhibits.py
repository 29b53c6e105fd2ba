"""What a method adds to its report. It is plain data, so a report needs none of the method's code."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, get_args

from fedsim.common.csv_text import csv_text

Cell = str | float | None
ChartKind = Literal["line", "scatter", "bar", "heatmap", "groups", "histogram"]


class Exhibit:
    """A subclass keeps each constructor argument under its own name, in JSON's types."""

    def __init__(self, title: str, caption: str = "") -> None:
        self.title, self.caption = str(title), str(caption)


class Note(Exhibit):
    """A paragraph. One that is the `conclusion` opens the report."""

    def __init__(self, text: str, conclusion: bool = False) -> None:
        self.text, self.conclusion = str(text), bool(conclusion)


class Table(Exhibit):
    """Named columns of equal length. A column is a list, an array or a tensor of numbers or text."""

    def __init__(self, title: str, columns: Mapping[str, Iterable[Any]], caption: str = "") -> None:
        super().__init__(title, caption)
        self.columns = {str(name): [_as_cell(value) for value in values] for name, values in columns.items()}
        if len({len(values) for values in self.columns.values()}) != 1:
            raise ValueError(f"{title!r} needs at least one column, and columns of equal length")

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*self.columns.values(), strict=True))

    def write_csv(self, path: Path) -> None:
        """Text stays text in a spreadsheet, as in the run's own tables."""
        path.write_bytes(csv_text(self.columns, self.rows).encode())


class Chart(Table):
    """The first column is the horizontal axis, or names the rows of a bar chart or heatmap. The others are drawn.

    A histogram draws every column. `mark` is a line across the horizontal axis, and `log` scales a line chart's
    vertical one.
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
    """An estimate and its interval for each term. Ratios are drawn on a logarithmic axis, about 1."""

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
    """Named step curves with bands. A step is (time, rows at risk just before it, survival, low, high)."""

    def __init__(
        self, title: str, curves: Mapping[str, Iterable[Sequence[float]]], caption: str = "", axis: str = "time"
    ) -> None:
        super().__init__(title, caption)
        self.curves = {str(name): [list(map(_finite, step)) for step in steps] for name, steps in curves.items()}
        self.axis = str(axis)
        if not self.curves or any({len(step) for step in steps} != {5} for steps in self.curves.values()):
            raise ValueError(f"{title!r} needs at least one curve, each with steps of five numbers")


class Histogram(Exhibit):
    """Rows that are already counted, in bins of any widths. A bar's area is its share."""

    def __init__(self, title: str, edges: Iterable[float], counts: Iterable[float], caption: str = "") -> None:
        super().__init__(title, caption)
        self.edges, self.counts = list(map(_finite, edges)), list(map(_finite, counts))
        if not self.counts or len(self.edges) != len(self.counts) + 1 or self.edges != sorted(set(self.edges)):
            raise ValueError(f"{title!r} needs rising edges, and a count between each and the next")


class Graph(Exhibit):
    """An edge is two nodes and a weight. `places` gives each node an (x, y); without it they stand on a circle."""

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
    """Named paths of (x, y) points, with both axes at one scale. A dot starts each, and `marks` are crosses."""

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
    """A dendrogram. A merge is two node numbers and a height, as in the rows of scipy's `linkage`."""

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
    """Small heat maps side by side. Each is a named matrix, shaded from zero to its own largest value."""

    def __init__(self, title: str, images: Mapping[str, Iterable[Iterable[float]]], caption: str = "") -> None:
        super().__init__(title, caption)
        self.images = {str(name): [list(map(_finite, row)) for row in rows] for name, rows in images.items()}
        widths = [{len(row) for row in rows} for rows in self.images.values()]
        if not widths or any(len(found) != 1 or 0 in found for found in widths):
            raise ValueError(f"{title!r} needs at least one image, each with rows of equal length")


class Words(Exhibit):
    """Named lines of (word, weight). A word is highlighted by its weight, and a negative one in another colour."""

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
