"""The runtime of a deployment, which carries the loop's requests to real sites."""

import logging
import secrets
import socket
import ssl
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.common.errors import InputError, RunError, SettingError
from fedsim.common.parts import part_bytes
from fedsim.core import hooks
from fedsim.core.replies import Failure, PartialAggregate, Reply
from fedsim.core.round import Op, Request, Round
from fedsim.core.spec import MethodSpec
from fedsim.data.assignment import without_test_site
from fedsim.data.federated import FederatedData, FederationInfo
from fedsim.deployment import certificates, kit, status_files, wire
from fedsim.deployment.address import Address
from fedsim.deployment.agreement import Agreement, agree
from fedsim.deployment.dispatcher import Absence, Dispatcher, SiteAnswer
from fedsim.deployment.issuing import in_site_order
from fedsim.deployment.kit import Kit
from fedsim.deployment.packing import server_source
from fedsim.deployment.status_files import ServerStatus, SiteStatus
from fedsim.deployment.transport.envelopes import Keys
from fedsim.deployment.wire import Terms
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.runtime import Build, Runtime
from fedsim.scenario import schema
from fedsim.scenario.document import Document
from fedsim.store.checkpoint import EMPTY, ClientStates
from fedsim.store.codec import Snapshot
from fedsim.store.folder import SUMMARY
from fedsim.store.identity import Identity

if TYPE_CHECKING:
    from fedsim.deployment.transport.superlink import SuperLink

logger = logging.getLogger("fedsim")

OWN_KEYS = ("quorum", "data.server", "runtime.timeout", "runtime.threads", "runtime.device")
"""The settings that only the server uses."""
_FAREWELL_SECONDS = 20.0
_EXPIRY_NOTICE = timedelta(days=30)


class Server(Runtime):
    """A site's state stays on its disk. The checkpoint holds only its name, so the two always go back together."""

    dispatcher: Dispatcher
    terms: Terms
    requires_everyone: bool
    """Whether the scenario states no quorum."""
    saves_every_round = keeps_secrets = True

    def __init__(self) -> None:
        super().__init__()
        self._committed: dict[str, str] = {}
        self._round = -1
        self._reports: dict[str, Any] = {}

    @classmethod
    def check_method(cls, spec: MethodSpec, settings: schema.Settings) -> None:
        for key, is_used, cause in (
            ("strategy", spec.pools_rows, f"{spec.name} pools the sites' rows"),
            ("strategy", spec.buffer, f"{spec.name} is asynchronous on a virtual clock"),
            ("client", spec.shares_rows, "it gives every site the same rows in one order"),
            ("devices", settings.devices, "it simulates the sites' speeds and absences"),
            ("evaluate.unseen", settings.evaluate.unseen, "it holds out clients and evaluates them at the server"),
            ("attack", settings.attack, "it simulates malicious clients"),
            ("privacy.audit", settings.privacy and settings.privacy.audit, "it reads training rows at the server"),
        ):
            if is_used:
                raise SettingError(key, f"{cause}, which only a simulation does. Remove it for a deployment.")

    def open(self, own: Kit, listener: socket.socket, keys: Keys, watch: Callable[[], None] = lambda: None) -> None:
        link = self.stack.enter_context(serving(own, listener, keys))
        self.dispatcher = Dispatcher(link, own.fingerprint, watch)
        self.stack.push(self._say_farewell)

    @contextmanager
    def started(self, federation: Federation, states: ClientStates, folder: Path) -> Iterator[None]:
        self._federation, self._states, self.min_count = federation, states, federation.settings.min_count
        self.connect(federation, folder)
        self._sites = self.scored_clients(federation)
        self._terms = self.terms.model_dump()
        yield

    @abstractmethod
    def connect(self, federation: Federation, folder: Path) -> None:
        """Open the dispatcher, and settle the terms."""

    def scored_clients(self, federation: Federation) -> FederatedData:
        data = federation.data
        if not (others := [site for site in self.dispatcher.sites if site not in data.clients]):
            return data
        # The test site tells its number of rows only with its metrics.
        rows = {site: data.row_counts(site) for site in data.clients} | dict.fromkeys(others, (0, 0, 1))
        return FederationInfo(data.preparation, data.sample.dtype, rows, data.seed)

    def send(self, request: Request) -> Iterator[PartialAggregate]:
        answers = self._ask(request)
        for chunk in self._sites.chunks(request.instructions, self._federation.plan.chunk):
            yield request.aggregate({site: _as_reply(answers.pop(site)) for site in chunk})

    def finish(self, round: Round) -> None:
        for site, answer in self._ask(hooks.plan_evaluation(self._federation.strategy, round, Op.FINISH, {})).items():
            if isinstance(answer, Failure):
                logger.warning("Site %s did not receive its final model: %s.", site, answer.reason)
            elif wire.FINISH in answer.parts:
                self._reports[site] = answer.parts[wire.FINISH]

    def reports(self, round: Round) -> dict[str, Any]:
        return self._reports

    def finishes_again(self, missing: Path | None) -> bool:
        """The sites have most likely gone home, and to wait for them would undo a finished run."""
        if missing:
            message = "%s is missing, and only the sites can give it. Start them, delete %s, and use --resume again."
            logger.warning(message, missing, SUMMARY)
        return False

    def _ask(self, request: Request) -> dict[str, SiteAnswer]:
        round, settings, orders = request.round, self._federation.settings, {}
        if round.number != self._round:  # the round before is in the checkpoint by now
            self._round, self._committed = round.number, {}
        for site, instruction in request.instructions.items():
            state = self._states.get(site).restore().get("name", "")
            states = {"state": state, "committed": self._committed.setdefault(site, state)}
            order = self.dispatcher.order(
                request.op.kind, round=round.number, **states, **wire.fields_of(request.header(site))
            )
            orders[site] = order, wire.enclose(self._terms, instruction)
        needed = len(orders) if self.requires_everyone else min(settings.quorum, len(orders))
        size = sum(part_bytes(name, part.like) for name, part in request.expected.items())
        answers = self.dispatcher.ask(
            orders, needed, settings.runtime.timeout, size, awaits_restarts=self.requires_everyone
        )
        for site, answer in answers.items():
            if self.requires_everyone and isinstance(answer, Absence):
                raise RunError(
                    f"round {round.number}: site {site} is required, and {answer.reason}. "
                    "Bring it back, or give the server a quorum, such as quorum=2."
                )
            if not isinstance(answer, Failure) and answer.head.state != "unchanged":
                is_new = answer.head.state == "new"
                self._states.propose({site: Snapshot.of({"name": orders[site][0].nonce}) if is_new else EMPTY})
        return answers

    def _say_farewell(self, kind: type[BaseException] | None, *_: object) -> None:
        """After Ctrl-C or SIGTERM the sites keep waiting, so that --resume needs nobody to restart them."""
        if kind is None or issubclass(kind, Exception):
            task = wire.FAIL if kind else wire.END
            self.dispatcher.ask(
                {site: (self.dispatcher.order(task), {}) for site in self.dispatcher.sites}, 0, _FAREWELL_SECONDS
            )


def _as_reply(answer: SiteAnswer) -> Reply | Failure:
    return answer if isinstance(answer, Failure) else Reply(answer.parts, answer.head.examples, answer.head.loss)


@contextmanager
def serving(own: Kit, listener: socket.socket, keys: Keys) -> Iterator["SuperLink"]:
    from fedsim.deployment.transport.superlink import SuperLink  # it is slow to import, and no site needs it

    link, certificate = SuperLink(keys), own.path / kit.CERTIFICATE
    with ExitStack() as stack:
        try:
            stack.enter_context(link.serving(listener, certificate, own.path / kit.SERVER_KEY))
        except (ssl.SSLError, OSError):
            raise InputError(
                f"{certificate}: it and {kit.SERVER_KEY} do not match. Copy both again, or run `fedsim deploy renew`."
            ) from None
        yield link


class ServerWithoutRows(Server):
    """It knows of the data only what real sites agree on."""

    def __init__(self, own: Kit, sites: list[str]) -> None:
        """`sites` are those that take part, unless the run has begun with others."""
        super().__init__()
        self._kit = own
        self._invited = in_site_order(sites)
        self._test_sites: list[str] = []

    @abstractmethod
    def _reach(self, sites: list[str]) -> None:
        """Open the dispatcher."""

    @abstractmethod
    def _with_newcomers(self, agreement: Agreement, sites: list[str]) -> Agreement:
        """For a run that is resumed, and that began without these sites."""

    def prepare(self, document: Document, stored: Identity | None, build: Build) -> Federation:
        agreement = Agreement.model_validate(stored.agreement) if stored and stored.agreement else None
        if stored and not agreement:
            raise InputError("--resume: that folder holds a simulation. Name the deployment's own with --out.")
        if not (agreement or self._invited):
            raise InputError(f"{self._kit.path}: it admits no site. Add one with `fedsim deploy add`.")
        sites = self._invited
        with document.locating():
            settings = schema.validate(document.values)
            if settings.data.test_site:
                sites, *self._test_sites = without_test_site(sites, settings.data.test_site)
        self.requires_everyone = document.values.get("quorum") is None
        self._find_own_rows(document)
        if not agreement:  # a resume waits with this, because one that is refused should not end the sites
            self._start(sites)
            run = f"{datetime.now(UTC):%Y-%m-%d-%H%M}-{secrets.token_hex(3)}"
            agreement = agree(self.dispatcher, run, sites, settings.has_secure_sum)
        elif newcomers := [site for site in sites if site not in agreement.sites]:
            agreement = self._with_newcomers(agreement, newcomers)
        federation = build(agreement.loaded)
        self._agreement, self.terms, federation.agreement = agreement, agreement.terms, agreement.model_dump()
        return federation

    def connect(self, federation: Federation, folder: Path) -> None:
        self._start(self._agreement.sites)

    def _find_own_rows(self, document: Document) -> None:
        """The scenario is the same in every kit, so only the server's manifest names its rows."""
        if self._kit.manifest.server_rows and not document.is_overridden("data.server"):
            document.values["data"]["server"] = self._kit.manifest.server_rows
        with document.locating():  # before the sites are waited for
            server_source(document, schema.validate(document.values))

    def _start(self, sites: list[str]) -> None:
        sites = [*sites, *self._test_sites]
        if not hasattr(self, "dispatcher"):
            self._reach(sites)
        self.dispatcher.sites = sites


class KitServer(ServerWithoutRows):
    """The server of a kit that has its own scenario."""

    def __init__(self, own: Kit, listener: socket.socket) -> None:
        super().__init__(own, list(own.admitted().values()))
        check_credentials(own)
        self._listener = listener
        self._status, self._status_due = ServerStatus(), 0.0

    def connect(self, federation: Federation, folder: Path) -> None:
        super().connect(federation, folder)
        self._status.run, self._status_due = folder.absolute(), 0.0

    def finishes_again(self, missing: Path | None) -> bool:
        """The server may have been killed between its summary and its farewell, which it says as it closes."""
        logger.info("The run has finished. Any site that is still waiting is now told so.")
        self._start(self._agreement.sites)
        return super().finishes_again(missing)

    def _with_newcomers(self, agreement: Agreement, sites: list[str]) -> Agreement:
        logger.warning("A run keeps the sites that it began with, so %s joins only the next.", sites[0])
        return agreement

    def _reach(self, sites: list[str]) -> None:
        with suppress(OSError):  # the kit may be mounted for reading only
            self.stack.enter_context(status_files.running(self._kit.path / kit.RUNS))
        self.open(self._kit, self._listener, self._kit.admitted, self._write_status)
        logger.info("Listening on %s for %s.", Address(*self._listener.getsockname()[:2]), ", ".join(sites))

    def _write_status(self) -> None:
        if time.monotonic() >= self._status_due:
            self._status_due = time.monotonic() + 1
            self._status.sites = {site: SiteStatus(presence=word) for site, word in self.dispatcher.presence().items()}
            with suppress(OSError):
                status_files.write(self._kit.path / kit.RUNS / status_files.STATUS, self._status)


def check_credentials(own: Kit) -> None:
    own.warn_if_exposed(kit.SERVER_KEY)
    path = own.path / kit.CERTIFICATE
    end, now = certificates.read_certificate(path).not_valid_after_utc, datetime.now(UTC)
    fix = "Run `fedsim deploy renew` on the kits' folder, and copy server.crt and server.key here."
    if end < now:
        raise InputError(f"{path}: the certificate expired on {end:%Y-%m-%d}. {fix}")
    if end < now + _EXPIRY_NOTICE:
        logger.warning("%s: the certificate expires on %s. %s", path, f"{end:%Y-%m-%d}", fix)
