"""When each client is online."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Span = tuple[float, float]
"""From a start up to, but not including, an end."""


class Availability:
    """Spans of time by client number, each repeated every `period` if it has one. A client without any is always on."""

    def __init__(self, clients: int, spans: Mapping[int, tuple[Iterable[Span], float | None]]) -> None:
        self._always = np.ones(clients, bool)
        rows = []
        for client, (own, period) in spans.items():
            joined = _joined(own, period)
            self._always[client] = period is not None and any(end - start >= period for start, end in joined)
            rows += [] if self._always[client] else [(client, start, end, period or 0) for start, end in joined]
        table = np.array(rows, float).reshape(-1, 4)
        self._owners, self._starts, self._periods = table[:, 0].astype(int), table[:, 1], table[:, 3]
        self._ends = table[:, 2]
        self.longest_period = float(self._periods.max(initial=0))
        self.last_change = float(self._starts.max(initial=0))
        """No client comes online for the first time after this."""
        self._last: tuple[float, Floats] | None = None

    def until(self, time: float) -> Floats:
        """When each client next goes offline. For one that is offline already it is `time`."""
        if self._last is None or self._last[0] != time:
            until, shift = np.where(self._always, np.inf, time), self._cycles(time) * self._periods
            has_begun = self._starts + shift <= time
            np.maximum.at(until, self._owners[has_begun], (self._ends + shift)[has_begun])
            self._last = time, until
        return self._last[1]

    def online(self, time: float) -> Mask:
        return self.until(time) > time

    def next_return(self, time: float, among: Mask | None = None) -> float:
        """The first moment after `time` at which a client comes online, or infinity."""
        starts = self._starts + (self._cycles(time) + 1) * self._periods
        is_ahead = starts > time if among is None else (starts > time) & among[self._owners]
        return float(starts[is_ahead].min(initial=np.inf))

    def _cycles(self, time: float) -> Floats:
        """How often each span has repeated. A start is always `start + cycles * period`, so rounding cannot skip it."""
        repeats = self._periods > 0
        cycles: Floats = np.floor(np.divide(time - self._starts, self._periods, np.zeros(len(repeats)), where=repeats))
        cycles += self._starts + (cycles + 1) * self._periods <= time
        cycles -= self._starts + cycles * self._periods > time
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
