"""A site's line to the server. It mends itself, and says in plain words why it cannot."""

import logging
import math
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TypeVar

import httpx

from fedsim.common.errors import InputError, RunError
from fedsim.deployment import certificates, kit
from fedsim.deployment.kit import Kit
from fedsim.deployment.transport.envelopes import Envelope
from fedsim.deployment.transport.supernode import FAST_SECONDS, SLOW_SECONDS, SuperNode

logger = logging.getLogger("fedsim")

_BEAT_SECONDS = 3.0
_LONGEST_PAUSE = 3.0
_UPLOADS = 5
_EXPIRED, _WRONG_HOST = (9, 10), (62, 64)  # OpenSSL's codes
Result = TypeVar("Result")


class Connection:
    def __init__(self, own: Kit, extra_ca: Path | None = None, patience: float = math.inf) -> None:
        """`patience` is how many seconds the server may be out of reach."""
        self._kit = own
        self._patience = patience
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for path in filter(None, (own.path / kit.CA, extra_ca)):
            certificates.read_certificate(path)
            trust.load_verify_locations(path)
        key = certificates.read_key(own.path / kit.SITE_KEY)
        try:
            self._node = SuperNode(str(own.address), trust, key, own.address.is_loopback)
        except (ValueError, ImportError, httpx.InvalidURL):
            raise InputError("HTTPS_PROXY or ALL_PROXY: fedsim cannot use it. Write http://HOST:PORT.") from None
        self._is_active = False
        self._heard: Callable[[], None] = lambda: None
        self._last_beat = -math.inf
        """When the server last answered a heartbeat."""
        self._received = self._unawaited = -math.inf

    def test(self) -> None:
        """Raises unless the server answers, its certificate is trusted, and it takes this key and this clock."""
        self._persist(lambda: None)

    @contextmanager
    def alive(self, heard: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Tell the server every few seconds that this site is there, also while it works.

        `heard` is called whenever the server answers.
        """
        self._heard = heard
        has_ended = threading.Event()

        def beat() -> None:
            while not has_ended.wait(_BEAT_SECONDS):
                with suppress(httpx.HTTPError, RuntimeError, ValueError):
                    if self._is_active:
                        self._beat()
                        heard()

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()
            self._node.close()

    def _beat(self) -> None:
        sent = time.monotonic()
        try:
            is_awaited = self._node.beat()
        except httpx.HTTPStatusError as error:
            if error.response.status_code == httpx.codes.UNAUTHORIZED:  # a new server knows nothing of the work
                self._unawaited = sent
            raise
        self._last_beat, self._unawaited = time.monotonic(), -math.inf if is_awaited else sent

    def is_withdrawn(self) -> bool:
        """Whether a heartbeat has shown that the server no longer waits for a reply to its last instruction."""
        return self._unawaited > self._received

    def receive(self) -> tuple[Envelope, Callable[[Envelope, bool], None]]:
        """The next instruction, and the function that sends its reply. That takes whether to insist."""
        while (received := self._persist(self._node.receive)) is None:
            pass
        (message, envelope), self._received = received, time.monotonic()

        def answer(reply: Envelope, insists: bool) -> None:
            parcel = self._node.wrap(reply, message)
            if not insists:  # the server may be gone as soon as it has the reply
                with suppress(httpx.HTTPError):
                    self._node.send(parcel)
                return
            for _ in range(_UPLOADS):
                if self._persist(lambda: self._node.send(parcel), survives_restart=False) is not False:
                    return

        return envelope, answer

    def _persist(self, call: Callable[[], Result], survives_restart: bool = True) -> Result | None:
        lost_at, pause = None, 0.05
        while True:
            try:
                if not self._is_active:
                    self._node.activate()
                    self._is_active = True
                    self._heard()
                    if self._patience:
                        logger.info("Site %s is connected to %s.", self._kit.manifest.site, self._kit.address)
                    lost_at = None
                return call()
            except httpx.HTTPStatusError as error:
                self._refuse_if_turned_away(error.response)
                if error.response.status_code == httpx.codes.UNAUTHORIZED:  # a new server knows this node anew
                    self._is_active = False
                    if not survives_restart:
                        return None
                    continue
                cause = f"it answered with HTTP status {error.response.status_code}"
            except (httpx.HTTPError, ValueError) as error:
                self._refuse_if_untrusted(error)
                if lost_at and isinstance(error, httpx.TransportError):  # a long transfer may break more than once
                    lost_at = max(lost_at, self._last_beat)
                cause = str(error).rstrip(".") or type(error).__name__
                cause = f"the proxy says {cause}" if isinstance(error, httpx.ProxyError) else cause
            problem = (
                f"the server at {self._kit.address} cannot be reached: {cause}. Check that `fedsim deploy server` "
                "runs, and that a firewall or HTTPS_PROXY lets this machine through."
            )
            is_new, lost_at = lost_at is None, lost_at or time.monotonic()
            if time.monotonic() - lost_at >= self._patience:
                raise RunError(problem)
            if is_new:
                logger.warning("Site %s keeps trying, because %s", self._kit.manifest.site, problem)
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    def _refuse_if_turned_away(self, response: httpx.Response) -> None:
        if response.status_code == httpx.codes.UNAUTHORIZED and "date" in response.headers:
            ahead = (datetime.now(UTC) - parsedate_to_datetime(response.headers["date"])).total_seconds()
            # An active node is refused for its clock too, but then it is refused again as it activates.
            if not self._is_active and not -SLOW_SECONDS < ahead < FAST_SECONDS:
                raise InputError(
                    f"this machine's clock is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} that of "
                    f"{self._kit.address}, which allows {FAST_SECONDS} s ahead and {SLOW_SECONDS} s behind. "
                    "Set both by a time server."
                )
        is_stranger = response.status_code == httpx.codes.UNAUTHORIZED and not self._is_active
        if is_stranger or response.status_code == httpx.codes.FORBIDDEN:
            raise InputError(
                f"{self._kit.path / kit.SITE_KEY}: the server at {self._kit.address} does not admit this key. "
                "It is revoked, or belongs to another federation. Ask the coordinator for a new kit."
            )

    def _refuse_if_untrusted(self, error: BaseException | None) -> None:
        while error and not isinstance(error, ssl.SSLCertVerificationError):
            error = error.__cause__ or error.__context__
        if not isinstance(error, ssl.SSLCertVerificationError):
            return
        if error.verify_code in _EXPIRED:
            problem = "has expired, or this machine's date is wrong. Ask the coordinator to run `fedsim deploy renew`"
        elif error.verify_code in _WRONG_HOST:
            problem = "is for another address. Ask the coordinator for a kit with the right one"
        else:
            problem = (
                f"was not issued by {self._kit.path / kit.CA}. Check that the kit belongs to this server. If your "
                "institution's proxy or CA signs it, give that CA with --ca"
            )
        raise InputError(f"{self._kit.address}: the server's certificate {problem}.")
