"""One figure as SVG for the page and as PDF for a paper."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from fontTools.subset import Options
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# One column of a paper, which is also what a phone's screen holds at full size.
_INCHES = 3.5, 2.7
_STYLE: dict[Any, Any] = {
    "font.size": 8.5,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e4e8ec",
    "lines.linewidth": 1.3,
    "text.parse_math": False,  # a label such as $x_1$ is text
    "svg.fonttype": "none",
    "svg.hashsalt": "fedsim",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}


def render(draw: Callable[[Axes], None]) -> tuple[str, bytes]:
    """The same data gives the same bytes, whatever the user's own matplotlib settings."""
    svg, pdf = io.StringIO(), io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(_INCHES, layout="constrained")
        draw(figure.add_subplot())
        with _embedding_only_glyphs():
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        figure.set_layout_engine("none")
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    text = svg.getvalue()
    # Every figure numbers its groups alike, and a page may use an id only once.
    return re.sub(r'<g id="[^"]*"', "<g", text[text.index("<svg") :]), pdf.getvalue()


@contextmanager
def _embedding_only_glyphs() -> Iterator[None]:
    """A PDF places each glyph itself. Cutting down the font's tables for that would take a third of a figure's time."""
    usual = Options._drop_tables_default
    Options._drop_tables_default = [*usual, "GDEF", "GPOS", "GSUB", "MATH", "kern"]
    try:
        yield
    finally:
        Options._drop_tables_default = usual
