"""A site's work for one run: it prepares its own rows, answers each order, and keeps what is its own."""

import logging
import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from itertools import repeat
from pathlib import Path

import torch

from fedsim.common.errors import CODE_FAILURES, InputError, RunError, describe
from fedsim.common.parts import Parts, part_bytes, tensors_of
from fedsim.common.randomness import secret_globals
from fedsim.common.version import __version__
from fedsim.core.replies import WITHHELD, Failure, Reply, error_in_form
from fedsim.core.round import Header, Op
from fedsim.data.federated_statistics import Summaries, Unlisted, Unsettled
from fedsim.data.summaries import Disagreement
from fedsim.deployment import kit, sent_log, wire
from fedsim.deployment.budget import cost_of
from fedsim.deployment.kit import Kit
from fedsim.deployment.limits import LEDGER, Cost
from fedsim.deployment.own_rows import OwnRows, facts_of
from fedsim.deployment.site_store import SiteStore, write_result
from fedsim.deployment.status_files import SiteProgress
from fedsim.deployment.transport.envelopes import Envelope
from fedsim.deployment.wire import ErrorCode, Order, Progress, Receipt, Terms
from fedsim.engine.joining import gains_of_joining
from fedsim.runtimes.federation import Federation
from fedsim.store.checkpoint import EMPTY
from fedsim.store.codec import Snapshot
from fedsim.store.folder import JOINING, write_csv
from fedsim.transforms.disclosure_floor import DisclosureFloor
from fedsim.transforms.example_level import DP_SGD, SPENT, ExampleLevel
from fedsim.transforms.privacy.accounting import Ledger
from fedsim.transforms.privacy.masking import ADVERTISE
from fedsim.transforms.privacy.ring import OUT_OF_RANGE, OutOfRange
from fedsim.transforms.privacy.summing import Summand

logger = logging.getLogger("fedsim")

_OF_A_TEST_SITE = [(op.kind, op) for op in (Op.SCORE, Op.VALIDATE)]


class SiteWork:
    def __init__(
        self,
        own: Kit,
        rows: OwnRows,
        folder_of: Callable[[str], Path],
        charge: Callable[[Cost], bool],
        results: Path | None = None,
    ) -> None:
        """`folder_of` gives the folder of a run's state, where the final model also goes unless `results` is given.

        `charge` records a round of DP-SGD in the site's budget, or refuses it.
        """
        self.name = own.manifest.site
        self.result: Path | None = None
        self.progress = SiteProgress()
        self._kit = own
        self._rows = rows
        self._folder_of = folder_of
        self._charge = charge
        self._results = results
        self._process = secrets.token_hex(8)
        self._ready: tuple[Terms, Federation] | None = None
        self._store: SiteStore | None = None
        self._summand: Summand | None = None
        self._error_code: ErrorCode = "failed"
        self._said_round = 0

    def receipt_for(self, error: InputError) -> Receipt:
        """All that the server is told of an error from `opened` or `answer`."""
        if isinstance(error, Unlisted) and error.key == "data.classes":
            return Receipt(error="unlisted")
        return Receipt(error="differs" if isinstance(error, Disagreement) else self._error_code)

    def opened(self, envelope: Envelope) -> tuple[Order, Parts]:
        self._error_code = "mismatch"
        try:
            order, instruction = wire.unseal(Order, envelope)
        except ValueError:
            raise InputError(f"{self._kit.address}: its messages are not those of fedsim {__version__}.") from None
        if order.version != __version__:
            raise InputError(
                f"the server has fedsim {order.version[:20]!r}, and this site {__version__}. Install the same."
            )
        if order.fingerprint != self._kit.fingerprint:
            raise InputError(
                f"{self._kit.path}: its {kit.SCENARIO} or its {kit.FILES}/ differ from the server's. Undo the change, "
                "or ask the coordinator for the current kit."
            )
        return order, instruction

    def answer(self, order: Order, parts: Parts) -> tuple[Receipt, Parts]:
        if order.task in (wire.END, wire.FAIL):
            return Receipt(), {}
        if self._rows.only_tests and (order.task, order.op) not in _OF_A_TEST_SITE:
            return self._failure(order, "it is the data.test_site, and the server asked for more than a test")
        self._error_code = "unfit"
        if order.task == wire.ADD_UP:
            return self._add_up(order, parts)
        terms = Terms.model_validate(parts[wire.TERMS])
        if order.task == wire.SUMMARISE:
            if terms.earlier:
                raise InputError(f"{self._kit.address}: it asks for summaries without the disclosure floor.")
            return Receipt(), {wire.SUMMARISE: self._progress(terms).model_dump()}
        try:
            federation = self._prepared(terms)
        except Unsettled:
            raise InputError(f"{self._rows.origin}: it is not the data that this run began with. Give that.") from None
        self._error_code = "lost"
        if self._store is None:
            self._store = self._open_store(terms, federation, self._rows.may_change)
            for transform in federation.transforms:
                if isinstance(transform, ExampleLevel):
                    transform.site_ledger = Ledger(self._store.folder / LEDGER)
        stored = self._store.get(order.state)
        self._store.keep_only(order.state, order.committed)
        torch.set_num_threads(federation.plan.threads)
        if order.op not in tuple(Op):
            return self._failure(order, "the server asked for something that fedsim does not do")
        header, instruction = Header(Op(order.op), order.topic, orders=order.orders), wire.instruction_in(parts)
        data = federation.data.data_of(self._rows.client_in(terms), order.round)
        floor = DisclosureFloor(self._rows.floor, federation.client, federation.spec, data)
        worker, settings = federation.worker(floor), federation.settings
        seeding = partial(secret_globals, self._store.secret_for(header, instruction))
        if header.op is Op.FINISH:
            folder = self._results or self._store.folder
            try:
                with seeding(settings.seed, "export", "", order.round):
                    view = worker.final_view(self.name, order.round)
                    write_result(federation, instruction, stored, view, self.progress.metrics, folder)
                    report = floor.screen_report(worker.report(stored))
                if settings.evaluate.alone:
                    logger.info("Training on this site's rows alone, to compare. The result stays here.")
                    write_csv(folder / JOINING, gains_of_joining(federation, data, instruction, stored))
            except CODE_FAILURES as error:
                return self._failure(order, describe(error))
            self.result = folder
            return Receipt(), {} if report is None else {wire.FINISH: report}
        if header.op.kind == "train" and settings.privacy_level == "example":
            ordered_noise, *_ = header.orders.get(DP_SGD) or [0.0]
            if not self._charge(cost_of(settings, data.train_rows, ordered_noise)):
                return self._failure(order, f"training would pass max_epsilon in {kit.LIMITS}", "limit")
        self.progress.round = order.round
        outcome, state = worker.answer(header, instruction, stored, data, seeding)
        if header.op.kind == "evaluate" and header.op is not Op.VALIDATE and isinstance(outcome, Reply):
            self.progress.metrics = floor.metrics
        return self._receipt(order, outcome, state)

    def _receipt(self, order: Order, outcome: Reply | Failure, state: Snapshot | None) -> tuple[Receipt, Parts]:
        if (reason := error_in_form(outcome)) == WITHHELD:
            return Receipt(error="withheld"), {}
        if reason:
            return self._failure(order, reason, _kind_of(outcome, reason))
        assert self._store
        assert isinstance(outcome, Reply)
        try:
            for name, part in outcome.parts.items():
                part_bytes(name, part)
        except TypeError as error:
            return self._failure(order, str(error))
        receipt = Receipt(examples=int(outcome.examples), loss=None if outcome.loss is None else float(outcome.loss))
        if state is EMPTY:
            receipt.state = "empty"
        elif state is not None:
            self._store.put(order.nonce, state)
            receipt.state = "new"
        if order.task == "train" and (receipt.loss is not None or order.round != self._said_round):
            self._said_round = order.round  # a round may have many steps
            logger.info("round %d%s", order.round, "" if receipt.loss is None else f"  train_loss {receipt.loss:.4f}")
        return receipt, outcome.parts

    def _progress(self, terms: Terms) -> Progress:
        try:
            federation = self._prepared(terms)
        except Unsettled:
            shares = self._rows.pool.shares
            return Progress(process=self._process, shares=shares.filled(repeat(0)) if self._rows.is_masked else shares)
        # The run begins with these rows, even if the site restarts before its first round.
        self._open_store(terms, federation, takes_new_rows=True)
        return Progress(process=self._process, facts=facts_of(federation, self.name, self._rows.floor))

    def _open_store(self, terms: Terms, federation: Federation, takes_new_rows: bool) -> SiteStore:
        data = federation.identity.data
        return SiteStore(self._folder_of(terms.run), data["sha256"], takes_new_rows, data.get("written", ""))

    def _add_up(self, order: Order, instruction: Parts) -> tuple[Receipt, Parts]:
        """One phase of a secure sum of the latest pass's shares."""
        if instruction["phase"] == ADVERTISE:
            numbers = self._rows.pool.shares.vector(Summaries.model_validate(instruction["layout"]))
            try:
                self._summand = Summand(self.name, numbers)
            except OutOfRange as error:
                raise InputError(f"{self._rows.origin}: in a column's sums, {error}. Use larger units.") from None
        if self._summand is None:
            return self._failure(order, "it restarted during secure aggregation")
        try:
            return Receipt(), {wire.ADD_UP: self._summand.answer(instruction["phase"], instruction[wire.ADD_UP])}
        except (ValueError, KeyError) as error:
            return self._failure(order, describe(error))

    def _prepared(self, terms: Terms) -> Federation:
        """The rows and the model are loaded once for a run."""
        if self._ready is None or self._ready[0] != terms:
            self._ready = self._store = None
            is_outside = self._rows.only_tests or self.name in terms.joined
            if self.name not in terms.sites and not is_outside:
                raise InputError(f"the run began without site {self.name}. It can join the next one.")
            try:
                self._ready = terms, self._rows.federation(terms)
            except Unsettled:
                if not is_outside:
                    raise
                raise InputError(
                    f"{self._rows.origin}: its columns are not those of the other sites. Match them."
                ) from None
        return self._ready[1]

    def _failure(self, order: Order, cause: str, code: ErrorCode = "failed") -> tuple[Receipt, Parts]:
        logger.warning("Site %s, round %d: %s. The server is not told the cause.", self.name, order.round, cause)
        return Receipt(error=code), {}


def logged(runs: Path, order: Order | None, receipt: Receipt, parts: Parts, **more: str) -> Envelope:
    """A reply, which is in the log before it can leave. JSON is given in full, and tensors by size and digest."""
    sealed = wire.seal(receipt, parts)
    shown = {
        name: {"bytes": part_bytes(name, part), "sha256": sha256(sealed.blocks[name]).hexdigest()}
        if tensors_of(part)
        else part
        for name, part in parts.items()
    }
    asked = order.model_dump(include={"task", "round"}) if order else {}
    sent_log.append(runs, **more, **asked, **receipt.model_dump(exclude_none=True), parts=shown)
    return sealed


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"{error.filename or folder}: {error.strerror}. Check the disk.") from None


def _kind_of(outcome: object, reason: str) -> ErrorCode:
    if isinstance(outcome, Reply) and isinstance(outcome.loss, float) and not math.isfinite(outcome.loss):
        return "diverged"
    return "range" if reason.startswith(OUT_OF_RANGE) else "limit" if SPENT in reason else "failed"
