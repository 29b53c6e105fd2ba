"""A standing server. It keeps the sites' connections, and gives each study its turn once its sites agree to it."""

import logging
import socket
import threading
import time
from collections.abc import Sequence

from fedsim.common.files import from_here
from fedsim.deployment import kit, status_files
from fedsim.deployment.address import Address
from fedsim.deployment.dispatcher import Dispatcher, grouped
from fedsim.deployment.issuing import in_site_order
from fedsim.deployment.kit import Kit
from fedsim.deployment.server import check_credentials, serving
from fedsim.deployment.site_work import writing
from fedsim.deployment.standing.liaison import Liaison
from fedsim.deployment.standing.process import StudyProcess
from fedsim.deployment.standing.queue import OpenStudy, Queue
from fedsim.deployment.standing.readiness import Position
from fedsim.deployment.standing.running_study import RunningStudy
from fedsim.deployment.standing.study import SERVER_KEYS, Outcome, Study
from fedsim.deployment.standing.study_run import Turn, draw_report
from fedsim.deployment.status_files import ServerStatus, SiteStatus, StudyStatus
from fedsim.engine.observer import build_callbacks
from fedsim.store.folder import holds_checkpoint

logger = logging.getLogger("fedsim")

_TICK_SECONDS = 0.25
ABSENCE_SECONDS = 120.0
"""A study gives up its turn after a site that it needs has been missing for this long. It takes one more round of
epsilon to go on, which a short break in a connection should not cost."""
_MOST_CRASHES = 3


class StandingServer:
    def __init__(
        self, own: Kit, overrides: Sequence[str] = (), callbacks: Sequence[str] = (), has_reports: bool = True
    ) -> None:
        check_credentials(own)
        kit.check_overrides(overrides, SERVER_KEYS)
        build_callbacks(callbacks)
        self._kit, self._overrides, self._callbacks = own, tuple(overrides), tuple(callbacks)
        self._has_reports = has_reports
        self._running: RunningStudy | None = None
        self._closing: tuple[Study, Outcome, StudyProcess] | None = None
        """A study whose last report is being drawn."""
        self._is_connected: dict[str, bool] = {}

    def serve(self, listener: socket.socket, until: threading.Event | None = None) -> None:
        """The caller holds `status_files.running`."""
        with writing(self._kit.path), serving(self._kit, listener, self._kit.admitted) as self._link:
            logger.info("Listening on %s for the sites' connections.", Address(*listener.getsockname()[:2]))
            self._liaison = Liaison(self._kit, self._link.second_lane())
            self._of_the_work = Dispatcher(self._link, "")  # a site that answers a notice is not working
            self._queue = Queue(self._kit, self._liaison, self._overrides)
            try:
                while not (until and until.is_set()):
                    self._queue.read()
                    self._liaison.exchange(self._queue.entries_for, _TICK_SECONDS)
                    self._queue.judge()
                    self._advance()
                    self._write_status()
            finally:
                for process in filter(None, [self._running, self._closing and self._closing[2]]):
                    process.stop()

    def _advance(self) -> None:
        if self._running:
            self._watch(self._running)
        elif self._closing:
            if self._closing[2].exit_code is not None:
                (study, outcome, _), self._closing = self._closing, None
                self._end(study, outcome)
        elif done := next((each for each in self._queue.studies if each.roster and _has_finished(each.study)), None):
            self._close(done, Outcome(state="finished", sites=done.words))  # also after a kill at its very end
        elif ready := [each for each in self._queue.studies if each.readiness.state == "ready"]:
            self._start(min(ready, key=lambda each: each.pauses))

    def _start(self, study: OpenStudy) -> None:
        _, sites, newcomers = study.readiness
        overrides = (*self._overrides, *study.submission.overrides)
        turn = Turn(study.study, study.submission.server_rows, sites, newcomers, overrides, self._callbacks)
        action = "goes on" if study.roster else "begins"
        logger.info("Study %s %s, with %s.", study.study.name, action, ", ".join(sites))
        study.revisions = self._queue.revisions(study)
        self._queue.running, self._running = study, RunningStudy(turn, self._link, self._has_reports)

    def _watch(self, running: RunningStudy) -> None:
        study = self._queue.running
        assert study
        is_open = any(each is study for each in self._queue.studies)  # else it is cancelled, or has changed
        if not running.has_ended and is_open and not self._lacks_sites(study, running.turn):
            running.has_newcomers = not {*study.readiness.newcomers} <= {*running.turn.newcomers}
            running.keep_report()
            return
        has_crashed = running.has_ended and running.ending is None
        running.stop()
        ending, self._running = running.ending, None
        stops = dict(ending.stops) if ending else {}
        # A site that could not join stays out while the study goes on.
        self._queue.turn_has_ended(study.stops | stops)
        study.crashes += has_crashed
        study.pauses += not stops.keys() <= {*running.turn.newcomers}
        if is_open and ending and ending.error:
            self._close(study, Outcome(state="failed", error=ending.error, sites=study.words))
        elif is_open and study.crashes >= _MOST_CRASHES:
            error = f"its process has died {_MOST_CRASHES} times, as it does if memory runs out."
            self._close(study, Outcome(state="failed", error=error, sites=study.words))
        elif not (_has_finished(study.study) or running.has_newcomers):
            logger.info("Study %s %s.", study.study.name, "is paused" if is_open else "has been stopped")

    def _lacks_sites(self, study: OpenStudy, turn: Turn) -> bool:
        """Until a site has agreed with the others on the data, no quorum stands in for it."""

        def position(site: str) -> Position:
            contact = self._liaison.contacts.get(site)
            is_away = contact and contact.missing_since and time.monotonic() - contact.missing_since > ABSENCE_SECONDS
            is_out = study.positions.get(site) in (None, Position.REFUSES, Position.ABSTAINS)
            return Position.ABSENT if is_away or is_out else Position.READY

        positions = {site: position(site) for site in (*turn.sites, *turn.newcomers)}
        agreed = study.roster.sites if study.roster else []
        if any(own is Position.ABSENT for site, own in positions.items() if site not in agreed):
            return True
        return bool(agreed) and study.needs.readiness(positions, study.roster).state != "ready"

    def _close(self, study: OpenStudy, outcome: Outcome) -> None:
        """A study counts as ended only once its report is there."""
        if self._has_reports and holds_checkpoint(study.study.results):
            self._closing = study.study, outcome, StudyProcess(draw_report, study.study.results, True)
        else:
            self._end(study.study, outcome)

    def _end(self, study: Study, outcome: Outcome) -> None:
        self._queue.end(study, outcome)
        if outcome.state == "finished":
            logger.info("Study %s has finished. Its results are in %s", study.name, from_here(study.results))

    def _write_status(self) -> None:
        status = ServerStatus()
        for site in in_site_order(list(self._liaison.contacts)):
            stances, presence = self._liaison.contacts[site].stances, self._of_the_work.presence_of(site)
            status.sites[site] = SiteStatus(presence=presence, data=stances.data, epsilon=stances.epsilon)
        for each in self._queue.studies:
            is_at_work = self._queue.is_running(each) or (self._closing and self._closing[0] == each.study)
            state = "running" if is_at_work else each.readiness.state
            status.studies[each.study.name] = StudyStatus(state=state, sites=each.words)
        status_files.write(self._kit.path / kit.RUNS / status_files.STATUS, status)
        self._say_who_is_there({name: site.presence != "missing" for name, site in status.sites.items()})

    def _say_who_is_there(self, is_connected: dict[str, bool]) -> None:
        if is_connected != self._is_connected:
            words = {name: "connected" if is_there else "missing" for name, is_there in is_connected.items()}
            logger.info("%s", grouped(words))
        self._is_connected = is_connected


def _has_finished(study: Study) -> bool:
    return status_files.finished_summary(study.results) is not None
