"""The commands and their exit codes. Each imports what it needs when it runs, so that --help is quick."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import fedsim
from fedsim.cli import deploy
from fedsim.cli.importing import importing
from fedsim.cli.options import (
    CallbackOption,
    ClientOption,
    NoReportOption,
    OverridesArgument,
    ReadingArgument,
    ScenarioArgument,
    ThresholdOption,
)
from fedsim.common.errors import InputError, RunError, describe
from fedsim.common.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(deploy.app, name="deploy")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"fedsim {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Federated learning from one YAML file. Start with: fedsim run noniid"""


@app.command()
def run(
    scenario: ScenarioArgument,
    overrides: OverridesArgument = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. [default: a new one under runs/]")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in that folder, or the latest.")] = False,
    callbacks: CallbackOption = None,
    no_report: NoReportOption = False,
) -> None:
    """Run a scenario and write its run folder."""
    from fedsim.report import is_wanted
    from fedsim.report.ahead import drawing_ahead
    from fedsim.scenario.document import read_document

    document = read_document(scenario, overrides or ())

    with drawing_ahead() if is_wanted(not no_report) else nullcontext():
        with importing():
            from fedsim.cli.progress import run_and_print

        run_and_print(document, out, resume, callbacks or (), not no_report)


@app.command()
def compare(
    scenario: ScenarioArgument,
    overrides: OverridesArgument = None,
    out: Annotated[Path | None, typer.Option(help="The folder for all runs. [default: a new one under runs/]")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Run only what that folder, or the latest, lacks.")] = False,
    redo: Annotated[
        bool, typer.Option("--redo", help="Resume, and start again the runs whose settings, data or code have changed.")
    ] = False,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run the I-th of N shares, counting from 1.")] = None,
    callbacks: CallbackOption = None,
    no_report: NoReportOption = False,
) -> None:
    """Run every arm, grid point and seed of a scenario, and make one table."""
    with importing():
        from fedsim.cli.progress import point_to_report

    comparison = fedsim.compare(
        scenario,
        out,
        resume=resume,
        redo=redo,
        overrides=overrides or (),
        shard=shard,
        callbacks=callbacks or (),
        report=not no_report,
    )
    print(comparison)
    point_to_report(comparison.path)
    if comparison.failures:
        label, error = next(iter(comparison.failures.items()))
        raise RunError(
            f"{len(comparison.failures)} of the runs failed, and --resume tries them again. {label}: {error}"
        )


@app.command()
def report(folder: Annotated[Path, typer.Argument(help="The folder of a run or a comparison.")]) -> None:
    """Build report.html again, also for a run that has not finished."""
    with importing():
        from fedsim.api import write_report

    print(f"Wrote {write_report(folder)}")


@app.command()
def check(scenario: ScenarioArgument, overrides: OverridesArgument = None) -> None:
    """Validate a scenario, load its data, try one training step and show the partition. Write nothing."""
    from fedsim.scenario.document import read_document

    document = read_document(scenario, overrides or ())

    with importing():
        from fedsim.cli import results

    if document.values.get("compare") is None:
        print(results.describe_federation(document.label, results.check_federation(document)))
        return

    from fedsim.comparison.running import check_comparison

    first, remarks = check_comparison(document)
    print(results.describe_federation(document.label, first), "", *remarks, sep="\n")


@app.command()
def predict(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    data: Annotated[str, typer.Argument(help="New rows, in any form that data.source takes.")],
    overrides: ReadingArgument = None,
    client: ClientOption = None,
    explain: Annotated[bool, typer.Option("--explain", help="Add each row's top features.")] = False,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many features --explain gives.")] = 5,
    threshold: ThresholdOption = None,
    mapping: Annotated[
        str | None, typer.Option(metavar="SITE", help="Read the rows through this site's mapping. Or: a file, none.")
    ] = None,
) -> None:
    """Apply a run's preprocessing and model to new rows, and print CSV."""
    import shutil
    import tempfile

    with importing():
        from fedsim.common.csv_text import csv_parts
        from fedsim.engine import prediction
        from fedsim.store.result import Run

    blocks = prediction.predict(
        Run(folder), data, overrides or (), client, top if explain else None, threshold, mapping
    )
    # A bad cell far down the file should leave no output that could pass for the whole.
    with tempfile.SpooledTemporaryFile(16 * 1024**2) as output:
        for number, columns in enumerate(blocks):
            output.writelines(map(str.encode, csv_parts(columns, with_header=not number)))
        output.seek(0)
        shutil.copyfileobj(output, sys.stdout.buffer)


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx", help="The file to write.")],
    overrides: ReadingArgument = None,
    client: ClientOption = None,
    threshold: ThresholdOption = None,
) -> None:
    """Write a run's preprocessing and model as one ONNX file that takes your own columns."""
    with importing():
        from fedsim import api

    print(api.export(folder, file, client=client, overrides=overrides or (), threshold=threshold))


@app.command("list")
def list_names(
    kind: Annotated[str | None, typer.Argument(help="One kind, such as strategies or scenarios.")] = None,
) -> None:
    """List the shipped scenarios, and the names that a scenario can use."""
    from fedsim.cli.listing import describe_names

    print(describe_names(kind))


@app.command()
def new(
    name: Annotated[str, typer.Argument(help="A shipped scenario, such as noniid.")],
    file: Annotated[Path | None, typer.Argument(help="The file to create. [default: NAME.yaml]")] = None,
) -> None:
    """Copy a shipped scenario to a file that you can edit."""
    from fedsim.scenario import shipped

    target = file or Path(f"{name.rpartition('/')[2]}.yaml")
    shipped.copy(name, target)
    print(f"Wrote {target}. Edit it, then give it to `fedsim run`.")


@app.command()
def schema() -> None:
    """Print the JSON Schema of scenarios, for completion in an editor."""
    import json

    from fedsim.scenario.json_schema import scenario_schema

    print(json.dumps(scenario_schema(), indent=1))


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a run as Ctrl-C does."""


def _terminate(number: int, frame: object) -> NoReturn:
    raise _Terminated


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, because a live progress bar stands in for it.
        print(record.getMessage(), file=sys.stderr)


def _collect_once() -> None:
    """On its way out, Python would walk through all of torch's objects several times."""
    if "triton" in sys.modules:  # it comes with torch for CUDA, and lists every object that is not freed as a leak
        gc.unfreeze()
        return
    gc.collect()
    gc.freeze()


def main() -> None:
    atexit.register(_collect_once)
    logger = logging.getLogger("fedsim")
    logger.addHandler(_Notes())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    signal.signal(signal.SIGTERM, _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a site's name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    vars(typer.core)["HAS_RICH"] = False  # else typer 0.20 escapes the brackets in its help, though it uses no markup
    command = typer.main.get_command(app)
    try:
        command.main(prog_name="fedsim")
    except SystemExit as stop:
        # typer answers Ctrl-C with a bare exit; the interrupt itself says where the run stands.
        interrupt = next((cause for cause in _causes(stop) if isinstance(cause, KeyboardInterrupt)), None)
        if interrupt is None:
            raise
        _fail(interrupt)
    except (KeyboardInterrupt, Exception) as error:
        _fail(error)


def _causes(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_causes(error.__context__)]


def _fail(error: BaseException) -> NoReturn:
    if os.environ.get("FEDSIM_DEBUG"):
        sys.excepthook(type(error), error, error.__traceback__)
    # An interrupt that lands in a library's import can come out as another error.
    error = next((cause for cause in _causes(error) if isinstance(cause, KeyboardInterrupt)), error)
    if isinstance(error, KeyboardInterrupt):
        code, message = 143 if isinstance(error, _Terminated) else 130, "Interrupted."
    elif isinstance(error, InputError | RunError):
        code, message = 2 if isinstance(error, InputError) else 1, f"Error: {error}"
    else:
        code, message = 1, f"Error: {describe(error)}. Set FEDSIM_DEBUG=1 to see where."
    print(message, *getattr(error, "__notes__", ()), file=sys.stderr)
    sys.exit(code)
