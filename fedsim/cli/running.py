"""A run in a terminal, simulated or deployed."""

from collections.abc import Sequence
from pathlib import Path

from fedsim.api import run_watched
from fedsim.cli import progress, results
from fedsim.engine.running import Coordinating
from fedsim.engine.watching import Watched
from fedsim.files import from_here
from fedsim.scenario.document import Document
from fedsim.store.folder import REPORT


def run_and_print(
    document: Document,
    out: Path | None,
    resume: bool,
    callbacks: Sequence[str],
    report: bool,
    coordinating: Coordinating | None = None,
) -> None:
    with progress.reporting() as observer:
        finished = run_watched(document, out, resume, Watched(observer, callbacks, coordinating), report)
    print(results.describe_run(finished))
    point_to_report(finished.path)


def point_to_report(folder: Path) -> None:
    if (path := folder / REPORT).is_file():
        print(f"Report: {from_here(path)}")
