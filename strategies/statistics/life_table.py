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


def _estimates(counts: Counts) -> dict[str, Floats]:
    """Survival just before each time and at it, in turn. The band is Greenwood's, on the log(-log) scale."""
    events, at_risk = counts.events.ravel(), counts.at_risk().ravel().clip(min=0.5)
    with np.errstate(divide="ignore", invalid="ignore"):
        survival = np.cumprod(1 - events / at_risk)
        reach = Z_95 * np.sqrt(np.cumsum(events / (at_risk * (at_risk - events)))) / -np.log(survival)
    low, high = (survival ** np.exp(side * np.nan_to_num(reach)) for side in (1, -1))
    return {"survival": survival, "low": low, "high": high}


def curve(counts: Counts, times: Floats) -> dict[str, Floats]:
    """Estimate survival at each time at which a row leaves."""
    columns = {"time": times, "at_risk": counts.at_start()[:, 0]}
    columns |= {"events": counts.events.sum(axis=1), "censored": counts.censored.sum(axis=1)}
    is_step = columns["events"] + columns["censored"] > 0
    columns |= {name: own[1::2] for name, own in _estimates(counts).items()}
    return {name: own[is_step] for name, own in columns.items()}


def medians(counts: Counts, times: Floats) -> list[float | None]:
    """The first times at which the curve, and the low and high ends of its band, reach one half."""
    return [_median(own, times) for own in _estimates(counts).values()]


def _median(survival: Floats, times: Floats) -> float | None:
    """As in a life table, the curve is taken to fall in a straight line where its events lie between two times."""
    if not len(reached := np.flatnonzero(survival <= 0.5 + 1e-12)):
        return None
    index, is_at_the_time = divmod(int(reached[0]), 2)
    if is_at_the_time:
        return float(times[index])
    start, before = (times[index - 1], survival[2 * index - 1]) if index else (0.0, 1.0)
    time = start + (times[index] - start) * (before - 0.5) / (before - survival[2 * index])
    return float(f"{time:.3g}")  # more digits could reveal the counts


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

    A run of events moves to the time of its last, where the curve is then right. A run of censorings moves to
    its middle. None if the group has a few events in all, since its curve would count them.
    """
    events, censored = counts.events.sum(axis=1), counts.censored.sum(axis=1)
    if counts.rows < least or 0 < events.sum() < least:
        return None
    lumps = np.zeros((2, len(events), 2))
    steps = np.array(runs_of(events, least), np.int64)
    so_far = events.cumsum()[steps]
    sizes = np.diff(so_far, prepend=0)
    is_at_the_time = 2 * counts.events[steps, 1] > sizes
    lumps[0, steps, is_at_the_time.astype(np.int64)] = sizes
    # The events that a censored row has outlived, for each of the two columns of each time.
    outlived = counts.events.cumsum() - (counts.events * [0.5, 0]).ravel()
    ends, censored_so_far = np.array(runs_of(censored, least), np.int64), counts.censored.cumsum()
    totals = censored_so_far[2 * ends + 1]
    for total, size in zip(totals, np.diff(totals, prepend=0), strict=True):
        middle = censored_so_far.searchsorted(total - size / 2)
        index, column = middle // 2, 1
        if (later := steps.searchsorted(index)) < len(steps):
            # The run is at risk for none, half or all of the next step's events, whichever is nearest the truth.
            share = 1 - (so_far[later] - outlived[middle]) / sizes[later]
            if share >= (0.5 if is_at_the_time[later] else 0.75):
                index = steps[later]
            elif share >= 0.25 or index == steps[later]:
                index, column = steps[later], 0
        lumps[1, index, column] += size
    # The curve ends a step early if that would show a few rows to be left, or fall to 0 where some outlived it.
    if len(leaving := np.flatnonzero(lumps.any(axis=(0, 2)))):
        left, is_outlived = counts.rows - lumps.sum(), censored[leaving[-1] :].any()
        if 0 < left < least or (not left and is_outlived and not lumps[1, leaving[-1]].any()):
            lumps[:, leaving[-1]] = 0
    return Counts(lumps[0], lumps[1], counts.rows)
