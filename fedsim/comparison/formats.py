"""A table of text for a terminal, for Markdown and for LaTeX."""

import re
from collections.abc import Callable

from rich.cells import cell_len

from fedsim.common.exhibits import Table
from fedsim.report.wording import one_line

_MARKDOWN = str.maketrans({"<": "&lt;", ">": "&gt;", "&": "&amp;"} | {mark: f"\\{mark}" for mark in "\\`*_[]|$~"})
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*"}  # after \\, these would be read as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "…": r"\dots{}"}
)


def as_plain_text(table: Table) -> str:
    return "\n".join("  ".join(row).rstrip() for row in _aligned(table, str))


def as_markdown(table: Table, notes: list[str]) -> str:
    header, *rows = _aligned(table, _markdown)
    rule = ["-" * max(cell_len(name) - 1, 2) + (":" if place else "-") for place, name in enumerate(header)]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n".join([*lines, "", _markdown(_joined(table, notes)), ""])


def as_latex(table: Table, notes: list[str]) -> str:
    header, *rows = (" & ".join(row) + r" \\" for row in _aligned(table, _latex))
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{_latex(_joined(table, notes))}}}",
        r"\resizebox{\ifdim\width>\textwidth\textwidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join([*lines, ""])


def _markdown(text: str) -> str:
    return text.translate(_MARKDOWN)


def _latex(text: str) -> str:
    return re.sub(r"^-(?=\d)", "$-$", text.translate(_LATEX))


def _joined(table: Table, notes: list[str]) -> str:
    return " ".join(one_line(text, 2000) for text in (table.caption, *notes))


def _aligned(table: Table, escape: Callable[[str], str]) -> list[tuple[str, ...]]:
    """The header and the rows. The first column is flush left and the others flush right."""
    columns = []
    for place, (name, values) in enumerate(table.columns.items()):
        texts = [escape(one_line(value)) for value in (name, *values)]
        width = max(map(cell_len, texts))
        gaps = [" " * (width - cell_len(text)) for text in texts]
        columns.append([gap + text if place else text + gap for gap, text in zip(gaps, texts, strict=True)])
    return list(zip(*columns, strict=True))
