"""The studies that a server has yet to end, and where each site stands on each."""

import logging
import time
from dataclasses import dataclass, field

from fedsim.common.errors import InputError
from fedsim.data.spelling import finder
from fedsim.deployment import kit
from fedsim.deployment.issuing import in_site_order
from fedsim.deployment.kit import Kit
from fedsim.deployment.standing.liaison import Liaison
from fedsim.deployment.standing.notices import ANSWERS, Answer, Entry, Stances, State
from fedsim.deployment.standing.readiness import Needs, Position, Readiness
from fedsim.deployment.standing.study import OUTCOME, Outcome, Roster, Study, Submission, studies_in
from fedsim.scenario import schema
from fedsim.scenario.document import read_document

logger = logging.getLogger("fedsim")

_POSITIONS: dict[Answer, Position] = {
    "ready": Position.READY,
    "waiting": Position.UNDECIDED,
    "only-evaluates": Position.ABSTAINS,
}
_NOT_CONNECTED = "it is not connected"


@dataclass
class OpenStudy:
    study: Study
    submission: Submission
    digest: str
    needs: Needs
    roster: Roster | None = None
    stops: dict[str, str] = field(default_factory=dict)
    """By site, why the last try could not go on."""
    revisions: dict[str, str] = field(default_factory=dict)
    """The sites', at that try. Any site's correction may be the one that lets the others agree."""
    pauses: int = 0
    """How often a site has stopped it. One that keeps stopping lets the others go first."""
    crashes: int = 0
    words: dict[str, str] = field(default_factory=dict)
    positions: dict[str, Position] = field(default_factory=dict)
    readiness: Readiness = Readiness("waiting", [], [])  # noqa: RUF009

    def is_for(self, site: str) -> bool:
        return site in self.needs.sites or not self.submission.is_restricted

    def entry_for(self, site: str, is_running: bool) -> Entry:
        state: State = "running" if is_running else "waiting"
        remark = ""
        if self.roster and site not in self.roster.sites:
            remark = "It has begun without this site, which joins it from the round after its approval."
            if reason := self.roster.closed_because:
                state, remark = "without", f"It has begun without this site, and {reason}. This site joins the next."
        return Entry(name=self.study.name, state=state, digest=self.digest, remark=remark)


class Queue:
    def __init__(self, own: Kit, liaison: Liaison, overrides: tuple[str, ...]) -> None:
        self.studies: list[OpenStudy] = []
        """The open studies, in the order of their submission."""
        self.running: OpenStudy | None = None
        self._kit, self._liaison, self._overrides = own, liaison, overrides
        self._last_end = time.monotonic()

    def read(self) -> None:
        """Follow the kit's folder, in which the coordinator's commands write."""
        known, found = {each.study.name: each for each in self.studies}, []
        for study in (study for study in studies_in(self._kit) if not (study.folder / OUTCOME).exists()):
            try:
                found.append(self._opened(study, known.get(study.name)))
            except InputError as error:
                self.end(study, Outcome(state="failed", error=str(error)))
        self.studies = sorted(found, key=lambda each: each.submission.nanoseconds)

    def _opened(self, study: Study, known: OpenStudy | None) -> OpenStudy:
        submission, digest = study.submission, study.digest
        if not known or (known.submission, known.digest) != (submission, digest):
            sites, overrides = study.cover.sites, [*self._overrides, *submission.overrides]
            with (document := read_document(study.content / kit.SCENARIO, overrides)).locating():
                settings = schema.validate(document.values)
            tested = settings.data.test_site
            test_site = next((site for site in sites if finder([site])(tested) == 0), tested) if tested else None
            needs = Needs(sites, document.values.get("quorum"), settings.has_secure_sum, test_site)
            known = OpenStudy(study, submission, digest, needs)
        known.roster = study.roster
        return known

    def end(self, study: Study, outcome: Outcome) -> None:
        study.end(outcome)
        self.studies = [each for each in self.studies if each.study != study]
        if outcome.error:
            logger.warning("Study %s has failed: %s", study.name, outcome.error)

    def entries_for(self, site: str, stances: Stances) -> list[Entry]:
        entries = [each.entry_for(site, self.is_running(each)) for each in self.studies if each.is_for(site)]
        for name in sorted(stances.studies.keys() - {entry.name for entry in entries}):
            study = Study(self._kit, name)
            if not study.folder.is_dir():
                entries.append(Entry(name=name, state="cancelled"))
            elif outcome := study.outcome:
                entries.append(Entry(name=name, state=outcome.state))
        return entries

    def is_running(self, study: OpenStudy) -> bool:
        return self.running is not None and self.running.study == study.study

    def turn_has_ended(self, stops: dict[str, str]) -> None:
        """What the sites said before no longer counts, because the study may have spent their budgets."""
        assert self.running
        self.running.stops, self.running, self._last_end = stops, None, time.monotonic()
        self._liaison.ask_again()

    def revisions(self, study: OpenStudy) -> dict[str, str]:
        stances = {site: each.stances.studies.get(study.study.name) for site, each in self._liaison.contacts.items()}
        return {site: stance.revision for site, stance in stances.items() if stance and stance.revision}

    def judge(self) -> None:
        """Work out each study's readiness, and say what is new."""
        for each in self.studies:
            if each.stops and not self.revisions(each).items() <= each.revisions.items():
                each.stops = {}
            members = each.roster.sites if each.roster else []
            sites = in_site_order([*members, *filter(each.is_for, self._liaison.contacts)])
            standing = {site: self._standing(each, site) for site in sites}
            for site, (position, words) in standing.items():
                if position is Position.REFUSES and words != each.words.get(site):
                    logger.warning("Study %s, site %s: %s.", each.study.name, site, words)
            each.positions = {site: position for site, (position, _) in standing.items()}
            each.words = {site: words for site, (_, words) in standing.items()}
            each.readiness = each.needs.readiness(each.positions, each.roster)

    def _standing(self, study: OpenStudy, site: str) -> tuple[Position, str]:
        if (contact := self._liaison.contacts.get(site)) is None:
            return Position.REFUSES, "its key is revoked, and only a quorum lets the study go on without it"
        stance = contact.stances.studies.get(study.study.name)
        answer = stance.answer if stance and stance.digest == study.digest else "waiting"
        position, words = _POSITIONS.get(answer, Position.REFUSES), ANSWERS[answer]
        if position in (Position.REFUSES, Position.ABSTAINS):
            return position, f"{words}: {stance.reason.rstrip('.')}" if stance and stance.reason else words
        if reason := contact.error or study.stops.get(site):
            return Position.REFUSES, reason
        if study.roster and study.roster.closed_because and site not in study.roster.sites:
            return Position.ABSTAINS, "the study began without it"
        if not self._liaison.is_connected(site):  # after the server's own start, a site has some time to come back
            return Position.ABSENT if self._liaison.is_missing(site) else Position.UNDECIDED, _NOT_CONNECTED
        is_outdated = position is Position.READY and contact.answers_to < self._last_end
        return Position.CONFIRMING if is_outdated else position, words
