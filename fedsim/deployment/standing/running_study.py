"""The server's hold on the study that runs: its process, its requests to the sites, and its report."""

import pickle
import threading
import time
from contextlib import suppress
from typing import Any

from fedsim.deployment.standing.process import StudyProcess
from fedsim.deployment.standing.study import stamps
from fedsim.deployment.standing.study_run import HAS_NEWCOMERS, Ending, Turn, draw_report, run_study
from fedsim.deployment.transport.envelopes import Link
from fedsim.store.folder import ROUNDS

_REPORT_SECONDS = 5.0
_WORK_PER_REPORT = 4
"""The next report waits for this many times as long as the last one took."""


class RunningStudy:
    def __init__(self, turn: Turn, link: Link, has_report: bool) -> None:
        self.turn, self.has_newcomers = turn, False
        self.ending: Ending | None = None
        """None also for a process that has died."""
        self._link, self._has_report = link, has_report
        self._process = StudyProcess(run_study, turn)
        self._relay = threading.Thread(target=self._pass_on_calls, daemon=True)
        self._relay.start()
        self._drawing: tuple[StudyProcess, float] | None = None
        self._drawn: object = ()
        self._report_due = time.monotonic() + _REPORT_SECONDS

    @property
    def has_ended(self) -> bool:
        return not self._relay.is_alive()

    def _pass_on_calls(self) -> None:
        with suppress(OSError):
            while content := self._process.received():
                if isinstance(said := pickle.loads(content), Ending):  # the coordinator's own process
                    self.ending = said
                    return
                self._process.pipe.send(self._called(*said))

    def _called(self, name: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return self.has_newcomers if name == HAS_NEWCOMERS else getattr(self._link, name)(*arguments)
        except ValueError as error:  # a site's reply cannot be read
            return error

    def keep_report(self) -> None:
        """In a process of its own, so that no round waits for a chart."""
        now, folder = time.monotonic(), self.turn.study.results
        if self._drawing and self._drawing[0].exit_code is not None:
            self._report_due = now + max(_REPORT_SECONDS, _WORK_PER_REPORT * (now - self._drawing[1]))
            self._drawing = None
        is_due = self._has_report and not self._drawing and now >= self._report_due
        if is_due and (rounds := stamps([folder / ROUNDS])) != self._drawn:
            self._drawing, self._drawn = (StudyProcess(draw_report, folder, False), now), rounds

    def stop(self) -> None:
        if self._drawing:
            self._drawing[0].stop()
        self._process.stop()
        self._relay.join(5)
        for site in (*self.turn.sites, *self.turn.newcomers):
            self._link.withdraw(site)
