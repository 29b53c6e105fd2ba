"""Where a site stands on a study, from its review, the operator's decision, the limits and the budget."""

import logging
import secrets
import time
from collections.abc import Callable
from hashlib import sha256

from fedsim.common.errors import InputError
from fedsim.common.files import from_here
from fedsim.deployment import kit, sent_log, status_files
from fedsim.deployment.budget import Budget
from fedsim.deployment.kit import Kit
from fedsim.deployment.limits import Limits
from fedsim.deployment.standing import consent
from fedsim.deployment.standing.consent import DECISION, RECORD, REVIEW, Record, Review
from fedsim.deployment.standing.notices import Answer, Stance
from fedsim.deployment.standing.offers import Offering, mappings_in
from fedsim.deployment.standing.reviewing import Reviewer, covers
from fedsim.deployment.standing.study import Study, stamps
from fedsim.deployment.standing.worker import Outdated
from fedsim.deployment.status_files import PROGRESS, SiteProgress
from fedsim.report.wording import command

logger = logging.getLogger("fedsim")


class Judge:
    def __init__(self, own: Kit, offering: Offering) -> None:
        self._kit, self._offering, self._runs = own, offering, own.path / kit.RUNS
        self._secret = secrets.token_hex(16)

    def limits(self) -> Limits:
        return Limits.read(self._kit.path / kit.LIMITS)

    def as_things_stand(self, study: Study) -> Callable[[], bool]:
        """Gives a test of whether the study, the decision, the limits and the mappings are all still the same."""
        now = self._permission(study)
        return lambda: self._permission(study) == now

    def _permission(self, study: Study) -> object:
        return study.digest, stamps([self._kit.path / kit.LIMITS, *mappings_in(self._kit), study.folder / DECISION])

    def _revision(self, study: Study) -> str:
        """The secret keeps the files' sizes from the server, and makes a restart count as a change."""
        data = stamps(path for offer in self._offering.offers.values() for path in offer.paths)
        return sha256(repr((self._secret, self._permission(study), data)).encode()).hexdigest()

    def review_due_since(self, study: Study) -> float | None:
        """When its review was made, or 0 if it has none. None if it needs no new one."""
        review = consent.review_of(study)
        if consent.is_rejected(study) or (review and review.revision == self._revision(study)):
            return None
        return review.time if review else 0.0

    def reviewer(self, study: Study) -> Reviewer:
        decision = consent.decision_in_force(study)
        return Reviewer(study, self.limits(), self._offering, is_approved=bool(decision and decision.is_approval))

    def stance(self, study: Study, reviews: bool) -> Stance:
        """It records any new answer. `reviews` says whether to review the study first."""
        digest, revision, decision = study.digest, self._revision(study), consent.decision_on(study)
        answer: Answer
        try:
            is_current, reviewer = self.as_things_stand(study), self.reviewer(study)
            if reviews:
                review = reviewer.review(Review(digest=digest, revision=revision, time=time.time()), is_current)
                status_files.write(study.folder / REVIEW, review)
            answer, problem, by = self._judged(reviewer, consent.review_of(study))
        except InputError as error:  # the site's own limits or ledger
            answer, problem, by = "unable", str(error), ""
        except Outdated:
            return Stance(answer="waiting")
        self._note_answer(study, answer, problem, by, is_new=reviews and answer != "unable")
        reason = decision.reason if decision and answer == "rejected" else ""
        return Stance(answer=answer, digest=digest, reason=reason, revision=revision)

    def _judged(self, reviewer: Reviewer, review: Review | None) -> tuple[Answer, str, str]:
        """The answer, the problem behind it, and who has approved.

        Nothing that follows from the rows is told before an approval, or studies could be used to probe them.
        """
        study, limits, decision = reviewer.study, reviewer.limits, consent.decision_on(reviewer.study)
        if consent.is_rejected(study):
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
        budget, has_begun = Budget(self._runs, limits), status_files.read(study.folder / PROGRESS, SiteProgress)
        if not review.cost or has_begun or budget.allows(review.cost, review.rounds):
            return ""
        epsilon = budget.epsilon(review.cost, review.rounds)
        return f"it would take this site's epsilon to {epsilon:.3g}, and max_epsilon is {limits.max_epsilon:g}."

    def _note_answer(self, study: Study, answer: Answer, problem: str, by: str, is_new: bool) -> None:
        """The problem with which a study's work stopped stands until the next review."""
        record = consent.record_of(study)
        problem = problem or ("" if is_new or answer != record.answer else record.problem)
        changes = {"answer": answer, "digest": study.digest, "approved_by": by, "problem": problem}
        if (now := record.model_copy(update=changes)) == record:
            return
        if by == kit.LIMITS and (record.approved_by, record.digest) != (by, now.digest):
            sent_log.append(self._runs, study=study.name, task="approve", by=by, digest=now.digest)
        if (record.answer, record.digest) != (answer, now.digest):
            sent_log.append(self._runs, study=study.name, task="answer", answer=answer, digest=now.digest)
        status_files.write(study.folder / RECORD, now)
        logger.info("Study %s %s", study.name, _news(study, now))


def _news(study: Study, record: Record) -> str:
    if record.answer in ("waiting", "changed"):
        reading = command("deploy", "status", from_here(study.kit.path), study.name)
        return "has changed, and " * (record.answer == "changed") + f"awaits approval. To read it: {reading}"
    if record.answer == "ready":
        return f"is approved by {record.approved_by}."
    return "is rejected." if record.answer == "rejected" else f"cannot run here: {record.problem}"
