"""Whose replies make a round, and when they arrive. Without devices it is everyone who was asked, at once."""

from typing import Any

from fedsim.base import hooks
from fedsim.csv_text import Columns
from fedsim.engine.asking import Asking
from fedsim.engine.collecting import collect
from fedsim.engine.federation import Federation
from fedsim.engine.slicing import in_slices
from fedsim.exchange.messages import Exchange
from fedsim.exchange.round import Round
from fedsim.exchange.tally import Tally
from fedsim.runtimes.sites import Dispatch

Record = dict[str, Any]
"""A line of rounds.jsonl."""


class Pacing:
    """The loop calls `timed`, `plan`, `collect` and `close` in that order, once a round."""

    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        self._strategy = federation.strategy
        self.quorum = federation.quorum
        self._selecting = {"bytes_up": 0, "bytes_down": 0}

    def timed(self, dispatch: Dispatch) -> Dispatch:
        """A dispatch under which the strategy's queries take their time."""
        return dispatch

    def plan(self, round: Round, dispatch: Dispatch) -> Exchange:
        """The exchange with the clients whose replies reach the server in this round."""
        return hooks.instruct_cohort(self._strategy, round, self._select(round, dispatch))

    def collect(self, exchange: Exchange, dispatch: Dispatch) -> Tally:
        return self._collect(exchange, dispatch, self.quorum)

    def close(self, record: Record) -> Record:
        """The round's line, with what only the pacing knows."""
        record = record | {name: record[name] + count for name, count in self._selecting.items()}
        self._selecting = dict.fromkeys(self._selecting, 0)
        return record

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps. No later round changes it."""
        return {}

    def describe(self) -> Columns:
        """More columns for clients.csv."""
        return {}

    def _select(self, round: Round, dispatch: Dispatch) -> list[str]:
        asking = Asking(self._strategy, round, dispatch)
        round.ask = asking.ask
        try:
            return hooks.select_cohort(self._strategy, round)
        finally:
            round.ask = None  # it refers back to the round, which would keep the round's weights alive
            self._selecting["bytes_up"] += asking.bytes_up
            self._selecting["bytes_down"] += asking.bytes_down

    def _collect(self, exchange: Exchange, dispatch: Dispatch, quorum: int) -> Tally:
        return collect(
            exchange, in_slices(exchange, dispatch) if self._strategy.sends_slices else dispatch(exchange), quorum
        )
