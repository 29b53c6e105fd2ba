"""A standing site. It keeps the connection, the log and the budget, and lets a study work only while it is approved."""

import logging
import math
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

from fedsim.common.errors import InputError
from fedsim.common.files import from_here
from fedsim.common.parts import Parts
from fedsim.common.version import __version__
from fedsim.deployment import kit, sent_log, status_files, wire
from fedsim.deployment.budget import Budget
from fedsim.deployment.connection import Connection
from fedsim.deployment.kit import Kit
from fedsim.deployment.limits import Limits
from fedsim.deployment.site_work import logged, writing
from fedsim.deployment.standing import consent, site_process
from fedsim.deployment.standing.consent import DECISION, RECORD, REVIEW, Record, Review
from fedsim.deployment.standing.inbox import Inbox
from fedsim.deployment.standing.notices import NOTICE, Answer, Notice, Stance, Stances
from fedsim.deployment.standing.offers import Offering, mappings_in
from fedsim.deployment.standing.reviewing import Reviewer, covers, with_hint
from fedsim.deployment.standing.study import Study, stamps
from fedsim.deployment.standing.worker import Crashed, Withdrawn, Worker
from fedsim.deployment.status_files import PROGRESS, SiteProgress
from fedsim.deployment.transport.envelopes import Envelope
from fedsim.deployment.wire import Order, Receipt
from fedsim.report.wording import command

logger = logging.getLogger("fedsim")

_ATTEMPTS = 2
_EPSILON_SECONDS = 10.0


@dataclass(frozen=True)
class _Working:
    study: Study
    worker: Worker
    limits: Limits
    permission: object
    """What the site had allowed when the process started. It ends when that changes."""


class StandingSite:
    def __init__(self, own: Kit, offering: Offering) -> None:
        self._kit, self._offering = own, offering
        self._runs = own.path / kit.RUNS
        self._secret = secrets.token_hex(16)
        self._working: _Working | None = None
        self._epsilon: tuple[float, float | None] = -math.inf, None
        """When it was worked out, and its value."""
        self._warning = ""

    def serve(self, connection: Connection, until: threading.Event | None = None) -> None:
        """The caller holds `status_files.running`."""
        with writing(self._runs), connection.alive(partial(status_files.note_heard, self._runs)):
            self._inbox = Inbox(self._kit)
            try:
                while not (until and until.is_set()):
                    envelope, send = connection.receive()
                    send(self._answer(envelope), True)
            finally:
                self._stop_work()

    def _answer(self, envelope: Envelope) -> Envelope:
        try:
            order = wire.head_of(envelope)
            if order.version != __version__:
                raise InputError(f"the server has fedsim {order.version[:20]!r}, and this site {__version__}.")
            if order.task != NOTICE:
                return self._answer_order(order, envelope)
            notice = Notice.model_validate(wire.unseal(Order, envelope).parts.get(NOTICE))
        except (ValueError, InputError) as error:
            cause = error if isinstance(error, InputError) else "it cannot read the server's messages."
            self._warn(f"This site takes part in nothing, because {cause} Install the same fedsim on both.")
            time.sleep(1)  # a server may ask again at once
            return wire.seal(Receipt(error="mismatch"), {})
        return wire.seal(Receipt(), {NOTICE: self._answer_notice(notice, envelope).model_dump()})

    def _warn(self, text: str) -> None:
        if text != self._warning:
            logger.warning("%s", text)
        self._warning = text

    # What the site says of each study.

    def _answer_notice(self, notice: Notice, envelope: Envelope) -> Stances:
        if self._working and self._inbox.ends_or_changes(self._working.study, notice):
            self._stop_work()
        stances = Stances(data=[name for name in self._offering.offers if name], epsilon=self._spent())
        stances.studies = self._inbox.take(notice, envelope.blocks)
        may_review = True  # one for each notice, so that many new studies do not hold up the one that runs
        for study, digest in self._inbox.open():
            if study.name in stances.studies:
                continue
            if study.digest != digest:
                stances.wanted = stances.wanted or (study.name if self._inbox.lacks(study) else "")
                stances.studies[study.name] = Stance(answer="waiting")
            elif (is_due := self._needs_review(study)) and not may_review:
                stances.studies[study.name] = Stance(answer="waiting")
            else:
                stances.studies[study.name], may_review = self._stance(study), may_review and not is_due
        if may_review and not stances.wanted:
            (self._runs / consent.CAUGHT_UP).touch()
        return stances

    def _spent(self) -> float | None:
        since, epsilon = self._epsilon
        if time.monotonic() - since > _EPSILON_SECONDS:
            with suppress(InputError):
                spent = Budget(self._runs, self._limits()).epsilon()
                epsilon = spent if 0 < spent < math.inf else None
            self._epsilon = time.monotonic(), epsilon
        return epsilon

    def _limits(self) -> Limits:
        return Limits.read(self._kit.path / kit.LIMITS)

    def _permission(self, study: Study) -> object:
        own = [self._kit.path / kit.LIMITS, *mappings_in(self._kit), study.folder / DECISION]
        return study.digest, stamps(own)

    def _revision(self, study: Study) -> str:
        """The secret keeps the files' sizes from the server, and makes a restart count as a change."""
        data = stamps(path for offer in self._offering.offers.values() for path in offer.paths)
        return sha256(repr((self._secret, self._permission(study), data)).encode()).hexdigest()

    def _needs_review(self, study: Study) -> bool:
        """A study that is working has loaded its rows, and a newer file does not concern it."""
        review = consent.review_of(study)
        is_working = self._working and self._working.permission == self._permission(study)
        return self._is_wanted(study) and not (review and (is_working or review.revision == self._revision(study)))

    def _is_wanted(self, study: Study) -> bool:
        decision = consent.decision_on(study)
        return not decision or decision.is_approval or decision.digest != study.digest

    def _reviewer(self, study: Study, limits: Limits) -> Reviewer:
        decision = consent.decision_on(study)
        is_approved = bool(decision and decision.is_approval and decision.digest == study.digest)
        return Reviewer(study, limits, self._offering, is_approved)

    def _stance(self, study: Study) -> Stance:
        """It reviews the study if anything has changed, and records any new answer."""
        digest, revision, decision = study.digest, self._revision(study), consent.decision_on(study)
        if self._working and self._working.study == study and self._working.permission != self._permission(study):
            self._stop_work()
        answer: Answer
        try:
            reviewer = self._reviewer(study, self._limits())
            if is_new := self._needs_review(study):
                review = reviewer.review(digest, revision, partial(self._is_wanted, study))
                status_files.write(study.folder / REVIEW, review)
            answer, problem, by = self._judged(reviewer, consent.review_of(study))
        except InputError as error:  # the site's own limits or ledger
            answer, problem, by, is_new = "unable", str(error), "", False
        except Withdrawn:
            return Stance(answer="waiting")
        reason = decision.reason if decision and answer == "rejected" else ""
        self._note_answer(study, answer, problem, by, is_new)
        return Stance(answer=answer, digest=digest, reason=reason, revision=revision)

    def _judged(self, reviewer: Reviewer, review: Review | None) -> tuple[Answer, str, str]:
        """The answer, the problem behind it, and who has approved.

        Nothing that follows from the rows is told before an approval, or studies could be used to probe them.
        """
        study, limits, decision = reviewer.study, reviewer.limits, consent.decision_on(reviewer.study)
        if not self._is_wanted(study):
            return "rejected", "", ""
        if review is None:
            return "waiting", "", ""
        if review.refusal and review.refusal != "unable":
            return review.refusal, review.problem, ""
        problem = review.problem if review.refusal else self._over_budget(study, limits, review)
        if not (reviewer.is_approved or (decision is None and covers(limits.approve, review))):
            is_changed = decision and decision.is_approval and decision.digest != review.digest
            return "changed" if is_changed else "waiting", problem, ""
        by = "the operator" if reviewer.is_approved else kit.LIMITS
        return review.refusal or ("over-budget" if problem else "ready"), problem, by

    def _over_budget(self, study: Study, limits: Limits, review: Review) -> str:
        """Once a study has begun, each of its rounds is held to the budget as it comes."""
        budget, progress = Budget(self._runs, limits), status_files.read(study.folder / PROGRESS, SiteProgress)
        if not review.cost or (progress and progress.round) or budget.allows(review.cost, review.rounds):
            return ""
        epsilon = budget.epsilon(review.cost, review.rounds)
        return f"it would take this site's epsilon to {epsilon:.3g}, and max_epsilon is {limits.max_epsilon:g}."

    def _note_answer(self, study: Study, answer: Answer, problem: str, by: str, is_new: bool) -> None:
        """The problem with which a study's work stopped stands until the next review."""
        record = self._inbox.record(study)
        problem = problem or ("" if is_new or answer != record.answer else record.problem)
        changes = {"answer": answer, "digest": study.digest, "approved_by": by, "problem": problem}
        now = record.model_copy(update=changes)
        if now == record:
            return
        if by == kit.LIMITS and (record.approved_by, record.digest) != (by, now.digest):
            sent_log.append(self._runs, study=study.name, task="approve", by=by, digest=now.digest)
        if (record.answer, record.digest) != (answer, now.digest):
            sent_log.append(self._runs, study=study.name, task="answer", answer=answer, digest=now.digest)
        status_files.write(study.folder / RECORD, now)
        logger.info("Study %s %s", study.name, _news(study, now))

    # The work of the study that runs.

    def _answer_order(self, order: Order, envelope: Envelope) -> Envelope:
        study = next((study for study, _ in self._inbox.open() if study.digest == order.fingerprint), None)
        receipt, parts = self._work(study, envelope) if study else (Receipt(error="refused"), {})
        if receipt.error in wire.STOPPING:
            self._stop_work()
            time.sleep(0 if study else 1)  # a server with a scenario of its own asks again at once
        return logged(self._runs, order, receipt, parts, study=study.name if study else "")

    def _work(self, study: Study, envelope: Envelope) -> tuple[Receipt, Parts]:
        for _ in range(_ATTEMPTS):
            if not (working := self._started(study)):
                return Receipt(error="refused"), {}
            try:
                message, receipt, parts = working.worker.answer(envelope, Budget(self._runs, working.limits).charge)
            except Withdrawn:
                return Receipt(error="refused"), {}
            except Crashed as error:
                self._stop_work()
                self._note_problem(study, f"its process failed: {error}.")
                continue
            if not self._is_wanted(study):
                return Receipt(error="refused"), {}
            self._note_problem(study, with_hint(message.problem, working.limits))
            if message.progress.round:
                status_files.write(study.folder / PROGRESS, message.progress)
            return receipt, parts
        return Receipt(error="crashed"), {}

    def _started(self, study: Study) -> _Working | None:
        """The study's process, if the site agrees to the study at this moment."""
        permission = self._permission(study)
        if self._working and self._working.permission == permission:
            return self._working
        self._stop_work()
        if self._stance(study).answer == "ready" and permission == self._permission(study):
            reviewer = self._reviewer(study, self._limits())
            study.results.mkdir(parents=True, exist_ok=True, mode=0o700)
            worker = Worker(site_process.answer_orders, reviewer.job(), partial(self._is_wanted, study))
            self._working = _Working(study, worker, reviewer.limits, permission)
        return self._working

    def _note_problem(self, study: Study, problem: str) -> None:
        if (record := self._inbox.record(study)).problem != problem:
            status_files.write(study.folder / RECORD, record.model_copy(update={"problem": problem}))
            if problem:
                logger.warning("Study %s has stopped here: %s", study.name, problem)

    def _stop_work(self) -> None:
        if self._working:
            self._working.worker.stop()
            self._working, self._epsilon = None, (-math.inf, None)


def _news(study: Study, record: Record) -> str:
    if record.answer in ("waiting", "changed"):
        path = from_here(study.kit.path)
        again = "has changed, and " * (record.answer == "changed")
        return f"{again}awaits approval. Read what it would send: {command('deploy', 'status', path, study.name)}"
    if record.answer == "ready":
        return f"is approved by {record.approved_by}."
    return "is rejected." if record.answer == "rejected" else f"cannot run here: {record.problem}"
