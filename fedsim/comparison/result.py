"""A comparison, read back from its folder."""

from functools import cached_property
from pathlib import Path

import pandas

from fedsim.common.files import write_atomically
from fedsim.comparison import tables
from fedsim.comparison.analysis import Analysis
from fedsim.comparison.design import Design
from fedsim.comparison.paper_table import paper_table
from fedsim.comparison.tables import as_markdown, as_plain_text
from fedsim.report.wording import one_line
from fedsim.store.folder import FIGURES, REPORT, write_csv
from fedsim.store.result import Run, framed

RUNS, TABLE, MARKDOWN, LATEX, SITES = "compare.csv", "table.csv", "table.md", "table.tex", "sites.csv"
FOLDS, SEARCH = "folds.csv", "search.csv"
FILES = RUNS, TABLE, MARKDOWN, LATEX, SITES, FOLDS, SEARCH, REPORT, FIGURES
LOCK = "cells/lock"


class Comparison:
    """The results of a comparison, as `fedsim.compare` and `fedsim.load` return them.

    It covers the runs that had finished when it was opened. Printing it gives the table, and a notebook shows the
    report.

    Args:
        path: The comparison's folder.
        failures: The error of each failed run. Default: the errors that the runs' folders hold.

    Attributes:
        path: The folder, as an absolute path.
        runs: Each finished `Run`, keyed by the `folder` column of `cells`.
        failures: The error of each failed run, keyed by its arm, grid values and seed.
    """

    def __init__(self, path: Path, failures: dict[str, str] | None = None) -> None:
        self.path = path.absolute()
        self._analysis = analysis = Analysis(self.path, Design.read(self.path))
        self.runs: dict[str, Run] = analysis.finished
        labels = {cell.folder: cell.label for cell in analysis.design.cells}
        stored = {labels[name]: run.summary["error"] for name, run in analysis.runs.items() if "error" in run.summary}
        self.failures: dict[str, str] = stored if failures is None else failures

    @cached_property
    def table(self) -> pandas.DataFrame:
        """table.csv, with a row for each arm."""
        return pandas.DataFrame(tables.arm_rows(self._analysis))

    @cached_property
    def cells(self) -> pandas.DataFrame:
        """compare.csv, with a row for each run."""
        return pandas.DataFrame(tables.run_rows(self._analysis))

    @cached_property
    def sites(self) -> pandas.DataFrame:
        """sites.csv, with a row for each client and arm."""
        return pandas.DataFrame(tables.site_rows(self._analysis))

    @cached_property
    def folds(self) -> pandas.DataFrame:
        """folds.csv, with a row for each arm and metric. It is empty without `compare.folds`."""
        return pandas.DataFrame(tables.fold_rows(self._analysis))

    @cached_property
    def search(self) -> pandas.DataFrame:
        """search.csv, with a row for each trial. It is empty without `compare.search`."""
        return pandas.DataFrame(tables.search_rows(self._analysis))

    def write(self, report: bool = True) -> None:
        """Write the tables into the comparison's folder again.

        Args:
            report: Whether to write report.html too.
        """
        analysis = self._analysis
        table, notes = tables.readable_table(analysis), tables.notes(analysis)
        write_csv(self.path / RUNS, tables.run_rows(analysis))
        write_csv(self.path / TABLE, tables.arm_rows(analysis))
        write_csv(self.path / SITES, list(tables.site_rows(analysis)))
        if analysis.design.folds:
            write_csv(self.path / FOLDS, list(tables.fold_rows(analysis)))
        if analysis.design.attempts:
            write_csv(self.path / SEARCH, tables.search_rows(analysis))
        write_atomically(self.path / MARKDOWN, as_markdown(table, notes).encode())
        write_atomically(self.path / LATEX, paper_table(analysis, self.path.name).encode())
        (self.path / REPORT).unlink(missing_ok=True)
        if report:
            from fedsim.comparison.page import write_comparison_report

            write_comparison_report(analysis, self.path)

    def __repr__(self) -> str:
        table = tables.readable_table(self._analysis)
        verdict, *remarks = (
            one_line(text, 2000)
            for text in (tables.verdict(self._analysis), table.caption, *tables.notes(self._analysis))
        )
        return "\n".join([verdict, "", as_plain_text(table), "", *remarks])

    def _repr_html_(self) -> str:
        return framed(self.path / REPORT) or self.table.to_html(index=False)
