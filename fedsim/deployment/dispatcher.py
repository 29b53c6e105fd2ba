"""The server's side of one request: sending, waiting by the quorum's rules, and saying who is where."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fedsim.common.parts import Parts
from fedsim.common.version import __version__
from fedsim.core.replies import Failure
from fedsim.deployment import wire
from fedsim.deployment.status_files import MISSING_SECONDS
from fedsim.deployment.transport.envelopes import Link
from fedsim.deployment.wire import Opened, Order, Receipt

logger = logging.getLogger("fedsim")

JSON_BYTES = 64 * 1024**2
"""What a reply may hold beyond the tensors that the strategy expects."""
_REMINDER_SECONDS = 30.0


class Absence(Failure):
    """The site said nothing at all."""


class Exit(Failure):
    """The site has stopped over an error that its operator can correct."""


SiteAnswer = Opened[Receipt] | Failure


class Dispatcher:
    def __init__(self, link: Link, fingerprint: str, watch: Callable[[], None] = lambda: None) -> None:
        """`watch` is called while waiting, and may raise to end the wait."""
        self.sites: list[str] = []
        self._link = link
        self._fingerprint = fingerprint
        self._watch = watch
        self._opened = self._last_line = time.monotonic()
        self._present: frozenset[str] | None = None

    def order(self, task: str, **more: Any) -> Order:
        nonce = secrets.token_hex(16)
        return Order(task=task, version=__version__, fingerprint=self._fingerprint, nonce=nonce, **more)

    def ask(
        self,
        orders: Mapping[str, tuple[Order, Parts]],
        needed: int,
        timeout: float = math.inf,
        tensor_bytes: int = 0,
        awaits_restarts: bool = False,
    ) -> dict[str, SiteAnswer]:
        """Wait for every site that is there, and for missing ones while fewer than `needed` replies are good.

        With `awaits_restarts`, a site that exits over its file, kit or state is asked again when it comes back.
        """

        def post(sites: Iterable[str]) -> None:
            known: dict[int, bytes] = {}
            self._link.post({site: wire.seal(*orders[site], known) for site in sites}, 2 * tensor_bytes + JSON_BYTES)

        started, answers = time.monotonic(), dict[str, SiteAnswer]()
        try:
            post(orders)
            while waiting := [site for site in orders if site not in answers]:
                good = sum(not isinstance(answer, Failure) for answer in answers.values())
                if (good >= needed and all(map(self.is_missing, waiting))) or time.monotonic() - started > timeout:
                    break
                for site in self._link.wait(waiting, 0.25):
                    if isinstance(answer := self.take(site), Exit) and awaits_restarts:
                        logger.warning("Waiting for site %s to start again: %s.", site, answer.reason)
                        self._link.withdraw(site)
                        post([site])
                    else:
                        answers[site] = answer
                self._watch()
                self._show(started)
        finally:
            for site in orders:
                self._link.withdraw(site)
        late, away = Absence(f"it did not reply within runtime.timeout, {timeout:g} s"), Absence("it is not connected")
        return {site: answers.get(site) or (away if self.is_missing(site) else late) for site in orders}

    def take(self, site: str) -> SiteAnswer:
        """A reply that has arrived."""
        try:
            opened = wire.unseal(Receipt, self._link.take(site))
        except ValueError as error:
            return Failure(f"its reply cannot be read: {error}")
        if code := opened.head.error:
            return (Exit if code in wire.STOPPING else Failure)(wire.ERRORS[code])
        return opened

    def is_missing(self, site: str) -> bool:
        """After the server's own start, every site has the usual time to come back."""
        silence = self._link.silence(site)
        return (time.monotonic() - self._opened if silence is None else silence) > MISSING_SECONDS

    def is_connected(self, site: str) -> bool:
        return self._link.silence(site) is not None and not self.is_missing(site)

    def presence_of(self, site: str) -> str:
        """`working`, `connected` or `missing`."""
        if not self.is_connected(site):
            return "missing"
        return "working" if self._link.is_working(site) else "connected"

    def presence(self) -> dict[str, str]:
        return {site: self.presence_of(site) for site in self.sites}

    def _show(self, waiting_since: float) -> None:
        now, words = time.monotonic(), self.presence()
        present = frozenset(site for site, word in words.items() if word != "missing")
        if present == self._present and now - max(self._last_line, waiting_since) < _REMINDER_SECONDS:
            return
        self._present, self._last_line = present, now
        logger.info("%s", grouped(words))


def grouped(presence: Mapping[str, str]) -> str:
    """Who is where, in a line."""
    groups = {
        word: [site for site in presence if presence[site] == word] for word in ("working", "connected", "missing")
    }
    return "Sites " + "; ".join(f"{word}: {', '.join(sites)}" for word, sites in groups.items() if sites) + "."
