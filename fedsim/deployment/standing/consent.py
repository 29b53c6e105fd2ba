"""What a site has learnt and decided about a study. An approval holds for one digest of the study's content."""

import getpass
import logging
import time
from contextlib import suppress

from pydantic import BaseModel, Field

from fedsim.common.errors import InputError
from fedsim.common.files import write_atomically
from fedsim.deployment import kit, sent_log, status_files
from fedsim.deployment.kit import Kit
from fedsim.deployment.limits import Cost
from fedsim.deployment.standing.notices import Answer, State
from fedsim.deployment.standing.study import Study, find_study, require_standing

logger = logging.getLogger("fedsim")

DECISION, REVIEW, RECORD, SHOWN = "decision.json", "review.json", "record.json", "shown.json"
CAUGHT_UP = "caught-up"
"""The site touches this file whenever it has reviewed all that the server has told it of."""
_NOTICE_SECONDS, _LONGEST_WAIT = 2.0, 90.0


class Decision(BaseModel):
    is_approval: bool
    digest: str
    reason: str = ""


class Review(BaseModel):
    """The site's own account of a study. The server has no say in it."""

    digest: str
    revision: str
    """A digest of everything else that the review depends on: the limits, mappings, decision and data."""
    time: float = 0.0
    methods: list[str] = []
    """The strategies, and the client unless it is the strategy's own. Empty while code has not been loaded."""
    deeds: list[str] = []
    """What the study does that no approval in advance covers."""
    description: list[str] = []
    """What would leave the site."""
    shares: list[str] = []
    """The summaries before round 1, with their numbers."""
    refusal: Answer | None = None
    problem: str = ""
    cost: Cost | None = None
    rounds: int = 0
    """How many times the study may charge that."""


class Record(BaseModel):
    """Where a study stands at a site."""

    nanoseconds: int = Field(default_factory=time.time_ns)
    """When the site first heard of it."""
    state: State = "waiting"
    remark: str = ""
    answer: Answer = "waiting"
    digest: str = ""
    """The digest of the content that the answer is about."""
    approved_by: str = ""
    problem: str = ""
    """Why the site does not take part, or has stopped. It stays at the site."""
    is_replaced: bool = False
    """Whether the content has changed since it first arrived."""

    @property
    def has_ended(self) -> bool:
        """Whether the study has ended for good. The coordinator may retry a failed study."""
        return self.state in ("finished", "cancelled")


class Shown(BaseModel):
    digest: str


def decision_on(study: Study) -> Decision | None:
    return status_files.read(study.folder / DECISION, Decision)


def decision_in_force(study: Study) -> Decision | None:
    """One that is about the study's present content."""
    decision = decision_on(study)
    return decision if decision and decision.digest == study.digest else None


def is_rejected(study: Study) -> bool:
    decision = decision_in_force(study)
    return decision is not None and not decision.is_approval


def review_of(study: Study) -> Review | None:
    """Read the review of a study's present content. A damaged review counts as none, and is made again."""
    with suppress(InputError):
        if (review := status_files.read(study.folder / REVIEW, Review)) and review.digest == study.digest:
            return review
    return None


def record_of(study: Study) -> Record:
    return status_files.read(study.folder / RECORD, Record) or Record()


def note_shown(study: Study, digest: str) -> None:
    with suppress(OSError):
        status_files.write(study.folder / SHOWN, Shown(digest=digest))


def study_to_decide(own: Kit, name: str, needs_review: bool) -> Study:
    """One that was submitted a moment ago may still be on its way, so this waits until the site has caught up."""
    require_standing(own)
    runs, started, has_said = own.path / kit.RUNS, time.time(), False
    while True:
        has_caught_up = (runs / CAUGHT_UP).exists() and (runs / CAUGHT_UP).stat().st_mtime > started + _NOTICE_SECONDS
        try:
            return _decidable(find_study(own, name), needs_review)
        except _Ended:
            raise
        except InputError as error:
            if not status_files.is_running(runs):
                error.add_note("Studies arrive while `fedsim deploy site` runs, and it does not.")
                raise
            if has_caught_up or time.time() > started + _LONGEST_WAIT:
                raise
        if not has_said and (has_said := time.time() > started + _NOTICE_SECONDS):
            logger.info("Waiting for the site to hear from the server.")
        time.sleep(0.1)


class _Ended(InputError):
    pass


def _decidable(study: Study, needs_review: bool) -> Study:
    if (record := record_of(study)).has_ended:
        raise _Ended(f"study {study.name} is {record.state}, so there is nothing to decide.")
    if review_of(study) or (study.digest and (not needs_review or is_rejected(study))):
        return study
    if record.state == "without":
        raise _Ended(f"study {study.name}: {record.remark}")
    raise InputError(f"study {study.name}: this site has not finished reading it. Try again in a moment.")


def is_unseen(study: Study, digest: str) -> bool:
    """Whether the operator may have read an earlier content, and not this one."""
    record, shown = record_of(study), status_files.read(study.folder / SHOWN, Shown)
    return record.is_replaced and shown != Shown(digest=digest)


def decide(study: Study, decision: Decision) -> None:
    """The log has it first, so that nothing can be sent on an approval that the log lacks."""
    task, about = "approve" if decision.is_approval else "reject", decision.model_dump(include={"digest", "reason"})
    try:
        sent_log.append(study.kit.path / kit.RUNS, study=study.name, task=task, by=_user(), **about)
        # Also if it is the same as before: a new file makes the site review the study again.
        write_atomically(study.folder / DECISION, decision.model_dump_json(indent=2).encode())
    except OSError as error:
        raise InputError(f"{study.folder}: cannot write the decision: {error.strerror}. Check the folder.") from None


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "the operator"
