"""A client's turns: how long one takes, how it ends, and how many have counted."""

from typing import Any, NamedTuple

import numpy as np

from fedsim.runtimes.devices.availability import Numbers, Span
from fedsim.runtimes.devices.fleet import Fleet
from fedsim.scenario.train import TrainSettings
from fedsim.training.minibatches import count_steps, rows_in_steps, steps_in_rows

REPLIED, PARTIAL = "replied", "partial"
DROPPED, OFFLINE, LATE, SURPLUS, REJECTED = "dropped out", "went offline", "late", "not needed", "rejected"
COUNTED = REPLIED, PARTIAL

_ROUNDING = 1 + 1e-12
"""A reply that is due just at the deadline is in time."""


class Visit(NamedTuple):
    """As the `timeline` of rounds.jsonl has it."""

    client: str
    start: float
    end: float
    outcome: str


class Job(NamedTuple):
    client: str
    number: int
    rows: int
    workload: float
    """The cost of a row, where plain training of the whole model is 1."""
    bytes_down: int
    bytes_up: int


def transfer_seconds(fleet: Fleet, job: Job) -> float:
    return float(job.bytes_down / fleet.download[job.number] + job.bytes_up / fleet.upload[job.number])


def plan_visit(
    fleet: Fleet, job: Job, train: TrainSettings, online: Span, luck: tuple[float, float]
) -> tuple[Visit, int | None]:
    """The visit, and its steps if it does only some.

    `online` runs from now until the client goes offline. `luck` is two uniform draws: whether it drops out, and when.
    """
    start, leaves = online
    deadline, transfer = fleet.settings.deadline, transfer_seconds(fleet, job)
    per_row = job.workload / float(fleet.speed[job.number])
    seconds = transfer + per_row * rows_in_steps(count_steps(job.rows, train), job.rows, train)
    outcome, steps = REPLIED, None
    if deadline is not None and seconds > deadline * _ROUNDING:
        spare = deadline * _ROUNDING - transfer
        steps = steps_in_rows(spare / per_row, job.rows, train) if fleet.settings.partial_work and spare > 0 else 0
        outcome = PARTIAL if steps else LATE
        seconds = transfer + per_row * rows_in_steps(steps, job.rows, train) if steps else seconds
    # The first of these to happen ends the visit.
    ends = [(start + (min(seconds, deadline) if deadline else seconds), outcome)]
    if luck[0] < fleet.dropout[job.number]:
        ends.insert(0, (start + luck[1] * seconds, DROPPED))
    ends.insert(0 if leaves <= start else len(ends), (leaves, OFFLINE))
    end, outcome = min(ends, key=lambda ending: ending[0])
    return Visit(job.client, start, end, outcome), steps if outcome == PARTIAL else None


_ROUNDS_APART = 64


class Turns:
    """Totals and a log of the latest rounds. No array is ever changed, so a round's state needs no copy of them."""

    def __init__(self, clients: int, stored: dict[str, Any]) -> None:
        self._counts: Numbers = stored["counts"] if stored else np.zeros((clients, 2), np.int64)
        self._log: list[tuple[Numbers, Numbers]] = list(stored.get("turns", ()))
        self._asked: list[int] = []

    def ask(self, number: int) -> None:
        self._asked.append(number)

    def close(self, counted: list[int]) -> None:
        """End a round."""
        self._log.append((np.array(self._asked, np.int64), np.array(counted, np.int64)))
        self._asked = []
        if len(self._log) >= _ROUNDS_APART:
            self._counts, self._log = self.totals(), []

    def totals(self) -> Numbers:
        counts = self._counts.copy()
        for numbers in self._log:
            for column in (0, 1):
                np.add.at(counts[:, column], numbers[column], 1)
        return counts

    def state(self) -> dict[str, Any]:
        return {"counts": self._counts, "turns": list(self._log)}
