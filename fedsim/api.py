"""The Python entry points."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from fedsim.common.errors import InputError, RunError, describe, import_optional
from fedsim.comparison.design import DESIGN, holds_comparison
from fedsim.engine import prediction
from fedsim.engine.observer import Callbacks, Observer, Watched
from fedsim.engine.run import run_document
from fedsim.engine.threshold import resolve_threshold
from fedsim.report import is_wanted
from fedsim.runtimes.runtime import Runtime
from fedsim.scenario.document import Document, Overrides, ScenarioSource, read_document
from fedsim.store.folder import FIGURES, REPORT
from fedsim.store.result import Run

if TYPE_CHECKING:
    import pandas

    from fedsim.comparison.result import Comparison

logger = logging.getLogger("fedsim")

Folder = str | os.PathLike[str]


def run(
    scenario: ScenarioSource,
    out: Folder | None = None,
    *,
    resume: bool = False,
    overrides: Overrides = (),
    callbacks: Callbacks = (),
    report: bool = True,
) -> Run:
    """Run a scenario: a path, a shipped name or a dict.

    `overrides` is a dict of dotted keys, or a list of "key=value". Raises InputError for bad input, and RunError
    if the run fails.
    """
    path = None if out is None else Path(out)
    return run_watched(read_document(scenario, overrides), path, resume, Watched(Observer(), callbacks), report)


def compare(
    scenario: ScenarioSource,
    out: Folder | None = None,
    *,
    resume: bool = False,
    redo: bool = False,
    overrides: Overrides = (),
    shard: str | None = None,
    callbacks: Callbacks = (),
    report: bool = True,
) -> "Comparison":
    """Run the arms, grid and seeds of a scenario's `compare` block. A run that fails is listed in `.failures`.

    `redo` resumes, and starts again those runs whose settings, data or code have changed.
    """
    from fedsim.comparison.running import run_comparison

    path = None if out is None else Path(out)
    return run_comparison(read_document(scenario, overrides), path, resume, shard, callbacks, is_wanted(report), redo)


def load(folder: Folder) -> "Run | Comparison":
    """Open the folder of a run or of a comparison."""
    if not holds_comparison(Path(folder)):
        return Run(Path(folder))
    from fedsim.comparison.result import Comparison

    return Comparison(Path(folder))


def predict(
    run: Run | Folder,
    data: Any,
    *,
    client: str | None = None,
    overrides: Overrides = (),
    explain: bool = False,
    top: int = 5,
    threshold: float | str | None = None,
    mapping: Folder | None = None,
) -> "pandas.DataFrame":
    """A run's predictions for new rows, which may come in any form that `data.source` takes.

    With `client`, they are those of that client's own model. `explain` adds each row's `top` features.
    `threshold` is the probability from which a row is positive, or a rule such as "sensitivity=0.9" or "youden".
    `mapping` says whose column names, units and codes the rows have: a site's name, a mapping's path, or "none".
    """
    import pandas

    opened, name = run if isinstance(run, Run) else Run(Path(run)), None if client is None else str(client)
    options = name, top if explain else None, threshold, None if mapping is None else str(mapping)
    columns = prediction.joined(prediction.predict(opened, data, overrides, *options))
    for header, cells in columns.items():
        # Beside a gap, pandas would make floats of whole numbers, which spoils a long id.
        if isinstance(cells, list) and set(map(type, cells)) == {int, type(None)}:
            columns[header] = pandas.array(cells)
    return pandas.DataFrame(columns)


def export(
    run: Run | Folder,
    file: Folder,
    *,
    client: str | None = None,
    overrides: Overrides = (),
    threshold: float | str | None = None,
) -> str:
    """Write a run's preprocessing and model as one ONNX file, and return a description of its inputs and outputs.

    The file takes the columns that `predict` takes, and gives the same predictions. It needs the extra `onnx`.
    It holds no site's mapping, so those columns have the study's names, units and codes.
    """
    for package in ("onnx", "onnxscript", "onnxruntime"):
        import_optional(package, "export", "onnx")
    from fedsim.engine.export.onnx_file import write_onnx

    opened, name = run if isinstance(run, Run) else Run(Path(run)), None if client is None else str(client)
    cut = None if threshold is None else resolve_threshold(opened, threshold)
    return write_onnx(prediction.restore_predictor(opened, overrides, name, None), Path(file).expanduser(), cut)


def run_watched(
    document: Document, out: Path | None, resume: bool, watched: Watched, report: bool, runtime: Runtime | None = None
) -> Run:
    if out and holds_comparison(out):
        raise InputError(f"{out}: its {DESIGN} shows that it holds a comparison. Choose another --out.")
    try:
        finished = run_document(document, out, resume, watched, runtime=runtime)
    except RunError:
        if watched.path and is_wanted(report):
            _try_to_report(watched.path)
        raise
    if is_wanted(report) and not all((finished.path / name).exists() for name in (REPORT, FIGURES)):
        _try_to_report(finished.path)
    return finished


def write_report(folder: Path) -> Path:
    """Build a folder's report, and a comparison's tables, from what is there now."""
    try:
        if holds_comparison(folder):
            from fedsim.comparison.result import LOCK, Comparison

            with FileLock(folder / LOCK):
                Comparison(folder).write()
        else:
            run = Run(folder)
            from fedsim.report.run_page import write_run_report

            write_run_report(run)
    except OSError as error:
        raise RunError(f"{folder}: cannot write the report: {error.strerror}. Check the disk and the folder.") from None
    return folder / REPORT


def _try_to_report(folder: Path) -> None:
    """The run's own outcome stands, whatever becomes of its report."""
    try:
        write_report(folder)
    except Exception as error:
        logger.warning("There is no report: %s. `fedsim report` tries again.", describe(error).rstrip("."))
