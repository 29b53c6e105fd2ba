"""The Python entry points."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from fedsim.common.errors import InputError, RunError, describe, import_optional
from fedsim.common.parts import Weights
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
    """Run a scenario, write its run folder, and return the finished run.

    Args:
        scenario: The path of a YAML file, the name of a shipped scenario, or a dict with the same keys. In a dict, a
            class or function can stand for its name.
        out: The run folder. By default a new folder under `runs/`.
        resume: Continue the run in `out` from its checkpoint. Without `out`, continue the scenario's latest run.
        overrides: Settings to change, as a dict of dotted keys or a list of "key=value".
        callbacks: `fedsim.Callback` objects, or names such as "tensorboard".
        report: Whether to write `report.html` and its figures.

    Raises:
        InputError: The scenario, a file or an argument is wrong.
        RunError: The run started and failed. Its checkpoint holds the last complete round.

    Examples:
        >>> import fedsim
        >>> run = fedsim.run({"data": "wine", "rounds": 5}, overrides={"strategy": "fedprox"}, report=False)
        >>> run.status, len(run.history)
        ('finished', 5)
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
    """Run every arm, grid point and seed of a scenario's `compare` block, and return the comparison.

    A run that fails does not stop the others. It is listed in the comparison's `failures`.

    Args:
        scenario: A path, a shipped name or a dict, as for `fedsim.run`.
        out: The folder for all the runs and tables. By default a new folder under `runs/`.
        resume: Run only what the folder lacks.
        redo: Resume, and restart the runs whose settings, data or code have changed.
        overrides: Settings to change, as a dict of dotted keys or a list of "key=value".
        shard: "I/N" runs only the I-th of N shares, counting from 1, for a job array on a cluster.
        callbacks: `fedsim.Callback` objects, or names such as "tensorboard".
        report: Whether to write `report.html` and its figures.

    Examples:
        >>> import fedsim
        >>> arms = {"FedAvg": {}, "FedProx": {"strategy": "fedprox"}}
        >>> scenario = {"data": "wine", "rounds": 2, "compare": {"arms": arms, "seeds": [0], "workers": 1}}
        >>> list(fedsim.compare(scenario, report=False).table["arm"])
        ['FedAvg', 'FedProx']
    """
    from fedsim.comparison.running import run_comparison

    path = None if out is None else Path(out)
    return run_comparison(read_document(scenario, overrides), path, resume, shard, callbacks, is_wanted(report), redo)


def load(folder: Folder) -> "Run | Comparison":
    """Open the folder of a run or a comparison, whether or not it has finished.

    Args:
        folder: A folder that `fedsim.run` or `fedsim.compare` wrote, in this release or an earlier one.

    Examples:
        >>> import fedsim
        >>> _ = fedsim.run({"data": "wine", "rounds": 2}, "first", report=False)
        >>> fedsim.load("first").rounds
        2
    """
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
    """Apply a run's preprocessing and model to new rows.

    Args:
        run: A `fedsim.Run`, or its folder.
        data: The new rows, in any form that `data.source` takes, such as a path, a DataFrame or an array.
        client: Use this client's personalised model in place of the global model.
        overrides: How to read the rows, such as `{"data.dates": "day-first"}`.
        explain: Add each row's most important features. The run's strategy must give explanations.
        top: How many features `explain` gives for a row.
        threshold: The probability from which a row is positive, or a rule such as "sensitivity=0.9" or "youden".
        mapping: Whose column names, units and codes the rows have: a site's name, a mapping's path, or "none".

    Returns:
        A row for each new row, in the same order. A classifier gives `prediction` and a probability for each class.

    Examples:
        >>> import fedsim, pandas
        >>> table = pandas.DataFrame({"dose": [n * 7 % 20 for n in range(200)]})
        >>> table["label"] = ["high" if dose > 9 else "low" for dose in table["dose"]]
        >>> run = fedsim.run({"data": {"source": table}, "model": "linear", "rounds": 5}, report=False)
        >>> list(fedsim.predict(run, pandas.DataFrame({"dose": [1, 18]}))["prediction"])
        ['low', 'high']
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


def client_weights(run: Run | Folder, client: str) -> Weights:
    """Load the weights that one client of a simulation was evaluated with, including its personal layers.

    Args:
        run: A finished `fedsim.Run`, or its folder.
        client: The client's name.

    Returns:
        The tensors by name, for your module's `load_state_dict`. Frozen tensors are left out.

    Examples:
        >>> import fedsim
        >>> run = fedsim.run({"data": "wine", "strategy": "fedper", "rounds": 2}, report=False)
        >>> run.model.load_state_dict(fedsim.client_weights(run, "0"))
        <All keys matched successfully>
    """
    return prediction.client_weights(run if isinstance(run, Run) else Run(Path(run)), str(client))


def export(
    run: Run | Folder,
    file: Folder,
    *,
    client: str | None = None,
    overrides: Overrides = (),
    threshold: float | str | None = None,
) -> str:
    """Write a run's preprocessing and model as one ONNX file. It needs the extra `onnx`.

    The file takes the columns that `fedsim.predict` takes, and gives the same predictions. It holds no site's mapping,
    so those columns must have the study's names, units and codes.

    Args:
        run: A `fedsim.Run`, or its folder.
        file: The file to write. Its name must end in `.onnx`.
        client: Export this client's personalised model in place of the global model.
        overrides: How the file reads its inputs, such as `{"data.dates": "day-first"}`.
        threshold: The probability from which a row is positive, or a rule such as "sensitivity=0.9" or "youden".

    Returns:
        A description of the file's inputs and outputs.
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
