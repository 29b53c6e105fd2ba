"""When each client is online."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Numbers = NDArray[np.int64]
Span = tuple[float, float]
"""From a start up to, but not including, an end."""


class Availability:
    """Spans of time by client number, each repeated every `period` if it has one. A client without any is always on."""

    def __init__(
        self, clients: int, spans: Mapping[int, tuple[Iterable[Span], float | None]], regular: Floats | None = None
    ) -> None:
        """`regular` has a row of client, start, end and period for each of many more clients with one span."""
        self._always = np.ones(clients, bool)
        rows = []
        for client, (own, period) in spans.items():
            joined = _joined(own, period)
            self._always[client] = period is not None and any(end - start >= period for start, end in joined)
            rows += [] if self._always[client] else [(client, start, end, period or 0) for start, end in joined]
        table = np.array(rows, float).reshape(-1, 4)
        if regular is not None:
            self._always[regular[:, 0].astype(int)] = False
            table = np.concatenate([table, regular[regular[:, 1] < regular[:, 2]]])
        table = table[np.argsort(table[:, 0], kind="stable")]
        self._owners, self._starts, self._periods = table[:, 0].astype(int), table[:, 1], table[:, 3]
        self._ends = table[:, 2]
        self._edges = np.concatenate([[0], np.cumsum(np.bincount(self._owners, minlength=clients))])
        self.longest_period = float(self._periods.max(initial=0))
        self.last_change = float(self._starts.max(initial=0))
        """No client comes online for the first time after this."""

    def until(self, time: float, clients: Numbers | None = None) -> Floats:
        """When each of these clients, or of all, next goes offline. For one that is offline already it is `time`."""
        clients = np.arange(len(self._always)) if clients is None else clients
        until = np.where(self._always[clients], np.inf, time)
        if not len(self._owners):
            return until
        counts = self._edges[clients + 1] - self._edges[clients]
        asker = np.repeat(np.arange(len(clients)), counts)
        spans = np.arange(len(asker)) + (self._edges[clients] - np.cumsum(counts) + counts)[asker]
        starts, periods = self._starts[spans], self._periods[spans]
        shift = _cycles(time, starts, periods) * periods
        has_begun = starts + shift <= time
        np.maximum.at(until, asker[has_begun], (self._ends[spans] + shift)[has_begun])
        return until

    def online(self, time: float, clients: Numbers | None = None) -> Mask:
        return self.until(time, clients) > time

    def next_return(self, time: float, among: Mask | None = None) -> float:
        """The first moment after `time` at which a client comes online, or infinity."""
        starts = self._starts + (_cycles(time, self._starts, self._periods) + 1) * self._periods
        is_ahead = starts > time if among is None else (starts > time) & among[self._owners]
        return float(starts[is_ahead].min(initial=np.inf))


def _cycles(time: float, starts: Floats, periods: Floats) -> Floats:
    """How often each span has repeated. A start is always `start + cycles * period`, so rounding cannot skip it."""
    repeats = periods > 0
    cycles: Floats = np.floor(np.divide(time - starts, periods, np.zeros(len(repeats)), where=repeats))
    cycles += starts + (cycles + 1) * periods <= time
    cycles -= starts + cycles * periods > time
    return cycles


def _joined(spans: Iterable[Span], period: float | None) -> list[Span]:
    """Spans that touch are one, also across the end of a period, so that no work is cut off between them."""
    joined: list[Span] = []
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((start, end))
    if period and len(joined) > 1 and joined[0][0] + period <= joined[-1][1]:
        return [*joined[1:-1], (joined[-1][0], joined[0][1] + period)]
    return joined
