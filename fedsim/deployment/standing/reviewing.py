"""A site's review of a study: whether it keeps to the site's limits, and what it would send."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fedsim.common.errors import InputError, brief
from fedsim.common.floor import DEFAULT_MIN_COUNT
from fedsim.data.spelling import first_few
from fedsim.deployment import kit
from fedsim.deployment.limits import ALL_BUILT_IN, Limits
from fedsim.deployment.own_rows import unmet_limits
from fedsim.deployment.standing import vetting
from fedsim.deployment.standing.consent import Review
from fedsim.deployment.standing.notices import Answer
from fedsim.deployment.standing.offers import Offering
from fedsim.deployment.standing.site_process import Job, review_rows
from fedsim.deployment.standing.study import Study
from fedsim.deployment.standing.worker import Abandoned, Crashed, Worker, is_confined, job_for
from fedsim.report.wording import count, duration, one_line
from fedsim.scenario import schema
from fedsim.scenario.document import Document, read_document
from fedsim.scenario.schema import Settings

_LISTED = 5
_LONGEST_REVIEW = 1800.0
"""The time limit of a review, in seconds. The site answers nothing else meanwhile."""


class _Refused(Exception):
    def __init__(self, answer: Answer, problem: str) -> None:
        self.answer, self.problem = answer, problem


def covers(allowed: Sequence[str], review: Review) -> bool:
    """Whether one of the lists of methods in limits.yaml covers a study."""
    is_listed = ALL_BUILT_IN in allowed or set(review.methods) <= set(allowed)
    return bool(review.methods) and not review.deeds and is_listed


@dataclass(frozen=True)
class Reviewer:
    study: Study
    limits: Limits
    offering: Offering
    is_approved: bool
    """Whether the operator has approved the study. Until then none of its code is loaded."""

    def job(self) -> Job:
        loads_own_data = schema.validate(self._document().values).data.is_the_clients_own
        return job_for(self.study, self.limits, self.offering, loads_own_data, self.is_approved)

    def review(self, review: Review, is_current: Callable[[], bool]) -> Review:
        """Fills it in. Raises Outdated."""
        try:
            document = self._document()
            with document.locating():
                settings = schema.validate(document.values)
            review.deeds, review.description = self._deeds(document), self._outline(settings)
            names_more = bool(review.deeds)
            self._hold_to_offer(document, settings)
            floor = max(settings.min_count, self.limits.min_count)
            if floor < DEFAULT_MIN_COUNT and "min_count" not in self.limits.model_fields_set:
                review.deeds.append(f"lowers the disclosure floor to {floor}")
            if self.is_approved or not names_more:
                self._add_rows(review, is_current)
            else:
                review.description += _OF_ANY_CODE
            if names_more:
                review.description += _OF_ITS_CODE[is_confined(self.limits)]
            self._hold_to_budget(settings, review)
        except _Refused as refused:
            review.refusal, review.problem = refused.answer, refused.problem
        except InputError as error:
            review.refusal, review.problem = "outside", str(error)
        return review

    def _document(self) -> Document:
        return read_document(self.study.content / kit.SCENARIO)

    def _deeds(self, document: Document) -> list[str]:
        """Any file counts, because the study's folder is on the import path."""
        files = [name for name in kit.content_of(self.study.content) if name.startswith(kit.FILES)]
        found = {
            "names the code": vetting.code_named(document),
            "carries": files,
            "names the address": vetting.addresses_named(document),
        }
        return [f"{deed} {_some(names)}" for deed, names in found.items() if names]

    def _hold_to_offer(self, document: Document, settings: Settings) -> None:
        with document.locating():
            vetting.refuse_outside(document)
        name, unmet = self.study.cover.data, self._unmet_limits(settings)
        if "columns" in unmet:
            raise _Refused("outside", unmet["columns"])
        if "only_evaluates" in unmet:
            raise _Refused("only-evaluates", unmet["only_evaluates"])
        if name not in self.offering.offers and not settings.data.is_the_clients_own:
            wanted = f"the data {brief(name)}" if name else "the data that has no name"
            option = f"--data {one_line(name)}=FILE" if name else "--data FILE"
            raise _Refused("no-data", f"it asks for {wanted}. To offer that, start this site with {option}.")

    def _unmet_limits(self, settings: Settings) -> dict[str, str]:
        names_columns = any(override.startswith("data.columns") for override in self.offering.overrides)
        return unmet_limits(self.study.kit, self.limits, settings, names_columns)

    def _add_rows(self, review: Review, is_current: Callable[[], bool]) -> None:
        blank = Review(digest=review.digest, revision=review.revision)
        worker, deadline = Worker(review_rows, self.job(), is_current, blank), time.monotonic() + _LONGEST_REVIEW
        try:
            told = worker.message(lambda: time.monotonic() > deadline).review or blank
        except Crashed as error:
            raise _Refused("unable", f"its process failed: {error}.") from None
        except Abandoned:
            raise _Refused("unable", f"loading it took over {duration(_LONGEST_REVIEW)}.") from None
        finally:
            worker.stop()
        review.deeds += told.deeds
        review.methods, review.cost, review.rounds = told.methods, told.cost, told.rounds
        review.shares, review.problem = told.shares, told.problem
        review.description += told.description or _OF_ANY_CODE
        if told.deeds and is_confined(self.limits) and not self.limits.network:
            review.description.append(
                f"A model must be in this machine's cache, unless {kit.LIMITS} has `network: true`."
            )
        if told.refusal:
            review.refusal, review.problem = "unable", with_hint(told.problem, self.limits)

    def _hold_to_budget(self, settings: Settings, review: Review) -> None:
        if not self.limits.max_epsilon:
            return
        problem = self._unmet_limits(settings).get("max_epsilon")
        if problem and not covers(self.limits.without_epsilon, review):
            exempting = "" if review.deeds else " Or exempt the study's built-in methods with `without_epsilon`."
            raise _Refused("no-epsilon", problem + exempting)
        if settings.privacy_level == "example" and review.problem and not review.cost:
            raise _Refused("unable", f"its epsilon cannot be computed. {review.problem}")

    def _outline(self, settings: Settings) -> list[str]:
        """What the scenario says, with no code loaded."""
        cover, privacy = self.study.cover, settings.privacy
        parts = {"strategy": settings.strategy.name, "client": settings.client.name, "model": settings.model.name}
        parts["from"] = (settings.model.model_extra or {}).get("path")
        method = ", ".join(f"{part} {name}" for part, name in parts.items() if name)
        protection = {
            None: "none. Model updates are sent as they are",
            "client": "for whole sites, with noise that the server adds",
            "example": "for each row, by DP-SGD at this site",
        }[settings.privacy_level]
        protection += f", at epsilon {privacy.epsilon:g}" if privacy and privacy.epsilon else ""
        floor = max(settings.min_count, self.limits.min_count)
        lines = [
            f"Method: {method}.",
            f"Sites: {_some(cover.sites)}.",
            f"Differential privacy: {protection}.",
            f"Secure aggregation: {'yes' if settings.has_secure_sum else 'no'}. "
            f"Disclosure floor: {count(floor, 'row')}.",
        ]
        return [one_line(line, 1000) for line in lines]


_OF_ANY_CODE = [
    "What would leave the site: its numbers of rows, the names of its columns and categories, sums of its columns,",
    "  whatever the method's client replies in each round, and the metrics of each evaluation.",
]
_ANY_ROW = "Its code can put any offered row into those replies, whatever the floor and the budget. Read it first."
_OF_ITS_CODE = {
    True: [_ANY_ROW, "Linux confines it to the files that this site offers."],
    False: [_ANY_ROW, "Nothing confines it here: it can read, write and contact all that this user can."],
}


def with_hint(problem: str, limits: Limits) -> str:
    """For an error that the confinement may have caused."""
    signs = "permission denied", "permissionerror", "permissions", "offline", "connect", "could not be fetched"
    if is_confined(limits) and any(sign in problem.lower() for sign in signs):
        return f"{problem} A study reaches only what this site offers: see `may_read` and `network` in {kit.LIMITS}."
    return problem


def _some(names: Sequence[str]) -> str:
    return first_few(list(map(one_line, names)), _LISTED)
