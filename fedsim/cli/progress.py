"""A run in a terminal, simulated or deployed: a live bar there, and plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import progress
from rich.console import Console

from fedsim.api import run_watched
from fedsim.cli import results
from fedsim.cli.results import shown
from fedsim.common.files import from_here
from fedsim.engine.observer import Observer, Watched
from fedsim.engine.scheduler import Record
from fedsim.report.wording import count
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.runtime import Runtime
from fedsim.scenario.document import Document
from fedsim.store.folder import REPORT

_LINES_PER_RUN = 10
_LONGEST_SILENCE = 10.0


class _Reporter(Observer):
    def __init__(self, bar: progress.Progress | None) -> None:
        self._bar = bar
        self._rounds = 0
        self._latest: Record = {}
        self._last_line = time.monotonic()
        self._main_metric = ""

    def started(self, federation: Federation, path: Path, rounds_done: int) -> None:
        settings, self._rounds = federation.settings, federation.settings.rounds
        self._main_metric = federation.client.model.task.main_metric
        action = f"Resuming {path} after round {rounds_done}" if rounds_done else f"Writing {path}"
        clients = count(len(federation.data.clients), "client")
        print(
            f"{action}: {settings.strategy.name} on {settings.data.source}, "
            f"{settings.clients_per_round} of {clients} a round, {count(self._rounds, 'round')}",
            file=sys.stderr,
        )
        if self._bar is not None:
            self._bar.add_task("", total=self._rounds, completed=rounds_done)
            self._bar.start()

    def round_ended(self, record: Record) -> None:
        number = record["round"]
        self._latest |= {name: record[name] for name in ("train_loss", "accuracy", self._main_metric) if name in record}
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=number, description=_in_a_line(self._latest))
            return
        is_milestone = number % max(self._rounds // _LINES_PER_RUN, 1) == 0 or number == self._rounds
        if is_milestone or time.monotonic() - self._last_line > _LONGEST_SILENCE:
            self._last_line = time.monotonic()
            metrics = _in_a_line({name: record.get(name) for name in self._latest})
            print(f"round {number}/{self._rounds}  {metrics}".rstrip(), file=sys.stderr, flush=True)


def _in_a_line(values: Record) -> str:
    return "  ".join(f"{name} {shown(value)}" for name, value in values.items() if value is not None)


@contextmanager
def reporting() -> Iterator[Observer]:
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _Reporter(None)
        return
    bar = progress.Progress(
        "round",
        progress.MofNCompleteColumn(),
        progress.BarColumn(bar_width=20),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        redirect_stdout=sys.stdout.isatty(),
    )
    try:
        yield _Reporter(bar)
    finally:
        if bar.live.is_started:
            bar.stop()


def run_and_print(
    document: Document,
    out: Path | None,
    resume: bool,
    callbacks: Sequence[str],
    report: bool,
    runtime: Runtime | None = None,
) -> None:
    with reporting() as observer:
        finished = run_watched(document, out, resume, Watched(observer, callbacks), report, runtime)
    print(results.describe_run(finished))
    if outputs := [name for name in finished.details.get("outputs", ()) if (finished.path / name).exists()]:
        print(f"The method also wrote {', '.join(outputs)}.")
    point_to_report(finished.path)


def point_to_report(folder: Path) -> None:
    if (path := folder / REPORT).is_file():
        print(f"Report: {from_here(path)}")
