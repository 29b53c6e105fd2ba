"""The parts of a report, and writing them as HTML and PDF."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from fedsim.common.exhibits import Cell, Table, Words
from fedsim.common.files import write_atomically
from fedsim.common.version import __version__
from fedsim.report import wording
from fedsim.report.ahead import render_all
from fedsim.store.folder import FIGURES, REPORT

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROWS_AT_MOST = 50


@dataclass(frozen=True)
class Figure:
    name: str
    """The stem of its PDF. It never holds a user's text as it is."""
    title: str
    caption: str
    draw: Callable[["Axes"], None]
    """It may be pickled for another process, which is quick only if it needs no more than `charts` and numpy."""


@dataclass(frozen=True)
class Listing:
    title: str
    text: str
    is_folded: bool = False


@dataclass(frozen=True)
class Section:
    title: str
    text: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()
    listings: Sequence[Listing] = ()
    words: Sequence[Words] = ()


@dataclass(frozen=True)
class Page:
    title: str
    lead: str
    """The result, in a sentence."""
    sections: list[Section]
    notes: Sequence[str] = field(default_factory=list)


def write_page(page: Page, folder: Path) -> Path:
    (folder / FIGURES).mkdir(exist_ok=True)
    drawings = {}
    figures = [figure for section in page.sections for figure in section.figures]
    for figure, (svg, pdf) in zip(figures, render_all([figure.draw for figure in figures]), strict=True):
        drawings[figure.name] = svg
        write_atomically(folder / FIGURES / f"{figure.name}.pdf", pdf)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["cell"] = _cell
    environment.filters["highlighted"] = _highlighted
    template = environment.from_string(resources.files("fedsim.report").joinpath("page.html").read_text("utf-8"))
    html = template.render(
        page=page, drawings=drawings, figures=FIGURES, rows_at_most=ROWS_AT_MOST, version=__version__
    )
    write_atomically(folder / REPORT, html.encode(errors="replace"))
    return folder / REPORT


def _highlighted(words: Sequence[tuple[str, float]]) -> list[tuple[str, str]]:
    """Each word with its background, which is strongest for the line's heaviest."""
    heaviest = max((abs(weight) for _, weight in words), default=0) or 1
    return [
        (word, f"{'#56b4e9' if weight < 0 else '#e69f00'}{round(220 * (abs(weight) / heaviest)):02x}")
        for word, weight in words[:ROWS_AT_MOST]
    ]


def _cell(value: Cell) -> str:
    return wording.one_line(value, 300) if isinstance(value, str) else wording.number(value)
