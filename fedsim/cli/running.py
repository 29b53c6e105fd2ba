"""A run in a terminal, simulated or deployed."""

from collections.abc import Sequence
from pathlib import Path

from fedsim.api import run_watched
from fedsim.cli import progress, results
from fedsim.common.files import from_here
from fedsim.engine.observer import Watched
from fedsim.runtimes.runtime import Runtime
from fedsim.scenario.document import Document
from fedsim.store.folder import REPORT


def run_and_print(
    document: Document,
    out: Path | None,
    resume: bool,
    callbacks: Sequence[str],
    report: bool,
    runtime: Runtime | None = None,
) -> None:
    with progress.reporting() as observer:
        finished = run_watched(document, out, resume, Watched(observer, callbacks), report, runtime)
    print(results.describe_run(finished))
    point_to_report(finished.path)


def point_to_report(folder: Path) -> None:
    if (path := folder / REPORT).is_file():
        print(f"Report: {from_here(path)}")
