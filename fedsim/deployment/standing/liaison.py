"""The server's side of the notices: telling each site of the studies, and keeping what it last said of them."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from fedsim.core.replies import Failure
from fedsim.deployment import kit, wire
from fedsim.deployment.dispatcher import Dispatcher
from fedsim.deployment.kit import Kit
from fedsim.deployment.standing.notices import FILE, NOTICE, Entry, Notice, Stances
from fedsim.deployment.standing.study import Study
from fedsim.deployment.transport.envelopes import Envelope, Link

logger = logging.getLogger("fedsim")

_BUSY_SECONDS, _IDLE_SECONDS = 1.0, 5.0
"""From a reply to a notice that says the same as the last, with open studies and without."""
_REPLY_BYTES = 4 * 1024**2


@dataclass
class Contact:
    stances: Stances = field(default_factory=Stances)
    error: str = ""
    """Why its last reply says nothing."""
    answers_to: float = -math.inf
    """When the notice was posted that it last answered."""
    posted: float = -math.inf
    answered: float = -math.inf
    entries: list[Entry] | None = None
    """The entries of the last notice, or None if the next notice is due at once."""
    is_asked: bool = False
    missing_since: float | None = None


class Liaison:
    def __init__(self, own: Kit, link: Link) -> None:
        self.contacts: dict[str, Contact] = {}
        self._kit, self._link = own, link
        self._dispatcher = Dispatcher(link, "")

    def is_missing(self, site: str) -> bool:
        return self._dispatcher.is_missing(site)

    def is_connected(self, site: str) -> bool:
        return self._dispatcher.is_connected(site)

    def ask_again(self) -> None:
        for contact in self.contacts.values():
            contact.entries = None

    def exchange(self, entries_for: Callable[[str, Stances], list[Entry]], seconds: float) -> None:
        """Post the notices that are due, and wait so long for a reply."""
        admitted, now = set(self._kit.admitted().values()), time.monotonic()
        for site in self.contacts.keys() - admitted:
            self._link.withdraw(site)
            del self.contacts[site]
        for site in admitted:
            contact = self.contacts.setdefault(site, Contact())
            contact.missing_since = (contact.missing_since or now) if self.is_missing(site) else None
            if contact.is_asked and not self.is_connected(site):  # it would be out of date when the site came back
                self._link.withdraw(site)
                contact.is_asked, contact.entries = False, None
            if not contact.is_asked and self.is_connected(site):
                entries = entries_for(site, contact.stances)
                is_busy = any(entry.digest for entry in entries)
                if entries != contact.entries or now - contact.answered > (_BUSY_SECONDS if is_busy else _IDLE_SECONDS):
                    self._post(site, contact, entries)
        for site in self._link.wait([site for site, contact in self.contacts.items() if contact.is_asked], seconds):
            self._take(site, self.contacts[site])

    def _post(self, site: str, contact: Contact, entries: list[Entry]) -> None:
        """A site is given the content only of a study that is open to it."""
        wanted = contact.stances.wanted if any(e.name == contact.stances.wanted and e.digest for e in entries) else ""
        try:
            content = Study(self._kit, wanted).content
            files = {FILE + name: (content / name).read_bytes() for name in kit.content_of(content)} if wanted else {}
        except OSError:  # someone is editing it
            wanted, files = "", {}
        notice = Notice(studies=entries, enclosed=wanted).model_dump()
        sealed = wire.seal(self._dispatcher.order(NOTICE), {NOTICE: notice})
        self._link.post({site: Envelope(sealed.head, {**sealed.blocks, **files})}, _REPLY_BYTES)
        contact.posted, contact.entries, contact.is_asked = time.monotonic(), entries, True

    def _take(self, site: str, contact: Contact) -> None:
        answer, stances = self._dispatcher.take(site), Stances()
        error = answer.reason if isinstance(answer, Failure) else ""
        if not isinstance(answer, Failure):
            try:
                stances = Stances.model_validate(answer.parts.get(NOTICE))
            except ValueError:
                error = "its reply cannot be read"
        if error and error != contact.error:
            logger.warning("Site %s can take part in no study: %s.", site, error)
        if stances != contact.stances:  # it has more to do, or to tell
            contact.entries = None
        contact.stances, contact.error, contact.is_asked = stances, error, False
        contact.answers_to, contact.answered = contact.posted, time.monotonic()
