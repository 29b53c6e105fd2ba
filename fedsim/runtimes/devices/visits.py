"""One client's turn: how long it takes, and how it ends."""

from typing import NamedTuple

from fedsim.runtimes.devices.availability import Span
from fedsim.runtimes.devices.fleet import Fleet
from fedsim.scenario.schema import TrainSettings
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
