"""The coordinator of a deployment: the ordinary round loop, with its exchanges carried to real sites."""

import logging
import secrets
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from fedsim.deployment import certificates, kit, wire
from fedsim.deployment.address import Address
from fedsim.deployment.agreement import Agreement, agree
from fedsim.deployment.issuing import in_site_order
from fedsim.deployment.kit import Kit
from fedsim.deployment.switchboard import Absence, Answer, Switchboard
from fedsim.deployment.wire import Terms
from fedsim.engine.federation import Federation, build_federation
from fedsim.engine.remote import Coordinator
from fedsim.errors import InputError, RunError
from fedsim.exchange.messages import Exchange, Failure, Reply
from fedsim.exchange.round import Round
from fedsim.exchange.tally import Tally, tally_replies
from fedsim.flower.private.superlink import Keys, SuperLink
from fedsim.parts import Parts, part_bytes
from fedsim.runtimes.sites import Dispatch, Sites, snapshot_state
from fedsim.scenario import schema
from fedsim.scenario.document import Document
from fedsim.store.identity import Identity

logger = logging.getLogger("fedsim")

OWN_KEYS = ("quorum", "runtime.timeout", "runtime.threads", "runtime.device")
"""The settings that only the server uses."""
_FAREWELL_SECONDS = 20.0
_EXPIRY_NOTICE = timedelta(days=30)


class Server(Coordinator):
    """A site's state stays on its disk. The checkpoint holds only its name, so the two always go back together."""

    board: Switchboard
    terms: Terms
    requires_everyone: bool
    """Whether the scenario states no quorum."""

    def __init__(self) -> None:
        self.stack = ExitStack()
        self._committed: dict[str, str] = {}
        self._round = -1
        self._quorum, self._timeout = 1, 0.0

    def open(self, own: Kit, listener: socket.socket, keys: Keys, watch: Callable[[], None] = lambda: None) -> None:
        link, certificate = SuperLink(keys), own.path / kit.CERTIFICATE
        try:
            self.stack.enter_context(link.serving(listener, certificate, own.path / kit.SERVER_KEY))
        except (ssl.SSLError, OSError):
            raise InputError(
                f"{certificate}: it and {kit.SERVER_KEY} are no pair. Copy both again, or run `fedsim deploy renew`."
            ) from None
        self.board = Switchboard(link, own.fingerprint, watch)
        self.stack.push(self._say_farewell)

    def host(self, federation: Federation, sites: Sites, loop: Callable[[Dispatch], None], folder: Path) -> None:
        self._quorum, self._timeout = federation.settings.quorum, federation.settings.runtime.timeout
        self._terms_part = self.terms.model_dump()
        loop(partial(self._dispatch, sites))

    def hand_over(self, sites: Sites, exchange: Exchange) -> dict[str, Any]:
        answers = self._ask(sites, wire.FINISH, exchange.round, exchange.instructions, 0)
        reports = {}
        for site, answer in answers.items():
            if isinstance(answer, Failure):
                logger.warning("Site %s has not got its final model: %s.", site, answer.reason)
            elif wire.FINISH in answer.parts:
                reports[site] = answer.parts[wire.FINISH]
        return reports

    def release(self) -> None:
        """A rehearsal's sites end with its process."""

    def _dispatch(self, sites: Sites, exchange: Exchange) -> Iterator[Tally]:
        size = sum(part_bytes(name, part.like) for name, part in exchange.expected.items())
        answers = self._ask(sites, exchange.task, exchange.round, exchange.instructions, size)
        for chunk in sites.chunks(exchange):
            yield tally_replies({site: _as_reply(answers.pop(site)) for site in chunk}, exchange)

    def _ask(
        self, sites: Sites, task: str, round: Round, instructions: dict[str, Parts], size: int
    ) -> dict[str, Answer]:
        if round.number != self._round:  # the round before is in the checkpoint by now
            self._round, self._committed = round.number, {}
        orders = {}
        for site, instruction in instructions.items():
            state = sites.states.get(site).restore().get("name", "")
            committed = self._committed.setdefault(site, state)
            order = self.board.order(task, round=round.number, state=state, committed=committed)
            orders[site] = order, instruction | {wire.TERMS: self._terms_part}
        needed = len(orders) if self.requires_everyone else min(self._quorum, len(orders))
        answers = self.board.ask(orders, needed, self._timeout, size, awaits_restarts=self.requires_everyone)
        for site, answer in answers.items():
            if self.requires_everyone and isinstance(answer, Absence):
                raise RunError(
                    f"round {round.number}: site {site} is required, and {answer.reason}. "
                    "Bring it back, or give the server a quorum, such as quorum=2."
                )
            if not isinstance(answer, Failure) and answer.head.state != "unchanged":
                name = {"name": orders[site][0].nonce} if answer.head.state == "new" else {}
                sites.states.propose(site, snapshot_state(name))
        return answers

    def _say_farewell(self, kind: type[BaseException] | None, *_: object) -> None:
        """After Ctrl-C or SIGTERM the sites keep waiting, so that --resume needs nobody to restart them."""
        if kind is None or issubclass(kind, Exception):
            task = wire.FAIL if kind else wire.END
            self.board.ask({site: (self.board.order(task), {}) for site in self.board.sites}, 0, _FAREWELL_SECONDS)


def _as_reply(answer: Answer) -> Reply | Failure:
    return answer if isinstance(answer, Failure) else Reply(answer.parts, answer.head.examples, answer.head.loss)


class KitServer(Server):
    def __init__(self, own: Kit, listener: socket.socket) -> None:
        super().__init__()
        self._kit = own
        self._listener = listener

    def federation(self, document: Document, stored: Identity | None, autos: dict[str, Any] | None) -> Federation:
        agreement = Agreement.model_validate(stored.agreement) if stored and stored.agreement else None
        if stored and not agreement:
            raise InputError("--resume: that folder holds a simulation. Name the deployment's own with --out.")
        admitted = in_site_order(list(self._kit.admitted().values()))
        sites = agreement.terms.sites if agreement else admitted
        if not sites:
            raise InputError(f"{self._kit.path}: it admits no site. Add one with `fedsim deploy add`.")
        if newcomers := [site for site in admitted if site not in sites]:
            logger.warning("A run keeps the sites that it began with, so %s joins only the next.", newcomers[0])
        self.requires_everyone = document.values.get("quorum") is None
        if agreement:  # a resume that is refused should not end the sites
            federation = build_federation(document, stored, autos, agreement.loaded)
        else:
            with document.locating():
                is_masked = schema.validate(document.values).has_secure_sum
            self._start(sites)
            agreement = agree(self.board, f"{datetime.now(UTC):%Y-%m-%d-%H%M}-{secrets.token_hex(3)}", is_masked)
            federation = build_federation(document, None, autos, agreement.loaded)
        self.terms, federation.agreement = agreement.terms, agreement.model_dump()
        return federation

    def host(self, federation: Federation, sites: Sites, loop: Callable[[Dispatch], None], folder: Path) -> None:
        if not hasattr(self, "board"):
            self._start(self.terms.sites)
        super().host(federation, sites, loop, folder)

    def release(self) -> None:
        """The server may have been killed between its summary and its farewell, which it says as it closes."""
        logger.info("The run has finished. Any site that is still waiting is now told so.")
        self._start(self.terms.sites)

    def _start(self, sites: list[str]) -> None:
        self.open(self._kit, self._listener, self._kit.admitted)
        self.board.sites = sites
        logger.info("Listening on %s for %s.", Address(*self._listener.getsockname()[:2]), ", ".join(sites))


@contextmanager
def coordinating(own: Kit, listener: socket.socket) -> Iterator[Coordinator]:
    _check_certificate(own.path / kit.CERTIFICATE)
    own.warn_if_exposed(kit.SERVER_KEY)
    server = KitServer(own, listener)
    with server.stack:
        yield server


def _check_certificate(path: Path) -> None:
    end, now = certificates.read_certificate(path).not_valid_after_utc, datetime.now(UTC)
    fix = "Run `fedsim deploy renew` on the kits' folder, and copy server.crt and server.key here."
    if end < now:
        raise InputError(f"{path}: the certificate expired on {end:%Y-%m-%d}. {fix}")
    if end < now + _EXPIRY_NOTICE:
        logger.warning("%s: the certificate expires on %s. %s", path, f"{end:%Y-%m-%d}", fix)
