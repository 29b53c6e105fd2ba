"""The site of a kit with its own scenario. It answers the server until that one run ends."""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedsim.common.errors import InputError, RunError
from fedsim.common.parts import Parts
from fedsim.deployment import status_files, wire
from fedsim.deployment.budget import Budget
from fedsim.deployment.connection import Connection
from fedsim.deployment.kit import Kit
from fedsim.deployment.own_rows import OwnRows
from fedsim.deployment.site_work import SiteWork, logged, writing
from fedsim.deployment.transport.envelopes import Envelope
from fedsim.deployment.wire import Order, Receipt

_ONE_AT_A_TIME = threading.Lock()  # a rehearsal has several sites in a process, and they share its generators


class Site:
    def __init__(self, own: Kit, rows: OwnRows, runs: Path, results: Path | None = None) -> None:
        """`results` is where the final model goes, if not beside the run's state under `runs`."""
        self.name = own.manifest.site
        self._runs = runs
        self._work = SiteWork(own, rows, runs.joinpath, Budget(runs, rows.limits).charge, results)

    @property
    def result(self) -> Path | None:
        return self._work.result

    def serve(self, connection: Connection) -> None:
        """Answer the server until the run ends."""
        heard = partial(status_files.note_heard, self._runs)
        with writing(self._runs), status_files.running(self._runs), connection.alive(heard):
            while self._answer(*connection.receive()):
                status_files.write(self._runs / status_files.PROGRESS, self._work.progress)

    def _answer(self, envelope: Envelope, send: Callable[[Envelope, bool], None]) -> bool:
        order = None
        try:
            order, instruction = self._work.opened(envelope)
            with _ONE_AT_A_TIME:
                receipt, parts = self._work.answer(order, instruction)
        except InputError as error:
            send(self._sealed(order, self._work.receipt_for(error), {}), False)
            raise
        is_last = order.task in (wire.END, wire.FAIL)
        send(self._sealed(order, receipt, parts), not is_last)
        if order.task == wire.FAIL:
            raise RunError("the run has failed at the server. Start this site again when the coordinator resumes it.")
        return not is_last

    def _sealed(self, order: Order | None, receipt: Receipt, parts: Parts) -> Envelope:
        return logged(self._runs, order, receipt, parts)
