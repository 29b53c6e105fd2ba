"""Carrying a strategy's queries to the clients."""

from collections.abc import Sequence

from fedsim.base import hooks
from fedsim.base.strategy import Strategy
from fedsim.engine.collecting import collect
from fedsim.errors import suggest
from fedsim.exchange.messages import Exchange, Part
from fedsim.exchange.queries import TOPIC, Answers
from fedsim.exchange.round import Round
from fedsim.parts import Parts
from fedsim.runtimes.sites import Dispatch


class Asking:
    """The queries at one point of a run, and their traffic."""

    def __init__(self, strategy: Strategy, round: Round, dispatch: Dispatch) -> None:
        self._strategy = strategy
        self._round = round
        self._dispatch = dispatch
        self.has_asked = False
        self.bytes_up = self.bytes_down = 0

    def follow_up(self, cohort: Sequence[str]) -> None:
        if self._strategy.queries:  # keying the generators would slow every other strategy's small rounds
            with hooks.calling(self._strategy, "follow_up", self._round):
                self._strategy.follow_up(self._round, cohort, self.ask)

    def conclude(self) -> None:
        with hooks.calling(self._strategy, "conclude", self._round):
            self._strategy.conclude(self._round, self.ask)

    def ask(self, topic: str, instructions: dict[str, Parts], expects: dict[str, Part]) -> Answers:
        if topic not in self._strategy.queries:
            raise LookupError(f"`queries` has no {topic!r}. {suggest(topic, self._strategy.queries)}")
        addressed = {client: instruction | {TOPIC: topic} for client, instruction in instructions.items()}
        exchange = Exchange("query", self._round, addressed, expects)
        self.bytes_down += exchange.bytes_down
        tally = collect(exchange, self._dispatch(exchange), quorum=0)
        self.bytes_up += tally.bytes_up
        self.has_asked = True
        return Answers(exchange, tally)
