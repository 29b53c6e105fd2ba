"""Rounds on the clock in which the server waits for its cohort, a deadline, or enough replies."""

import math

from fedsim.devices.visits import COUNTED, SURPLUS, Visit
from fedsim.engine.clocked import Clocked
from fedsim.exchange.messages import Exchange
from fedsim.exchange.round import Round
from fedsim.exchange.tally import Tally
from fedsim.runtimes.sites import Dispatch


class Synchronous(Clocked):
    def plan(self, round: Round, dispatch: Dispatch) -> Exchange:
        if not self._wait_for_quorum():
            self._give_up(round)
            return self._arrived(round, {})
        wanted, extra, availability = (
            round.clients_per_round,
            self._fleet.settings.over_select,
            self._fleet.availability,
        )
        spare = math.ceil(wanted * extra - 1e-9)  # 10 x 0.3 is a little over 3
        sent = self._send(round, dispatch, wanted + spare, self._online(self._now))
        self._ended = [visit for visit, _ in sent]
        if spare:
            self._ended = _first_of(self._ended, wanted, round)
        self._now = max((visit.end for visit in self._ended), default=self._now)
        if len(sent) < self.quorum and math.isfinite(more := availability.next_return(self._now)):
            self._now = more  # the strategy has no use for those who are online
        counted = {visit.client for visit in self._ended if visit.outcome in COUNTED}
        return self._arrived(round, {visit.client: parts for visit, parts in sent if visit.client in counted})

    def collect(self, exchange: Exchange, dispatch: Dispatch) -> Tally:
        is_whole = len(exchange.instructions) >= exchange.round.clients_per_round
        if is_whole:
            self._failing.clear()
        return super().collect(exchange, dispatch) if is_whole else self._collect_leniently(exchange, dispatch)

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
