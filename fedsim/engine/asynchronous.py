"""Rounds on the clock in which clients work at their own pace, and the server updates whenever its buffer is full."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedsim.devices.fleet import Fleet
from fedsim.devices.visits import COUNTED, Visit
from fedsim.engine.clocked import Clocked
from fedsim.engine.federation import Federation
from fedsim.exchange.messages import Exchange
from fedsim.exchange.round import Round
from fedsim.exchange.tally import Tally
from fedsim.parts import Parts, as_part, copy_parts, own, tensors_of
from fedsim.runtimes.sites import Dispatch


class _Flight(NamedTuple):
    """Work that has been sent out. It is computed when it arrives, from the instruction that it left with."""

    visit: Visit
    version: int
    """How many updates the model had had by then."""
    tensors: dict[str, dict[str, str]]
    """By part, the keys of its tensors in the store."""
    json: Parts


class Asynchronous(Clocked):
    """`clients_per_round` clients work at once. One that has replied, or been lost, rests until the next round."""

    def __init__(self, federation: Federation, fleet: Fleet, stored: dict[str, Any]) -> None:
        super().__init__(federation, fleet, stored)
        self._version: int = stored.get("version", 0)
        self._flights = [_Flight(Visit(*visit), *rest) for visit, *rest in stored.get("flights", ())]
        self._store: dict[str, Tensor] = dict(stored.get("store", {}))
        """One copy of each tensor for each round in which it was sent."""
        self._copied: dict[int, tuple[Tensor, str]] = {}

    def plan(self, round: Round, dispatch: Dispatch) -> Exchange:
        availability, buffer = self._fleet.availability, self._strategy.buffer or 1
        idle = np.ones(len(self._clients), bool)
        idle[[self._clients.numbers[flight.visit.client] for flight in self._flights]] = False
        arrived: list[_Flight] = []
        while len(arrived) < buffer:
            due = min((flight.visit.end for flight in self._flights), default=math.inf)
            places, free = round.clients_per_round - len(self._flights), self._online(self._now, idle)
            if places > 0 and not (arrived and due <= self._now) and free.count(1):  # replies that are due come first
                if sent := self._send(round, dispatch, places, free):
                    idle[[self._clients.numbers[visit.client] for visit, _ in sent]] = False
                    self._launch(round, sent)
                    continue
                idle[free.places] = False  # the strategy has no use for them
            # Nobody is worth waiting for while replies lie unused and no work is under way.
            is_waiting = places > 0 and due > self._now and (self._flights or not self._ended)
            back = availability.next_return(self._now, idle) if is_waiting else math.inf
            if back < due:
                self._now = back
            elif self._flights:
                flight = self._flights.pop([flight.visit.end for flight in self._flights].index(due))
                self._now = max(self._now, due)
                self._ended.append(flight.visit)
                arrived += [flight] * (flight.visit.outcome in COUNTED)
            else:
                break
        if not self._ended and not self._online(self._now).count(1):
            self._give_up(round)
        return self._land(round, arrived)

    def collect(self, exchange: Exchange, dispatch: Dispatch) -> Tally:
        tally = self._collect_leniently(exchange, dispatch)
        if tally.examples:
            self._version += 1
            exchange.round.record(staleness=np.mean([exchange.round.staleness[client] for client in tally.examples]))
        return tally

    def state(self) -> dict[str, Any]:
        flights = [(tuple(visit), *rest) for visit, *rest in self._flights]
        return super().state() | {"version": self._version, "flights": flights, "store": dict(self._store)}

    def _launch(self, round: Round, sent: list[tuple[Visit, Parts]]) -> None:
        def keep(tensor: Tensor) -> str:
            if id(tensor) not in self._copied:
                self._copied[id(tensor)] = tensor, (key := f"{round.number}/{len(self._copied)}")
                self._store[key] = own(tensor)
            return self._copied[id(tensor)][1]

        for visit, instruction in sent:
            parts = instruction if visit.outcome in COUNTED else {}
            found = {name: tensors for name, part in parts.items() if (tensors := tensors_of(part))}
            keys = {name: {inner: keep(tensor) for inner, tensor in part.items()} for name, part in found.items()}
            json = copy_parts({name: part for name, part in parts.items() if name not in found})
            self._flights.append(_Flight(visit, self._version, keys, json))

    def _land(self, round: Round, arrived: list[_Flight]) -> Exchange:
        instructions = {}
        for visit, version, tensors, json in sorted(arrived, key=lambda one: self._clients.numbers[one.visit.client]):
            parts = {name: {inner: self._store[key] for inner, key in keys.items()} for name, keys in tensors.items()}
            instructions[visit.client] = {name: as_part(part) for name, part in parts.items()} | json
            round.staleness[visit.client] = self._version - version
        needed = (key for flight in self._flights for keys in flight.tensors.values() for key in keys.values())
        self._store, self._copied = {key: self._store[key] for key in needed}, {}
        return self._arrived(round, instructions)
