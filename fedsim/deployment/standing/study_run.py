"""A study's process at the server: an ordinary run, which reaches the sites through the server that stays up."""

import logging
import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, cast

from filelock import FileLock

from fedsim.common.errors import CODE_FAILURES, describe, wording_of
from fedsim.common.parts import Parts
from fedsim.core.replies import Failure
from fedsim.deployment import kit, status_files, wire
from fedsim.deployment.agreement import Agreement, with_newcomer
from fedsim.deployment.dispatcher import Dispatcher, Exit, SiteAnswer
from fedsim.deployment.server import ServerWithoutRows
from fedsim.deployment.standing.study import ROSTER, SERVER_KEYS, Roster, Study
from fedsim.deployment.transport.envelopes import Link
from fedsim.deployment.wire import Order
from fedsim.engine.observer import Observer, Watched
from fedsim.engine.run import run_document
from fedsim.engine.scheduler import Record
from fedsim.runtimes.federation import Federation
from fedsim.store.result import Run

logger = logging.getLogger("fedsim")

HAS_NEWCOMERS = "has_newcomers"
"""What the process may ask beside the methods of a `Link`."""
_LINE_SECONDS = 10.0


@dataclass(frozen=True)
class Turn:
    study: Study
    server_rows: Any
    sites: list[str]
    newcomers: list[str]
    overrides: tuple[str, ...]
    callbacks: tuple[str, ...]


class Ending(NamedTuple):
    """The last that the process says. With neither of these the study has finished, or can go on at once."""

    error: str = ""
    stops: Mapping[str, str] = {}
    """By site, why the study cannot go on for now."""


class _Paused(KeyboardInterrupt):
    """It leaves the run folder as Ctrl-C does."""

    def __init__(self, stops: Mapping[str, str]) -> None:
        self.stops = stops


class _Parent:
    """Each method is a call to the server that stays up."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: Any) -> Any:
            self._pipe.send((name, arguments))
            if isinstance(result := self._pipe.recv(), ValueError):
                raise result
            return result

        return call


class _PausingDispatcher(Dispatcher):
    def ask(
        self,
        orders: Mapping[str, tuple[Order, Parts]],
        needed: int,
        timeout: float = math.inf,
        tensor_bytes: int = 0,
        awaits_restarts: bool = False,
    ) -> dict[str, SiteAnswer]:
        """A site that has stopped needs its operator, and meanwhile other studies can run."""
        answers = super().ask(orders, needed, timeout, tensor_bytes)
        # The agreement on the data would ask again after any failure, and without end.
        stopping = Failure if any(order.task == wire.SUMMARISE for order, _ in orders.values()) else Exit
        stops = {site: answer.reason for site, answer in answers.items() if isinstance(answer, stopping)}
        if stops and sum(not isinstance(answer, Failure) for answer in answers.values()) < needed:
            raise _Paused(stops)
        return answers

    def _show(self, waiting_since: float) -> None:
        """The server that stays up says who comes and goes."""


class _StudyServer(ServerWithoutRows):
    def __init__(self, turn: Turn, link: Link) -> None:
        super().__init__(turn.study.as_kit(server_rows=turn.server_rows), [*turn.sites, *turn.newcomers])
        self._turn, self._link = turn, link

    def _reach(self, sites: list[str]) -> None:
        self.dispatcher = _PausingDispatcher(self._link, self._kit.fingerprint)

    def _with_newcomers(self, agreement: Agreement, sites: list[str]) -> Agreement:
        self._start(agreement.sites)
        for site in (site for site in sites if site in self._turn.newcomers):
            if (larger := with_newcomer(self.dispatcher, agreement, site)) is None:
                raise _Paused({site: "its preprocessing differs from that of the sites that began the study"})
            agreement = larger
            logger.info("Site %s joins study %s.", site, self._turn.study.name)
        return agreement

    def connect(self, federation: Federation, folder: Path) -> None:
        super().connect(federation, folder)
        roster = Roster(sites=self.dispatcher.sites, closed_because=_why_closed(federation))
        status_files.write(self._turn.study.folder / ROSTER, roster)


def _why_closed(federation: Federation) -> str | None:
    settings, spec = federation.settings, federation.spec
    reasons = {
        f"{Path(spec.name).name} needs the same sites from its first round to its last": not spec.takes_newcomers,
        "its noise and its epsilon were worked out for the sites that it began with": settings.privacy_level,
        "its secure aggregation was set up for the sites that it began with": settings.has_secure_sum,
        "it compares its rounds by their validation loss at the same sites": settings.evaluate.watches_validation,
        "its selection was set up for the sites that it began with": settings.selection,
        "its transforms were set up for the sites that it began with": settings.transforms,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class _Rounds(Observer):
    def __init__(self, name: str, parent: _Parent) -> None:
        self._name, self._parent = name, parent
        self._last_line = time.monotonic()

    def started(self, federation: Federation, path: Path, rounds_done: int) -> None:
        self._rounds = federation.settings.rounds

    def round_ended(self, record: Record) -> None:
        if time.monotonic() - self._last_line > _LINE_SECONDS:
            self._last_line = time.monotonic()
            logger.info("Study %s: round %s/%s", self._name, record["round"], self._rounds)
        if record["round"] < self._rounds and getattr(self._parent, HAS_NEWCOMERS)():
            raise _Paused({})


def run_study(pipe: Connection, turn: Turn) -> None:
    study, parent = turn.study, _Parent(pipe)
    try:
        with FileLock(study.kit.path / kit.RUNS / "study.lock"):  # that of a killed server may live a moment longer
            document = study.as_kit().document(turn.overrides, SERVER_KEYS)
            observer = Watched(_Rounds(study.name, parent), turn.callbacks)
            run_document(document, study.results, True, observer, None, _StudyServer(turn, cast(Link, parent)))
        ending = Ending()
    except _Paused as paused:
        ending = Ending(stops=paused.stops)
    except CODE_FAILURES as error:
        ending = Ending(wording_of(error))
    pipe.send(ending)


def draw_report(pipe: Connection, folder: Path, is_final: bool) -> None:
    from fedsim.report.run_page import write_run_report

    if not is_final:
        with suppress(AttributeError):  # the rounds come first, where the system can say so
            os.nice(10)
    try:
        write_run_report(Run(folder))
    except Exception as error:
        if is_final:
            logger.warning("There is no report: %s. `fedsim report` tries again.", describe(error).rstrip("."))
