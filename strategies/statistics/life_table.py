"""The product-limit estimate and the log-rank test, from counts on a grid of times."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from fedsim.clients.statistics.base import Floats
from fedsim.strategies.statistics.base import Z_95, runs_of


class Counts(NamedTuple):
    """One group. A row of `events` or `censored` has those since the grid's previous time, and those at its own."""

    events: Floats
    censored: Floats
    rows: float
    """The group's size, including rows that outlast the grid."""

    def at_start(self) -> Floats:
        leaving = self.events + self.censored
        return np.asarray(self.rows - leaving.cumsum().reshape(leaving.shape) + leaving)

    def at_risk(self) -> Floats:
        """As in a life table, a row that is censored between two times is at risk for half of the events there."""
        return self.at_start() - self.censored * [0.5, 0]


def curve(counts: Counts, times: Floats) -> dict[str, Floats]:
    """Estimate survival at each time at which a row leaves. The band is Greenwood's, on the log(-log) scale."""
    events, at_risk = counts.events.ravel(), counts.at_risk().ravel().clip(min=0.5)
    with np.errstate(divide="ignore", invalid="ignore"):
        survival = np.cumprod(1 - events / at_risk)[1::2]
        reach = Z_95 * np.sqrt(np.cumsum(events / (at_risk * (at_risk - events)))[1::2]) / -np.log(survival)
    low, high = (survival ** np.exp(side * np.nan_to_num(reach)) for side in (1, -1))
    columns = {"time": times, "at_risk": counts.at_start()[:, 0]}
    columns |= {"events": counts.events.sum(axis=1), "censored": counts.censored.sum(axis=1)}
    is_step = columns["events"] + columns["censored"] > 0
    return {name: own[is_step] for name, own in (columns | {"survival": survival, "low": low, "high": high}).items()}


def medians(counts: Counts, times: Floats) -> list[float | None]:
    """The first times at which the curve, and the low and high ends of its band, reach one half."""
    found = curve(counts, times)
    reached = (found["time"][found[name] <= 0.5 + 1e-12] for name in ("survival", "low", "high"))
    return [float(own[0]) if len(own) else None for own in reached]


def log_rank(groups: list[Counts]) -> tuple[float, float] | None:
    """The chi-square and its p-value, if two groups are at risk at some event."""
    events = np.array([group.events.ravel() for group in groups])
    at_risk = np.array([group.at_risk().ravel() for group in groups])
    all_events, all_at_risk = events.sum(axis=0), at_risk.sum(axis=0).clip(min=0.5)
    shares, excess = at_risk / all_at_risk, events.sum(axis=1)
    excess -= shares @ all_events
    variance = all_events * (all_at_risk - all_events) / (all_at_risk - 1).clip(min=1)
    covariance = np.diag(shares @ variance) - (shares * variance) @ shares.T
    if not (freedom := np.linalg.matrix_rank(covariance, 1e-9, hermitian=True)):
        return None
    statistic = float(excess @ np.linalg.pinv(covariance, 1e-12, hermitian=True) @ excess)
    return statistic, float(chdtrc(freedom, statistic))


def in_lumps(counts: Counts, least: int) -> Counts | None:
    """Counts to publish: each is 0 or at least `least`, and so is any difference of the numbers at risk.

    A run of events moves to the time of its last, where the curve is then right. A run of censorings moves to the
    step nearest its middle. None if the group has a few events in all, since its curve would count them.
    """
    events, censored = counts.events.sum(axis=1), counts.censored.sum(axis=1)
    if counts.rows < least or 0 < events.sum() < least:
        return None
    lumps = np.zeros((2, len(events), 2))
    steps, so_far = np.array(runs_of(events, least), np.int64), events.cumsum()
    lumps[0, steps, 1] = np.diff(so_far[steps], prepend=0)
    ends, censored_so_far = runs_of(censored, least), censored.cumsum()
    for end, size in zip(ends, np.diff(censored_so_far[ends], prepend=0), strict=True):
        middle = censored_so_far.searchsorted(censored_so_far[end] - size / 2)
        if (later := steps.searchsorted(middle)) < len(steps):
            is_nearer = so_far[steps[later]] - so_far[middle] <= lumps[0, steps[later], 1] / 2
            middle = steps[later] if is_nearer else middle
        lumps[1, middle, 1] += size
    # The curve ends a step early if that would show a few rows to be left, or fall to 0 where some outlived it.
    if len(leaving := np.flatnonzero(lumps.any(axis=(0, 2)))):
        left, is_outlived = counts.rows - lumps.sum(), censored[leaving[-1] :].any()
        if 0 < left < least or (not left and is_outlived and not lumps[1, leaving[-1]].any()):
            lumps[:, leaving[-1]] = 0
    return Counts(lumps[0], lumps[1], counts.rows)
