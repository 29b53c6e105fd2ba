"""Rounds on the simulated clock: synchronous ones that wait for a cohort, and asynchronous ones that fill a buffer."""

import logging
import math
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedsim.common.csv_text import Columns
from fedsim.common.parts import Parts, as_part, copy_parts, own, part_bytes, tensors_of
from fedsim.common.randomness import stream
from fedsim.core import hooks
from fedsim.core.candidates import Candidates
from fedsim.core.replies import PartialAggregate
from fedsim.core.round import TIMELINE, Op, Request, Round, Updates
from fedsim.engine.scheduler import Record, Scheduler
from fedsim.runtimes.devices.availability import Mask, Numbers
from fedsim.runtimes.devices.visits import COUNTED, REJECTED, SURPLUS, Job, Turns, Visit, plan_visit, transfer_seconds
from fedsim.runtimes.federation import Federation

logger = logging.getLogger("fedsim")

_FORWARD_PASS = 1 / 3
"""The work of answering a query, beside that of training on the same rows."""


class _Sent(NamedTuple):
    visit: Visit
    instruction: Parts
    step_limit: int | None


class ClockScheduler(Scheduler):
    """A visit's end follows from sizes alone. So only the replies that will count are ever computed."""

    def __init__(self, federation: Federation, stored: dict[str, Any], *rest: Any) -> None:
        super().__init__(federation, *rest)
        assert federation.fleet
        self._fleet, self._clients = federation.fleet, federation.data.clients
        self._now: float = stored.get("clock", 0.0)
        self._turns = Turns(len(self._clients), stored)
        self._failing: set[str] = set(stored.get("failing", ()))
        """The clients that have replied badly since the last good reply."""
        self._ended: list[Visit] = []
        self._sent_bytes = 0
        """Those of this round's instructions, less those that the loop has counted."""

    def close(self, request: Request, replies: PartialAggregate) -> Record:
        record, rejected = super().close(request, replies), replies.dropped
        visits = [visit._replace(outcome=REJECTED) if visit.client in rejected else visit for visit in self._ended]
        self._turns.close([self._clients.numbers[visit.client] for visit in visits if visit.outcome in COUNTED])
        if not self._spec.uses_topology:  # its traffic is that along the edges
            record["bytes_down"] += self._sent_bytes
        self._ended, self._sent_bytes = [], 0
        return record | {"clock": self._now, TIMELINE: list(map(list, visits))}

    def state(self) -> dict[str, Any]:
        return {"clock": self._now, "failing": sorted(self._failing)} | self._turns.state()

    def describe(self) -> Columns:
        asked, counted = self._turns.totals().T
        return self._fleet.describe() | {"times_asked": asked, "times_counted": counted}

    def _numbers(self, clients: Iterable[str]) -> Numbers:
        return np.array([self._clients.numbers[client] for client in clients], np.int64)

    def _online(self, time: float, among: Mask | None = None) -> Candidates:
        def are_free(numbers: Numbers) -> Mask:
            online = self._fleet.availability.online(time, numbers)
            return online if among is None else online & among[numbers]

        return Candidates(len(self._clients), are_free)

    def _set_to_work(self, round: Round, count: int, free: Candidates) -> list[_Sent]:
        """Have the strategy choose up to `count` of the `free` clients, and set them to work."""
        usual, round.free = round.clients_per_round, free
        round.clients_per_round = free.count(count)
        cohort = self._choose(round)
        if self._spec.buffer:  # a client cannot work twice at once; in a cohort, one that is offline is just lost
            cohort = list(compress(cohort, free.among(self._numbers(cohort))))[:count]
        round.clients_per_round, round.free, round.draw = usual, None, round.draw + 1
        request, sent = hooks.instruct_cohort(self._strategy, round, cohort), list[_Sent]()
        with hooks.calling(self._strategy, "workload", round):
            jobs = list(self._jobs(request, {client: self._strategy.workload(round, client) for client in cohort}))
        train, until, start = self._federation.settings.train, self._fleet.availability.until, self._now
        for job, leaves in zip(jobs, until(start, self._numbers(cohort)).tolist(), strict=True):
            if round.is_relay and sent:
                start = sent[-1].visit.end
                leaves = until(start, self._numbers([job.client])).item()
            whether, when = stream(round.seed, "drop out", job.client, round.number).random(2).tolist()
            visit, steps = plan_visit(self._fleet, job, train, (start, leaves), (whether, when))
            sent.append(_Sent(visit, request.instructions[job.client], steps))
            self._turns.ask(job.number)
        self._sent_bytes += request.bytes_down
        return sent

    def _arrived(self, round: Round, arrived: list[_Sent]) -> Request:
        """The request for the visits that have ended with a reply. Too few of them are all turned down."""
        round.sent = instructions = {sent.visit.client: sent.instruction for sent in arrived}
        limits = {sent.visit.client: sent.step_limit for sent in arrived if sent.step_limit}
        round.durations = {visit.client: visit.end - visit.start for visit in self._ended if visit.outcome in COUNTED}
        request = hooks.declare(self._strategy, Request(Op.TRAIN, round, instructions, {}, step_limits=limits))
        if len(instructions) >= self.quorum:
            self._sent_bytes -= request.bytes_down
        else:
            self._ended = [v._replace(outcome=REJECTED) if v.outcome in COUNTED else v for v in self._ended]
        return request

    def _collect_leniently(self, request: Request) -> PartialAggregate:
        """Where chance has left few replies, bad ones cost only the round, until a whole cohort's worth are bad."""
        is_hopeless = len(self._failing | request.instructions.keys()) >= request.round.clients_per_round
        replies = super()._collect(request, quorum=min(self.quorum, int(is_hopeless)))
        self._failing = set() if replies.examples else self._failing | replies.dropped.keys()
        if len(replies.examples) >= self.quorum:
            return replies
        return PartialAggregate(
            dropped=replies.dropped | dict.fromkeys(replies.examples, "the good replies were under the quorum")
        )

    def _give_up(self, round: Round) -> None:
        message = "Round %d: too few clients are ever online after %g simulated seconds, so the run ends."
        logger.warning(message, round.number, self._now)
        round.stop()

    def _jobs(self, request: Request, workloads: dict[str, float]) -> Iterator[Job]:
        """Unless the strategy says otherwise a reply is of its declared size, in which JSON counts as nothing."""
        declared = {name: part.like for name, part in request.expected.items() if part.like is not None}
        sizes: dict[int, int] = {}

        def size(parts: Parts) -> int:
            sizes.update({id(part): part_bytes(name, part) for name, part in parts.items() if id(part) not in sizes})
            return sum(sizes[id(part)] for part in parts.values())

        topic = part_bytes("topic", request.topic) if request.topic else 0
        for client, instruction in request.instructions.items():
            stated = self._strategy.reply_bytes(request.round, client) if request.op is Op.TRAIN else None
            reply = size(declared) if stated is None else stated
            for transform in self._federation.transforms:
                reply = (
                    transform.reply_bytes(request.round, request.expected, reply)
                    if request.op in transform.ops
                    else reply
                )
            number, rows = self._clients.numbers[client], self._federation.data.train_rows(client)
            yield Job(client, number, rows, workloads[client], size(instruction) + topic, reply)

    def _ask(self, request: Request, quorum: int) -> Updates:
        """The server waits for the slowest answer."""
        workload = 1.0 if request.op is Op.TRAIN else _FORWARD_PASS
        jobs, fleet = self._jobs(request, dict.fromkeys(request.instructions, workload)), self._fleet
        waits = (transfer_seconds(fleet, job) + job.rows * job.workload / fleet.speed[job.number] for job in jobs)
        self._now += float(max(waits, default=0))
        return super()._ask(request, quorum)


class SynchronousScheduler(ClockScheduler):
    """The server waits for its cohort, a deadline, or enough replies."""

    def select(self, round: Round) -> Request:
        if not self._wait_for_quorum():
            self._give_up(round)
            return self._arrived(round, [])
        wanted, extra, availability = (
            round.clients_per_round,
            self._fleet.settings.over_select,
            self._fleet.availability,
        )
        spare = math.ceil(wanted * extra - 1e-9)  # 10 x 0.3 is a little over 3
        sent = self._set_to_work(round, wanted + spare, self._online(self._now))
        self._ended = [each.visit for each in sent]
        if spare:
            self._ended = _first_of(self._ended, wanted, round)
        self._now = max((visit.end for visit in self._ended), default=self._now)
        if len(sent) < self.quorum and math.isfinite(more := availability.next_return(self._now)):
            self._now = more  # the strategy has no use for those who are online
        counted = {visit.client for visit in self._ended if visit.outcome in COUNTED}
        return self._arrived(round, [each for each in sent if each.visit.client in counted])

    def _collect(self, request: Request, quorum: int | None = None) -> PartialAggregate:
        is_whole = len(request.instructions) >= request.round.clients_per_round
        if is_whole:
            self._failing.clear()
        return super()._collect(request) if is_whole else self._collect_leniently(request)

    def _wait_for_quorum(self) -> bool:
        availability, time = self._fleet.availability, self._now
        needed = max(self.quorum, 1)
        while self._online(time).count(needed) < needed:
            time = availability.next_return(time)
            if time > max(self._now, availability.last_change) + availability.longest_period:
                return False
        self._now = time
        return True


def _first_of(visits: list[Visit], wanted: int, round: Round) -> list[Visit]:
    """The round ends with the last reply that is needed, and the rest are called off. Lots settle a tie."""
    lots = round.rng("tie").permutation(len(visits))
    replies = sorted(
        (visit.end, lot, visit.client) for visit, lot in zip(visits, lots, strict=True) if visit.outcome in COUNTED
    )
    if len(replies) < wanted:
        return visits
    end, kept = replies[wanted - 1][0], {client for *_, client in replies[:wanted]}
    return [
        visit
        if visit.client in kept or (visit.end <= end and visit.outcome not in COUNTED)
        else visit._replace(end=end, outcome=SURPLUS)
        for visit in visits
    ]


class _Flight(NamedTuple):
    """Work that has been sent out. It is computed when it arrives, from the instruction that it left with."""

    visit: Visit
    version: int
    """How many updates the model had had by then."""
    tensors: dict[str, dict[str, str]]
    """By part, the keys of its tensors in the store."""
    json: Parts
    step_limit: int | None


class AsynchronousScheduler(ClockScheduler):
    """`clients_per_round` clients work at once. One that has replied, or been lost, rests until the next round."""

    def __init__(self, federation: Federation, stored: dict[str, Any], *rest: Any) -> None:
        super().__init__(federation, stored, *rest)
        self._version: int = stored.get("version", 0)
        self._flights = [_Flight(Visit(*visit), *rest) for visit, *rest in stored.get("flights", ())]
        self._store: dict[str, Tensor] = dict(stored.get("store", {}))
        """One copy of each tensor for each round in which it was sent."""
        self._copied: dict[int, tuple[Tensor, str]] = {}

    def select(self, round: Round) -> Request:
        availability, buffer = self._fleet.availability, self._spec.buffer or 1
        idle = np.ones(len(self._clients), bool)
        idle[[self._clients.numbers[flight.visit.client] for flight in self._flights]] = False
        arrived: list[_Flight] = []
        while len(arrived) < buffer:
            due = min((flight.visit.end for flight in self._flights), default=math.inf)
            vacancies, free = round.clients_per_round - len(self._flights), self._online(self._now, idle)
            if (
                vacancies > 0 and not (arrived and due <= self._now) and free.count(1)
            ):  # replies that are due come first
                if sent := self._set_to_work(round, vacancies, free):
                    idle[[self._clients.numbers[each.visit.client] for each in sent]] = False
                    self._launch(round, sent)
                    continue
                idle[free.indices] = False  # the strategy has no use for them
            # Nobody is worth waiting for while replies lie unused and no work is under way.
            is_waiting = vacancies > 0 and due > self._now and (self._flights or not self._ended)
            back = availability.next_return(self._now, idle) if is_waiting else math.inf
            if back < due:
                self._now = back
            elif self._flights:
                flight = self._flights.pop([flight.visit.end for flight in self._flights].index(due))
                self._now = max(self._now, due)
                self._ended.append(flight.visit)
                if flight.visit.outcome in COUNTED:
                    arrived.append(flight)
            else:
                break
        if not self._ended and not self._online(self._now).count(1):
            self._give_up(round)
        return self._land(round, arrived)

    def _collect(self, request: Request, quorum: int | None = None) -> PartialAggregate:
        replies = self._collect_leniently(request)
        if replies.examples:
            self._version += 1
            request.round.record(staleness=np.mean([request.round.staleness[client] for client in replies.examples]))
        return replies

    def state(self) -> dict[str, Any]:
        flights = [(tuple(visit), *rest) for visit, *rest in self._flights]
        return super().state() | {"version": self._version, "flights": flights, "store": dict(self._store)}

    def _launch(self, round: Round, sent: list[_Sent]) -> None:
        def keep(tensor: Tensor) -> str:
            if id(tensor) not in self._copied:
                self._copied[id(tensor)] = tensor, (key := f"{round.number}/{len(self._copied)}")
                self._store[key] = own(tensor)
            return self._copied[id(tensor)][1]

        for visit, instruction, step_limit in sent:
            parts = instruction if visit.outcome in COUNTED else {}
            found = {name: tensors for name, part in parts.items() if (tensors := tensors_of(part))}
            keys = {name: {inner: keep(tensor) for inner, tensor in part.items()} for name, part in found.items()}
            json = copy_parts({name: part for name, part in parts.items() if name not in found})
            self._flights.append(_Flight(visit, self._version, keys, json, step_limit))

    def _land(self, round: Round, arrived: list[_Flight]) -> Request:
        landed = []
        for visit, version, tensors, json, step_limit in sorted(
            arrived, key=lambda one: self._clients.numbers[one.visit.client]
        ):
            parts = {name: {inner: self._store[key] for inner, key in keys.items()} for name, keys in tensors.items()}
            landed.append(_Sent(visit, {name: as_part(part) for name, part in parts.items()} | json, step_limit))
            round.staleness[visit.client] = self._version - version
        needed = (key for flight in self._flights for keys in flight.tensors.values() for key in keys.values())
        self._store, self._copied = {key: self._store[key] for key in needed}, {}
        return self._arrived(round, landed)
