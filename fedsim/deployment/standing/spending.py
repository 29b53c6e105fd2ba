"""The epsilon that a standing site tells its server of."""

import json
import math
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from fedsim.common.errors import InputError
from fedsim.deployment import kit
from fedsim.deployment.budget import Budget
from fedsim.deployment.kit import Kit
from fedsim.deployment.limits import LEDGER, Limits
from fedsim.deployment.standing.process import StudyProcess
from fedsim.deployment.standing.study import stamps

_SECONDS_BETWEEN = 10.0
"""While a study is charging the ledger every round."""


class Spending:
    def __init__(self, own: Kit) -> None:
        self._kit, self._ledger = own, own.path / kit.RUNS / LEDGER
        self._epsilon: float | None = None
        self._stamps: object = None
        self._time = -math.inf

    def epsilon(self, is_working: bool) -> float | None:
        """None if there is none, or no bound."""
        now = stamps([self._ledger, self._kit.path / kit.LIMITS])
        is_due = not is_working or time.monotonic() > self._time + _SECONDS_BETWEEN
        if now != self._stamps and is_due and self._ledger.exists():
            # The accountant's Fourier transforms grow with epsilon, and scipy keeps the tables of each size.
            process = StudyProcess(_work_out, self._kit)
            self._epsilon, self._stamps, self._time = json.loads(process.received() or "null"), now, time.monotonic()
            process.stop(0)
        return self._epsilon


def _work_out(pipe: Connection, own: Kit) -> None:
    epsilon = math.inf
    with suppress(InputError):  # the site's own status gives it
        epsilon = Budget(own.path / kit.RUNS, Limits.read(own.path / kit.LIMITS)).epsilon()
    pipe.send_bytes(json.dumps(epsilon if 0 < epsilon < math.inf else None).encode())
