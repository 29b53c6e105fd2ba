"""What synchronous and asynchronous rounds share on the virtual clock."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from fedsim.base import hooks
from fedsim.csv_text import Columns
from fedsim.devices.availability import Mask, Numbers
from fedsim.devices.fleet import Fleet
from fedsim.devices.turns import Turns
from fedsim.devices.visits import COUNTED, REJECTED, Job, Visit, plan_visit, transfer_seconds
from fedsim.engine.federation import Federation
from fedsim.engine.pacing import Pacing, Record
from fedsim.exchange.candidates import Candidates
from fedsim.exchange.messages import Exchange
from fedsim.exchange.round import TIMELINE, Round
from fedsim.exchange.tally import Tally
from fedsim.parts import Parts, part_bytes
from fedsim.randomness import stream
from fedsim.runtimes.sites import Dispatch
from fedsim.training.batches import STEPS

logger = logging.getLogger("fedsim")

_FORWARD_PASS = 1 / 3
"""The work of answering a query, beside that of training on the same rows."""


class Clocked(Pacing):
    """A visit's end follows from sizes alone. So only the replies that will count are ever computed."""

    def __init__(self, federation: Federation, fleet: Fleet, stored: dict[str, Any]) -> None:
        super().__init__(federation)
        self._fleet = fleet
        self._clients = federation.partition.clients
        self._now: float = stored.get("clock", 0.0)
        self._turns = Turns(len(self._clients), stored)
        self._failing: set[str] = set(stored.get("failing", ()))
        """The clients that have replied badly since the last good reply."""
        self._ended: list[Visit] = []
        self._sent_bytes = 0
        """Those of this round's instructions, less those that the loop has counted."""

    def timed(self, dispatch: Dispatch) -> Dispatch:
        return partial(self._dispatch, dispatch)

    def close(self, record: Record) -> Record:
        record, rejected = super().close(record), record.get("dropped", ())
        visits = [visit._replace(outcome=REJECTED) if visit.client in rejected else visit for visit in self._ended]
        self._turns.close([self._clients.numbers[visit.client] for visit in visits if visit.outcome in COUNTED])
        if not self._strategy.uses_topology:  # its traffic is that along the edges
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

    def _send(self, round: Round, dispatch: Dispatch, count: int, free: Candidates) -> list[tuple[Visit, Parts]]:
        """Have the strategy choose up to `count` of the `free` clients, and set them to work."""
        usual, round.free = round.clients_per_round, free
        round.clients_per_round = free.count(count)
        cohort = self._select(round, dispatch)
        if self._strategy.buffer:  # a client cannot work twice at once; in a cohort, one that is offline is just lost
            cohort = list(compress(cohort, free.among(self._numbers(cohort))))[:count]
        round.clients_per_round, round.free, round.draw = usual, None, round.draw + 1
        exchange, sent = hooks.instruct_cohort(self._strategy, round, cohort), []
        with hooks.calling(self._strategy, "workload", round):
            jobs = list(self._jobs(exchange, {client: self._strategy.workload(round, client) for client in cohort}))
        train, leaving = (
            self._federation.settings.train,
            self._fleet.availability.until(self._now, self._numbers(cohort)),
        )
        for job, leaves in zip(jobs, leaving.tolist(), strict=True):
            whether, when = stream(round.seed, "drop out", job.client, round.number).random(2).tolist()
            visit, steps = plan_visit(self._fleet, job, train, (self._now, leaves), (whether, when))
            sent.append((visit, exchange.instructions[job.client] | ({STEPS: steps} if steps else {})))
            self._turns.ask(job.number)
        self._sent_bytes += exchange.bytes_down
        return sent

    def _arrived(self, round: Round, instructions: dict[str, Parts]) -> Exchange:
        """The exchange for the visits that have ended with a reply. Too few of them are all turned down."""
        round.sent = instructions
        round.durations = {visit.client: visit.end - visit.start for visit in self._ended if visit.outcome in COUNTED}
        exchange = hooks.declare(self._strategy, Exchange("train", round, instructions, {}))
        if len(instructions) >= self.quorum:
            self._sent_bytes -= exchange.bytes_down
        else:
            self._ended = [v._replace(outcome=REJECTED) if v.outcome in COUNTED else v for v in self._ended]
        return exchange

    def _collect_leniently(self, exchange: Exchange, dispatch: Dispatch) -> Tally:
        """Where chance has left few replies, bad ones cost only the round, until a whole cohort's worth are bad."""
        is_hopeless = len(self._failing | exchange.instructions.keys()) >= exchange.round.clients_per_round
        tally = self._collect(exchange, dispatch, quorum=min(self.quorum, int(is_hopeless)))
        self._failing = set() if tally.examples else self._failing | tally.dropped.keys()
        if len(tally.examples) >= self.quorum:
            return tally
        return Tally(dropped=tally.dropped | dict.fromkeys(tally.examples, "the good replies were under the quorum"))

    def _give_up(self, round: Round) -> None:
        message = "Round %d: too few clients are ever online after %g simulated seconds, so the run ends."
        logger.warning(message, round.number, self._now)
        round.stop()

    def _jobs(self, exchange: Exchange, workloads: dict[str, float]) -> Iterator[Job]:
        """Unless the strategy says otherwise a reply is of its declared size, in which JSON counts as nothing."""
        declared = {name: part.like for name, part in exchange.expected.items() if part.like is not None}
        sizes: dict[int, int] = {}

        def size(parts: Parts) -> int:
            sizes.update({id(part): part_bytes(name, part) for name, part in parts.items() if id(part) not in sizes})
            return sum(sizes[id(part)] for part in parts.values())

        for client, instruction in exchange.instructions.items():
            stated = self._strategy.reply_bytes(exchange.round, client) if exchange.task == "train" else None
            number, rows = self._clients.numbers[client], self._federation.partition.train_rows(client)
            yield Job(
                client, number, rows, workloads[client], size(instruction), size(declared) if stated is None else stated
            )

    def _dispatch(self, dispatch: Dispatch, exchange: Exchange) -> Iterable[Tally]:
        if exchange.task == "query":  # the server waits for the slowest answer
            jobs = self._jobs(exchange, dict.fromkeys(exchange.instructions, _FORWARD_PASS))
            fleet = self._fleet
            waits = (transfer_seconds(fleet, job) + job.rows * job.workload / fleet.speed[job.number] for job in jobs)
            self._now += float(max(waits, default=0))
        return dispatch(exchange)
