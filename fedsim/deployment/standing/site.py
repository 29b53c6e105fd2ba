"""A standing site. It keeps the connection, the log and the budget, and lets a study work only while it is approved."""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from fedsim.common.errors import InputError, wording_of
from fedsim.common.parts import Parts
from fedsim.common.version import __version__
from fedsim.deployment import kit, status_files, wire
from fedsim.deployment.budget import Budget
from fedsim.deployment.connection import Connection
from fedsim.deployment.kit import Kit
from fedsim.deployment.limits import Limits
from fedsim.deployment.site_work import logged, writing
from fedsim.deployment.standing import consent, site_process
from fedsim.deployment.standing.inbox import Inbox, warn_once
from fedsim.deployment.standing.judge import Judge
from fedsim.deployment.standing.notices import NOTICE, Notice, Stance, Stances
from fedsim.deployment.standing.offers import Offering
from fedsim.deployment.standing.reviewing import with_hint
from fedsim.deployment.standing.spending import Spending
from fedsim.deployment.standing.study import Study
from fedsim.deployment.standing.worker import Abandoned, Crashed, Outdated, Worker
from fedsim.deployment.transport.envelopes import Envelope
from fedsim.deployment.wire import Order, Receipt

logger = logging.getLogger("fedsim")

_ATTEMPTS = 2


@dataclass(frozen=True)
class _Working:
    study: Study
    worker: Worker
    limits: Limits
    is_current: Callable[[], bool]
    """Whether all that the site had allowed when the process started still holds."""


class StandingSite:
    def __init__(self, own: Kit, offering: Offering) -> None:
        self._offering, self._runs = offering, own.path / kit.RUNS
        self._inbox, self._judge = Inbox(own), Judge(own, offering)
        self._working: _Working | None = None
        self._spending = Spending(own)

    def serve(self, connection: Connection, until: threading.Event | None = None) -> None:
        """The caller holds `status_files.running`."""
        self._connection = connection
        with writing(self._runs), connection.alive(partial(status_files.note_heard, self._runs)):
            try:
                while not (until and until.is_set()):
                    envelope, send = connection.receive()
                    with suppress(Abandoned):
                        send(self._answer(envelope), True)
            finally:
                self._stop_work()

    def _answer(self, envelope: Envelope) -> Envelope:
        try:
            order = wire.head_of(envelope)
            if order.version != __version__:
                return self._mismatch(f"the server has fedsim {order.version[:20]!r}, and this site {__version__}")
            notice = None
            if order.task == NOTICE:
                notice = Notice.model_validate(wire.unseal(Order, envelope).parts.get(NOTICE))
        except ValueError:
            return self._mismatch("it cannot read the server's messages")
        if notice is None:
            return self._answer_order(order, envelope)
        return wire.seal(Receipt(), {NOTICE: self._answer_notice(notice, envelope).model_dump()})

    def _mismatch(self, cause: str) -> Envelope:
        warn_once(f"This site takes part in nothing, because {cause}. Install the same fedsim on both.")
        time.sleep(1)  # a server may ask again at once
        return wire.seal(Receipt(error="mismatch"), {})

    # What the site says of each study.

    def _answer_notice(self, notice: Notice, envelope: Envelope) -> Stances:
        working = self._working
        if working and (self._inbox.ends_or_changes(working.study, notice) or not working.is_current()):
            self._stop_work()
        stances = Stances(
            data=[name for name in self._offering.offers if name],
            epsilon=self._spending.epsilon(is_working=self._working is not None),
        )
        stances.studies, stances.wanted = self._inbox.take(notice, envelope.blocks)
        studies = [study for study in self._inbox.open() if study.name not in stances.studies]
        due: dict[str, float] = {}
        for study in studies:
            with suppress(InputError):  # it is met again below
                # A study that is working has loaded its rows, and a newer file does not concern it.
                if not self._is_working(study) and (since := self._judge.review_due_since(study)) is not None:
                    due[study.name] = since
        # One review for each notice, so that many new studies do not hold up the one that runs.
        reviewed = min(due, key=due.__getitem__, default=None)
        for study in studies:
            is_put_off = study.name in due and study.name != reviewed
            stances.studies[study.name] = (
                Stance(answer="waiting") if is_put_off else self._stance(study, study.name in due)
            )
        if not (due or stances.wanted):
            (self._runs / consent.CAUGHT_UP).touch()
        return stances

    def _stance(self, study: Study, reviews: bool) -> Stance:
        try:
            return self._judge.stance(study, reviews)
        except InputError as error:  # one of the study's own files is damaged
            warn_once(f"Study {study.name} cannot run here: {error}")
            return Stance(answer="unable", digest=study.digest)

    # The work of the study that runs.

    def _is_working(self, study: Study) -> bool:
        return self._working is not None and self._working.study == study

    def _answer_order(self, order: Order, envelope: Envelope) -> Envelope:
        study = next((study for study in self._inbox.open() if study.digest == order.fingerprint), None)
        if study is None:
            time.sleep(1)  # a server with a scenario of its own asks again at once
            return logged(self._runs, order, Receipt(error="refused"), {})
        try:
            receipt, parts = self._work(study, envelope)
        except (InputError, sqlite3.Error) as error:  # the site's own ledger or records
            warn_once(f"Study {study.name} has stopped here: {wording_of(error)}")
            receipt, parts = Receipt(error="lost"), {}
        if receipt.error in wire.STOPPING and self._is_working(study):
            self._stop_work()
        return logged(self._runs, order, receipt, parts, study=study.name)

    def _work(self, study: Study, envelope: Envelope) -> tuple[Receipt, Parts]:
        crashes = 0
        while crashes < _ATTEMPTS:
            if not (working := self._started(study)):
                return Receipt(error="refused"), {}
            charge = Budget(self._runs, working.limits).charge
            try:
                message, receipt, parts = working.worker.answer(envelope, charge, self._connection.is_withdrawn)
            except Outdated:  # the work is done again, if the site still agrees to it
                continue
            except Crashed as error:
                crashes += 1
                self._stop_work()
                _note_problem(study, f"its process failed: {error}.")
                continue
            _note_problem(study, with_hint(message.problem, working.limits))
            if message.progress.round:
                status_files.write(study.folder / status_files.PROGRESS, message.progress)
            return receipt, parts
        return Receipt(error="crashed"), {}

    def _started(self, study: Study) -> _Working | None:
        """The study's process, if the site agrees to the study at this moment."""
        if self._working and self._working.study == study and self._working.is_current():
            return self._working
        self._stop_work()
        is_current, is_due = self._judge.as_things_stand(study), self._judge.review_due_since(study) is not None
        if self._judge.stance(study, is_due).answer == "ready":
            reviewer = self._judge.reviewer(study)
            if is_current():
                study.results.mkdir(parents=True, exist_ok=True, mode=0o700)
                worker = Worker(site_process.answer_orders, reviewer.job(), is_current)
                self._working = _Working(study, worker, reviewer.limits, is_current)
        return self._working

    def _stop_work(self) -> None:
        if self._working:
            self._working.worker.stop()
            self._working = None


def _note_problem(study: Study, problem: str) -> None:
    if (record := consent.record_of(study)).problem != problem:
        status_files.write(study.folder / consent.RECORD, record.model_copy(update={"problem": problem}))
        if problem:
            logger.warning("Study %s has stopped here: %s", study.name, problem)
